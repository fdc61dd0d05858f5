"""Run the driver: offer this node's GPUs to the scheduler, and prepare the claims that the kubelet sends.

draplugin serve --node-name gpu-node-1
draplugin serve --node-name kind-worker --fake-gpus 8 --fake-model h100
"""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path, PurePosixPath

from draplugin.cli.options import add_node_arguments, between, node_settings, option, path, stop_signal
from draplugin.driver.driver import Driver
from draplugin.gpu.fake.hardware import FakeHardware
from draplugin.gpu.fake.install import plug_in
from draplugin.gpu.fake.models import MAX_FAKE_GPUS, MODELS
from draplugin.gpu.nvml import Nvml
from draplugin.gpu.root import Root
from draplugin.gpu.scanner import Machine
from draplugin.shim.endpoint import NodeSettings


def model(text: str) -> str:
    """Also as people write it: A100 80GB."""
    name = re.sub(r"[\s_-]+", "-", text.lower()).removesuffix("gb").removesuffix("-")
    if name not in MODELS:
        raise ArgumentTypeError(f"{text!r} is not a model that can be faked: use {', '.join(MODELS)}")
    return name


def hook(text: str) -> str:
    if text.lower() in ("auto", "none"):
        return text.lower()
    if not text.startswith("/"):
        raise ArgumentTypeError(f"{text!r} is not auto, none or an absolute path")
    return text


def add_arguments(parser: ArgumentParser) -> None:
    add_node_arguments(parser)
    option(parser, "--driver-root", path, "/", "where on the host the NVIDIA driver is installed")
    option(parser, "--host-root", path, "/", "where this process sees the host's /")
    option(parser, "--cdi-hook", hook, "auto", "nvidia-cdi-hook on the host: auto, none or its path")
    option(parser, "--fake-gpus", between(0, MAX_FAKE_GPUS), "0", "fake this many GPUs, in place of NVML")
    option(parser, "--fake-model", model, "h100", ", ".join(MODELS))
    option(parser, "--boot-id-file", path, "/proc/sys/kernel/random/boot_id", "changes with each boot")


def run(arguments: Namespace) -> None:
    stop = stop_signal()
    settings = node_settings(arguments)
    Driver(settings, _machine(arguments, settings), _boot_id(arguments.boot_id_file)).run(stop)


def _machine(arguments: Namespace, settings: NodeSettings) -> Machine:
    if not arguments.fake_gpus:
        return Machine(Root(arguments.host_root), str(arguments.driver_root), arguments.cdi_hook, Nvml(None))
    hardware = FakeHardware(settings.paths.fake_hardware)
    plug_in(hardware, settings.node_name, arguments.fake_gpus, arguments.fake_model)
    return Machine(Root(hardware.root, PurePosixPath(hardware.root)), "/", "none", Nvml(hardware.directory))


def _boot_id(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""
