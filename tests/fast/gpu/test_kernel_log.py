"""Lines as the NVIDIA driver writes them. tests/vm has a real kernel's log."""

import pytest

from draplugin.gpu.kernel_log import KernelLog

ADDRESS = "0000:3b:00.0"


def taken(tmp_path, *records, after=-1):
    (log := tmp_path / "kmsg").write_text("".join(f"{record}\n" for record in records))
    (kernel_log := KernelLog(log, after)).read()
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
        " DEVICE=4,1,1,-;NVRM: Xid (PCI:0000:3b:00): 79, x",
    ],
)
def test_what_a_workload_can_write_is_no_xid(tmp_path, record):
    assert taken(tmp_path, record) == []


def test_what_was_dealt_with_or_came_before_a_reload_of_the_module_is_left_out(tmp_path):
    records = [f"4,{number},1,-;NVRM: Xid (PCI:0000:3b:00): {number}, x" for number in (48, 74, 95)]
    assert [xid for _, xid, _ in taken(tmp_path, *records, after=48)] == [74, 95]
    records.insert(2, "4,80,1,-;NVRM: loading NVIDIA UNIX Open Kernel Module for x86_64  580.65.06")
    assert [xid for _, xid, _ in taken(tmp_path, *records)] == [95]
