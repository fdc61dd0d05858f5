"""Loading kernel modules, with a script in modprobe's place, and the link to nvidia-persistenced."""

import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from draplugin.cli.common.host import the_machine
from draplugin.errors import Problem
from draplugin.gpu.client import NvmlClient
from draplugin.gpu.daemon_sockets import link_socket
from draplugin.gpu.fake import faults
from draplugin.gpu.host_files.root import Root
from draplugin.gpu.modules import Modprobe
from draplugin.gpu.scanner import scan
from tests.harness import host, tools


def tree_with_modprobe(tree, script):
    """A root with a shell, which needs the libraries that this machine's has."""
    listed = tools.run("ldd", "/bin/sh").split()
    for file in ("/bin/sh", *(word for word in listed if word.startswith("/"))):
        (tree / file[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, tree / file[1:])
    (modprobe := tree / "sbin/modprobe").parent.mkdir()
    modprobe.write_text(f"#!/bin/sh\n{script}\n")
    modprobe.chmod(0o755)


@pytest.mark.skipif(host.why_not() is not None, reason="it needs root")
def test_modprobe_runs_in_the_driver_container_or_else_on_the_host(tmp_path):
    modprobe = Modprobe(Root(tmp_path), "/run/driver", NvmlClient(None))
    with pytest.raises(Problem, match="the node has no modprobe: run 'modprobe nvidia-uvm' on the node"):
        modprobe.load("nvidia-uvm")
    tree_with_modprobe(tmp_path, "echo Module not found; exit 1")
    with pytest.raises(Problem, match="nvidia-uvm is not loaded, and modprobe ended with status 1: Module not found"):
        modprobe.load("nvidia-uvm")
    tree_with_modprobe(tmp_path / "run/driver", 'echo "$@" >/asked')
    modprobe.load("nvidia-uvm")
    assert (tmp_path / "run/driver/asked").read_text() == "nvidia-uvm\n"


def fake_machine(node, asked):
    machine = the_machine(SimpleNamespace(host_root=node.home, boot_id_file=node.home / "none"), node.paths, fake=True)
    return replace(machine, load_module=lambda module: (asked.append(module), machine.load_module(module)))


def test_after_a_boot_uvm_is_loaded_once_and_the_hosts_node_is_not_needed(node):
    node.plug_in(1)
    machine = fake_machine(node, asked := [])
    first, second = scan(machine, lambda: True), scan(machine, lambda: True)
    assert (asked, len(first.gpus), first.files_changed(), second) == (["nvidia-uvm"], 1, False, first)
    (uvm,) = (each for each in first.common_edits["deviceNodes"] if each["path"] == "/dev/nvidia-uvm")
    assert (uvm["major"], "hostPath" in uvm, machine.host.find("/dev/nvidia-uvm")) == (62, False, None)


@pytest.mark.parametrize(("fault", "expected"), [("unbound", ["nvidia", "nvidia-uvm"]), ("vfio", [])])
def test_the_main_module_is_loaded_only_for_a_gpu_that_no_driver_has(node, fault, expected):
    faults.add_fault(node.hardware, node.plug_in(1).gpus[0].uuid, fault)
    (node.hardware.root / "proc/devices").write_text("Character devices:\n")
    scan(fake_machine(node, asked := []), lambda: True)
    assert asked == expected


def test_outside_a_pod_the_daemons_directory_is_left_alone(tmp_path):
    link_socket(Path("/host/run/nvidia-persistenced/socket"), tmp_path / "socket")
    assert list(tmp_path.iterdir()) == []
