"""Flags of the commands that load NVML."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

from draplugin.cli.common.options import option, path
from draplugin.gpu.changes import ChangeLog
from draplugin.gpu.client import DEADLINE_SECONDS, NvmlClient
from draplugin.gpu.fake.hardware import FakeHardware
from draplugin.gpu.fake.kernel import load_module
from draplugin.gpu.fork_server import ForkServer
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


def add_mps_shm_argument(parser: ArgumentParser) -> None:
    option(parser, "--mps-shm-dir", path, None, "for MPS claims' /dev/shm; by default /dev/shm/draplugin-<driver name>")


def mps_shm_dir(arguments: Namespace) -> Path:
    return Path(arguments.mps_shm_dir or f"/dev/shm/draplugin-{arguments.driver_name}")


def read_boot_id(arguments: Namespace) -> str:
    try:
        return str(arguments.boot_id_file.read_text().strip())
    except OSError:
        return ""


def machine_with_changes(arguments: Namespace, paths: NodePaths) -> Machine:
    """The fake machine if it is the one whose GPUs we have changed, and otherwise the real one."""
    machine = the_machine(arguments, paths, fake=False)
    fakes = FakeHardware(paths.fake_hardware).read().gpus if paths.fake_hardware.exists() else ()
    is_fake = any(gpu.uuid in machine.changes.uuids() for gpu in fakes)
    return the_machine(arguments, paths, fake=True) if is_fake else machine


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
        makes_device_nodes=arguments.host_root != Path("/"),
        load_module=modprobe.load,
    )
