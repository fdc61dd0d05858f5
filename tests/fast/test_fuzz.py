"""Whatever is in a file or a config, a reader answers or refuses by name. It never crashes."""

import json
import re
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from draplugin.claims import records
from draplugin.claims.cdi import Specs
from draplugin.claims.model import AllocatedDevice, Claim
from draplugin.cluster.claims import Allocation, Config
from draplugin.driver.devices import DeviceNames
from draplugin.driver.prepare.config import configured
from draplugin.driver.reports import read_report
from draplugin.errors import Problem
from draplugin.gpu.changes import NO_CHANGES, ChangeLog
from draplugin.gpu.scanner import Scan
from draplugin.health.history import History, verdict
from draplugin.health.model import Health, unhealthy
from draplugin.health.overrides import OverrideStore
from draplugin.health.store import HistoryStore
from draplugin.storage.checksummed import ChecksummedFile, Damaged, verify_checksum, with_checksum
from draplugin.storage.journal import Journal
from draplugin.storage.safe_dir import SafeDir
from tests.fast.driver.test_config import gpu_config
from tests.fast.machine import GPUS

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
    return mutations(verify_checksum((FORMAT_1 / name).read_bytes())[0]).map(with_checksum)


@fuzz
@given(like("record.json") | st.binary())
def test_a_record_is_read_and_written_back_or_called_damaged(stored):
    with suppress(Damaged):
        record = records.decode(stored)
        assert records.decode(records.encode(record)) == record


@fuzz
@given(
    st.lists(st.builds(AllocatedDevice, st.text(), st.text(), st.booleans(), st.text(), st.integers(0, 3)), max_size=3),
    st.text(),
)
def test_any_record_comes_back_as_it_was_written(allocated_devices, text):
    record = records.Record(Claim("uid", text, text), tuple(allocated_devices), text, 1)
    assert records.decode(records.encode(record)) == record


@fuzz
@given(mutations(gpu_config("Long")) | JSON)
def test_a_config_gives_a_known_time_slice_or_a_short_refusal(parameters):
    try:
        (allocated,) = configured(Allocation((AllocatedDevice("gpu", "gpu-0"),), (Config(parameters),)))
        outcome = allocated.time_slice in range(4)
    except Problem as problem:
        outcome = "config" in str(problem) and len(str(problem)) < 300
    assert outcome


SPEC = Specs(None, "d").render("u", {}, {AllocatedDevice("", "gpu-0", share="s", time_slice=1): {}})
fuzz_files = settings(fuzz, max_examples=100)


@contextmanager
def folder_with(name, content):
    with tempfile.TemporaryDirectory() as directory:
        (Path(directory) / name).write_bytes(content)
        yield SafeDir(Path(directory))


@fuzz_files
@given(like("names.json"))
def test_whatever_names_are_stored_each_gpu_gets_one_of_its_own_and_keeps_it(stored):
    scan = Scan(tuple(GPUS.values()))
    with folder_with("names.json", stored) as folder:
        catalog = (names := DeviceNames(folder)).catalog(scan)
        assert sorted(each.gpu.uuid for each in catalog.gpus.values()) == ["GPU-0", "GPU-1", "GPU-2"]
        assert all(re.fullmatch(r"gpu-\d+", name) for name in catalog.gpus)
        names.save()
        assert DeviceNames(folder).catalog(scan).gpus == catalog.gpus


@fuzz_files
@given(like("health.json"))
def test_whatever_histories_are_stored_a_new_fault_is_kept(stored):
    with folder_with("health.json", stored) as folder:
        histories, cleared = (store := HistoryStore(folder)).load()
        assert all(verdict(history, None, 0, 60).health in Health for history in histories.values())
        store.save(histories | {"GPU-new": History("boot", fault=unhealthy("xid-48", "why", "reset it"))}, cleared)
        assert HistoryStore(folder).load()[0]["GPU-new"].fault.code == "xid-48"


@fuzz_files
@given(like("orders.json"))
def test_whatever_overrides_are_stored_a_new_cordon_is_kept(stored):
    with folder_with("orders.json", stored) as folder:
        before = OverrideStore(folder).read()
        OverrideStore(folder).update(lambda each: replace(each, cordons={**each.cordons, "GPU-new": "fan"}), 1)
        after = OverrideStore(folder).read()
        assert (after.cordons, after.serial > before.serial) == ({**before.cordons, "GPU-new": "fan"}, True)


@fuzz_files
@given(like("report.json"))
def test_a_report_says_what_its_file_says_or_nothing(stored):
    with folder_with("report.json", stored) as folder:
        report, body = read_report(folder), ChecksummedFile(folder, "report.json").read()
        if report:
            assert (report.mode, report.obeyed) == (body["mode"], body["obeyed"])
            assert [gpu.name for gpu in report.gpus] == [gpu["name"] for gpu in body["gpus"]]


@fuzz_files
@given(like("changes.json"))
def test_whatever_changes_are_stored_none_outlasts_a_reboot_and_a_new_one_is_kept(stored):
    with folder_with("GPU-a.json", stored) as folder:
        assert ChangeLog(folder, "a boot after all that").read("GPU-a") == NO_CHANGES
        log = ChangeLog(folder, "first")
        changes = replace(log.read("GPU-a"), time_slice=2)
        log.write("GPU-a", changes)
        assert log.read("GPU-a") == changes


@fuzz_files
@given(mutations(SPEC))
def test_the_devices_that_are_read_from_a_spec_make_a_record_that_can_be_stored(spec):
    with folder_with("draplugin.d-claim_u.json", json.dumps(spec).encode()) as folder:
        record = records.Record(Claim("u"), Specs(folder, "d").allocated_devices("u"), "", records.REBUILT)
        assert records.decode(records.encode(record)) == record


@fuzz_files
@given(st.binary())
def test_whatever_a_journal_ends_with_the_next_line_is_kept(stored):
    with folder_with("journal.jsonl", stored) as folder:
        Journal(folder).append(b'{"message": "next"}\n')
        assert {"message": "next"} in Journal(folder).entries()
