"""What `say_fitted` does for every command's table."""

import pytest

from draplugin.cli.common.output import say_fitted, wrapped

NODE, UUID = "gke-research-cluster-h100-pool-4f9c2d1e-x7k2", "GPU-c508899d-ad2e-53e7-92e0-2fac4e6e6368"
REASON = "XID 79: the GPU has fallen off the bus, and no reset will bring it back; reboot the node"


@pytest.fixture
def table(monkeypatch, capsys):
    def lines(columns, wide=False):
        monkeypatch.setenv("COLUMNS", str(columns))
        rows = [(NODE, UUID, "NVIDIA H100 80GB HBM3", wrapped(REASON)), ("node2", None, "T4", wrapped(""))]
        say_fitted(("NODE", "UUID", "PRODUCT", "REASON"), rows, wide=wide, optional=("UUID", "PRODUCT"))
        return capsys.readouterr().out.splitlines()

    return lines


@pytest.mark.parametrize(("columns", "headings"), [(40, 2), (80, 3), (120, 4)])
def test_a_table_fits_keeps_the_start_of_a_name_and_loses_no_prose(table, columns, headings):
    lines = table(columns)
    assert max(map(len, lines)) <= columns
    assert (len(lines[0].split()), lines[1].startswith("gke-researc")) == (headings, True)
    assert " ".join(line[lines[0].index("REASON") :] for line in lines[1:-1]) == REASON


def test_wide_and_a_pipe_have_everything_on_one_line(table):
    for lines in (table(40, wide=True), table(0)):
        assert all(part in lines[1] for part in (NODE, UUID, REASON))
