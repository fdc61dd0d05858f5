"""Whatever is in a file or a config, a reader answers or refuses by name. It never crashes."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from draplugin.claims import records
from draplugin.claims.cdi import Specs
from draplugin.claims.folder import Folder
from draplugin.claims.journal import Journal
from draplugin.claims.model import Claim, Grant
from draplugin.claims.sealed import Damaged, seal, unseal
from draplugin.cluster.claims import Allocation, Config
from draplugin.driver.config import configured
from draplugin.driver.naming import Names
from draplugin.driver.report import read_report
from draplugin.errors import Problem
from draplugin.gpu.changes import ChangeLog, Changes
from draplugin.gpu.scanner import Scan
from draplugin.health.history import verdict
from draplugin.health.orders import OrderBook
from draplugin.health.store import HistoryStore
from tests.fast.test_config import gpu_config

FORMAT_1 = Path(__file__).parent / "checkpoints/format-1"
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
JSON = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner, max_size=3),
    max_leaves=4,
)
fuzz = settings(max_examples=200, deadline=None, database=None, derandomize=True)


@st.composite
def mutations(draw, value):
    """The value, with one part of it missing or replaced: random JSON alone would fail the first check."""
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    if not keys:
        return draw(JSON)
    changed, key = value.copy(), draw(st.sampled_from(keys))
    if (how := draw(st.integers(0, 4))) == 4:
        del changed[key]
    else:
        changed[key] = draw(JSON if how == 3 else mutations(value[key]))
    return changed


def like(name):
    return mutations(unseal((FORMAT_1 / name).read_bytes())[0]).map(seal)


@fuzz
@given(like("record.json") | st.binary())
def test_a_record_is_read_and_written_back_or_called_damaged(stored):
    with suppress(Damaged):
        record = records.decode(stored)
        assert records.decode(records.encode(record)) == record


@fuzz
@given(
    st.lists(st.builds(Grant, st.text(), st.text(), st.booleans(), st.text(), st.integers(0, 3)), max_size=3), st.text()
)
def test_any_record_comes_back_as_it_was_written(grants, text):
    record = records.Record(Claim("uid", text, text), tuple(grants), text, 1)
    assert records.decode(records.encode(record)) == record


@fuzz
@given(mutations(gpu_config("Long")) | JSON)
def test_a_config_gives_a_known_time_slice_or_a_short_refusal(parameters):
    try:
        (grant,) = configured(Allocation((Grant("gpu", "gpu-0"),), (Config(parameters),)))
        outcome = grant.time_slice in range(4)
    except Problem as problem:
        outcome = "config" in str(problem) and len(str(problem)) < 300
    assert outcome


SPEC = json.loads(Specs(None, "d").render("u", {}, {Grant("", "gpu-0", share="s", time_slice=1): {}}))
NODE_FILES = ("names.json", "health.json", "orders.json", "report.json", "changes.json")


@settings(fuzz, max_examples=100)
@given(st.fixed_dictionaries({name: like(name) for name in NODE_FILES}), mutations(SPEC), st.binary())
def test_the_nodes_other_files_read_as_something_usable(files, spec, journal):
    with tempfile.TemporaryDirectory() as directory:
        folder = Folder(Path(directory))
        for name, content in (
            files | {"draplugin.d-claim_u.json": json.dumps(spec).encode(), "journal.jsonl": journal}
        ).items():
            (folder.path / name).write_bytes(content)
        assert all(name.startswith("gpu-") for name in Names(folder).uuids(Scan()))
        histories, cleared = (store := HistoryStore(folder)).load()
        assert all(verdict(history, None, 0, 60).health for history in histories.values())
        store.save(histories, cleared)
        assert OrderBook(folder).give(lambda orders: orders, 1).serial > 0
        assert (report := read_report(folder)) is None or isinstance(report.obeyed, int)
        assert isinstance(ChangeLog(folder, "first").read("changes"), Changes)
        assert all(isinstance(grant.device, str) for grant in Specs(folder, "d").grants("u"))
        assert all(isinstance(entry, dict) for entry in Journal(folder).entries())
