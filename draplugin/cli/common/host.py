"""Flags of the commands that load NVML."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath

from draplugin.cli.common.options import option, path
from draplugin.gpu.changes import ChangeLog
from draplugin.gpu.client import DEADLINE_SECONDS, NvmlClient
from draplugin.gpu.fake.hardware import FakeHardware
from draplugin.gpu.fake.kernel import load_module
from draplugin.gpu.fork_server import ForkServer
from draplugin.gpu.host_files.hook import IN_IMAGE, ShippedHook
from draplugin.gpu.host_files.root import Root
from draplugin.gpu.modules import Modprobe
from draplugin.gpu.scanner import Machine
from draplugin.paths import NodePaths
from draplugin.storage.safe_dir import SafeDir


def add_host_arguments(parser: ArgumentParser) -> None:
    option(parser, "--driver-root", path, "/", "where on the host the NVIDIA driver is installed")
    option(parser, "--host-root", path, "/", "where this process sees the host's /")
    add_boot_id_argument(parser)


def add_boot_id_argument(parser: ArgumentParser) -> None:
    option(parser, "--boot-id-file", path, "/proc/sys/kernel/random/boot_id", "changes with each boot")


def read_boot_id(arguments: Namespace) -> str:
    try:
        return str(arguments.boot_id_file.read_text().strip())
    except OSError:
        return ""


def the_machine(arguments: Namespace, paths: NodePaths, *, fake: bool, seconds: float = DEADLINE_SECONDS) -> Machine:
    fork_server = ForkServer()
    machine = Machine(
        host=Root(arguments.host_root),
        driver_root="/",
        cdi_hook="none",
        excluded=frozenset(),
        changes=ChangeLog(SafeDir(paths.changes), read_boot_id(arguments)),
        new_worker=partial(NvmlClient, paths.fake_hardware if fake else None, seconds, fork_server),
        fork_server=fork_server,
        processes=arguments.host_root / "proc",
    )
    if fake:
        hardware = FakeHardware(paths.fake_hardware)
        host = Root(hardware.root, PurePosixPath(hardware.root))
        return replace(machine, host=host, load_module=partial(load_module, hardware), own_dev=host.local("dev"))
    modprobe = Modprobe(machine.host, str(arguments.driver_root), machine.worker("modprobe"))
    return replace(
        machine,
        driver_root=str(arguments.driver_root),
        shipped_hook=ShippedHook(IN_IMAGE, paths.hooks),
        load_module=modprobe.load,
    )
