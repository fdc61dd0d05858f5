"""Lines as the NVIDIA driver writes them. tests/vm has a real kernel's log."""

import pytest

from draplugin.gpu.kernel_log import NVSWITCHES, Bookmark, KernelLog

ADDRESS = "0000:3b:00.0"


def taken(tmp_path, *records, after=-1):
    (log := tmp_path / "kmsg").write_text("".join(f"{record}\n" for record in records))
    (kernel_log := KernelLog(log, Bookmark(sequence=after))).read()
    return [(xid.pci_bus_id, xid.event.number, xid.event.instance) for xid in kernel_log.backlog]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("NVRM: Xid (0000:3b:00): 13, Graphics Exception", (ADDRESS, 13, None)),
        ("NVRM: Xid (PCI:0000:3b:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen", (ADDRESS, 79, None)),
        ("NVRM: Xid (PCI:0000:3b:00 GPU-I:05 GPU-CI:00): 94, pid=4242, name=python3, Contained", (ADDRESS, 94, 5)),
        ("NVRM: Xid (PCI:0000:3b:00 GPU-I:10): 95, Uncontained", (ADDRESS, 95, 10)),
        ("NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.", (ADDRESS, 79, None)),
        (
            r"NVRM: The NVIDIA GPU 0000:3b:00.0\x0aNVRM: (PCI ID: 10de:2330) has\x0aNVRM: fallen off the bus",
            (ADDRESS, 79, None),
        ),
        ("NVRM: Xid (PCI:0009:01:00): 149, NETIR_LINK_EVT Fatal", ("0009:01:00.0", 149, None)),
        ("NVRM: Xid (PCI:0000:3b:00): 31, pid=1, name=): 48, GPU-I:01, Ch 8", (ADDRESS, 31, None)),
        (r"NVRM: Xid (PCI:0000:3b:00): 31, pid=1, name=\x0aNVRM: Xid (PCI:0000:1a:00): 79, x", (ADDRESS, 31, None)),
        ("NVRM: Xid (PCI:0000:3b:00): 31, name=x;NVRM: loading NVIDIA UNIX x86_64", (ADDRESS, 31, None)),
    ],
)
def test_an_xid_is_what_the_start_of_its_line_says(tmp_path, text, expected):
    assert taken(tmp_path, f"4,1873,912345678,-,caller=T1;{text}", " SUBSYSTEM=pci") == [expected]


@pytest.mark.parametrize(
    "record",
    [
        "12,1,1,-;NVRM: Xid (PCI:0000:3b:00): 79, written from user space",
        "6,1,1,-;NVRM: Xid (PCI:[4242]: segfault at 0",
        "6,1,1,-;Killed process 4242 (x;NVRM: Xid (PCI:0000:3b:00): 79, )",
        "6,1,1,-;nvidia-nvswitch[4242]: segfault at 0 SXid (PCI:0000:c5:00.0): 22003, Fatal",
        " DEVICE=4,1,1,-;NVRM: Xid (PCI:0000:3b:00): 79, x",
    ],
)
def test_what_a_workload_can_write_is_no_xid(tmp_path, record):
    assert taken(tmp_path, record) == []


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("pid=4242, name=python3, Ch 8", (4242, "python3")),
        ("pid=4242, Ch 8", (4242, "")),
        ("pid='<unknown>', name=<unknown>, pid=7, name=x,", (None, "")),
        ("pid=1, name=a, pid=7, name=b, Ch 8", (1, "a")),
        ("pid=1, name=\x1b[2J\\x0a, Ch 8", (1, r"?[2J\x0a")),
    ],
)
def test_the_process_is_the_one_that_follows_the_number_and_its_name_stays_text(tmp_path, rest, expected):
    lines = [rest, "Graphics Exception"]
    (log := tmp_path / "kmsg").write_text(
        "".join(f"4,{n},1,-;NVRM: Xid (PCI:0000:3b:00): 13, {lines[n]}\n" for n in (0, 1))
    )
    assert [(xid.pid, xid.process) for xid in KernelLog(log, Bookmark()).take([ADDRESS])] == [expected]


@pytest.mark.parametrize(
    ("rest", "kinds"),
    [("Fatal, Link 17 LTSSM Fault Up", ["fatal-sxid"]), ("Non-fatal, Link 3", ["sxid"]), ("Severity 1 Engine 0", [])],
)
def test_an_nvswitchs_error_is_read_by_its_word(tmp_path, rest, kinds):
    (log := tmp_path / "kmsg").write_text(f"4,1,1,-;nvidia-nvswitch2: SXid (PCI:0000:c5:00.0): 20034, {rest}\n")
    assert [xid.event.kind for xid in KernelLog(log, Bookmark()).take([NVSWITCHES])] == kinds


def test_what_was_dealt_with_or_came_before_a_reload_of_the_module_is_left_out(tmp_path):
    records = [f"4,{number},1,-;NVRM: Xid (PCI:0000:3b:00): {number}, x" for number in (48, 74, 95)]
    assert [xid for _, xid, _ in taken(tmp_path, *records, after=48)] == [74, 95]
    records.insert(2, "4,80,1,-;NVRM: loading NVIDIA UNIX Open Kernel Module for x86_64  580.65.06")
    assert [xid for _, xid, _ in taken(tmp_path, *records)] == [95]
