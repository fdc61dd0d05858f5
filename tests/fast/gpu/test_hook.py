"""Which nvidia-cdi-hook a spec names, and what it is asked to do."""

import pytest

from draplugin.errors import Problem
from draplugin.gpu.host_files.hook import ShippedHook
from tests.fast.hosts import LAYOUTS, LIB, VERSION, Host, mounts

OLDEST = ["create-symlinks", "update-ldcache"]
NEWEST = [
    "create-symlinks",
    "enable-cuda-compat",
    "update-ldcache",
    "disable-device-node-modification",
    "update-application-profile",
]


@pytest.fixture
def host(tmp_path):
    host = Host(tmp_path / "host")
    host.install(*LAYOUTS["ubuntu"])
    host.add("/sbin/ldconfig")
    return host


@pytest.fixture
def shipped(tmp_path):
    return ShippedHook(tmp_path / "in-image", tmp_path / "hooks")


def script(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"#!/bin/sh\n{text}\n")
    file.chmod(0o755)


def hook_with(file, commands):
    rows = "".join(f"   {command}   Does it\n" for command in sorted([*commands, "chmod"]))
    script(file, f"echo 'NAME:\n   NVIDIA CDI Hook\n\nCOMMANDS:\n{rows}'")


def used(edits):
    (path,) = {hook["path"] for hook in edits["hooks"]}
    return path, [hook["args"][1] for hook in edits["hooks"]]


@pytest.mark.parametrize("commands", [OLDEST, NEWEST[:3], NEWEST])
def test_a_hook_gets_only_the_commands_that_it_has_and_always_an_environment(host, commands):
    hook_with(host.root.local("/usr/bin/nvidia-cdi-hook"), commands)
    edits = host.edits()
    assert used(edits) == ("/usr/bin/nvidia-cdi-hook", commands)
    assert [hook["env"] for hook in edits["hooks"]] == [["NVIDIA_CTK_DEBUG=false"]] * len(commands)
    arguments = {hook["args"][1]: hook["args"][2:] for hook in edits["hooks"]}
    assert arguments["create-symlinks"][:2] == ["--link", f"libcuda.so.{VERSION}::{LIB}/libcuda.so"]
    assert arguments["update-ldcache"] == ["--folder", LIB]
    assert commands == OLDEST or arguments["enable-cuda-compat"] == [f"--host-driver-version={VERSION}"]
    assert f"{LIB}/libcuda.so.1" not in mounts(edits)
    assert edits["env"] == ["NVIDIA_VISIBLE_DEVICES=void", f"NVIDIA_CTK_LIBCUDA_DIR={LIB}"]


def test_with_no_hook_triton_is_told_where_libcuda_is_and_the_reason_is_kept(host, shipped):
    def why(**options):
        edits = host.edits(**options)
        assert ("hooks" in edits, edits["env"][-1]) == (False, f"TRITON_LIBCUDA_PATH={LIB}")
        return host.files.why_no_hook

    assert why(shipped=shipped) == "the node has none, and the image has none"
    script(shipped.source, "exit 1")
    assert "the image's cannot be run" in why(shipped=shipped)
    hook_with(shipped.source, NEWEST)
    assert why(shipped=shipped, hook="none") == "cdiHook is none"
    host.root.local("/sbin/ldconfig").unlink()
    assert "no /sbin/ldconfig" in why(shipped=shipped)


def test_the_search_goes_past_hooks_that_do_not_work_to_the_one_behind_gpu_operators_script(host):
    host.add("/usr/bin/nvidia-cdi-hook")
    script(host.root.local("/usr/local/bin/nvidia-cdi-hook"), "exit 1")
    script(host.root.local(path := "/usr/local/nvidia/toolkit/nvidia-cdi-hook"), f"exec {path}.real")
    hook_with(host.root.local(f"{path}.real"), NEWEST[:3])
    assert used(host.edits()) == (path, NEWEST[:3])


def test_a_named_hook_is_used_or_refused(host):
    with pytest.raises(Problem, match="/opt/hook is missing: correct --cdi-hook"):
        host.edits(hook="/opt/hook")
    host.add("/opt/hook")
    with pytest.raises(Problem, match="/opt/hook is not a program"):
        host.edits(hook="/opt/hook")
    script(host.root.local("/opt/hook"), "exit 127")
    assert used(host.edits(hook="/opt/hook")) == ("/opt/hook", OLDEST)


def test_the_images_hook_comes_first_and_an_upgrade_leaves_the_copy_that_specs_name(host, shipped):
    hook_with(host.root.local("/usr/bin/nvidia-cdi-hook"), OLDEST)
    copies = []
    for commands in (NEWEST[:3], NEWEST[:4], NEWEST):
        hook_with(shipped.source, commands)
        path, asked = used(host.edits(shipped=shipped))
        assert asked == commands
        copies.append(path)
    shipped.remove_unused({copies[1]})
    assert set(map(str, shipped.directory.iterdir())) == set(copies[1:])


def test_a_damaged_copy_is_noticed_and_replaced(host, shipped):
    hook_with(shipped.source, NEWEST)
    host.edits(shipped=shipped)
    (copy,) = shipped.directory.iterdir()
    assert str(copy) in host.finder.stamps
    copy.write_text("damaged")
    assert used(host.edits(shipped=shipped)) == (str(copy), NEWEST)


@pytest.mark.parametrize(("directory", "mounted"), [(LIB, False), (LIB[4:], False), (f"{LIB}/", False), ("/opt", True)])
def test_a_path_in_a_vendor_file_is_never_mounted_where_the_hook_makes_a_link(host, directory, mounted):
    hook_with(host.root.local("/usr/bin/nvidia-cdi-hook"), OLDEST)
    host.add("/etc/OpenCL/vendors/nvidia.icd", f"{directory}/libcuda.so.1\n".encode())
    edits = host.edits()
    assert [path for path in mounts(edits) if path.endswith("libcuda.so.1")] == ["/opt/libcuda.so.1"] * mounted
    assert f"libcuda.so.{VERSION}::{LIB}/libcuda.so.1" in edits["hooks"][0]["args"]
