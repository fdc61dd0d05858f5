"""Run the driver: offer this node's GPUs to the scheduler, and prepare the claims that the kubelet sends.

draplugin serve --node-name gpu-node-1
draplugin serve --node-name kind-worker --fake-gpus 8 --fake-model h100
"""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from functools import partial
from pathlib import Path, PurePosixPath

from draplugin.cli.options import add_node_arguments, between, node_settings, option, path, stop_signal
from draplugin.driver.driver import Driver
from draplugin.gpu.fake.hardware import FakeHardware
from draplugin.gpu.fake.install import plug_in
from draplugin.gpu.fake.models import MAX_FAKE_GPUS, MODELS
from draplugin.gpu.identifiers import canonical
from draplugin.gpu.nvml import DEADLINE_SECONDS, Nvml
from draplugin.gpu.root import Root
from draplugin.gpu.scanner import Machine
from draplugin.health.monitor import HealthSettings
from draplugin.health.xids import Grade, XidPolicy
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


def gpu_list(text: str) -> frozenset[str]:
    found = {item: canonical(item) for item in re.split(r"[\s,;]+", text) if item}
    for item in (item for item, identifier in found.items() if identifier is None):
        raise ArgumentTypeError(f"{item!r} is not a GPU's UUID, index or PCI address")
    return frozenset(filter(None, found.values()))


def grade(text: str) -> Grade:
    try:
        return Grade(text.strip().lower())
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not one of {', '.join(Grade)}") from None


def grades(text: str) -> dict[int, Grade]:
    pairs = (item.partition("=") for item in text.split(",") if item.strip())
    return {between(1, 999)(xid.strip()): grade(name) for xid, _, name in pairs}


def switch(text: str) -> bool:
    answers = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
    if text.lower() not in answers:
        raise ArgumentTypeError(f"{text!r} is not true or false")
    return answers[text.lower()]


def add_arguments(parser: ArgumentParser) -> None:
    add_node_arguments(parser)
    option(parser, "--driver-root", path, "/", "where on the host the NVIDIA driver is installed")
    option(parser, "--host-root", path, "/", "where this process sees the host's /")
    option(parser, "--cdi-hook", hook, "auto", "nvidia-cdi-hook on the host: auto, none or its path")
    option(parser, "--fake-gpus", between(0, MAX_FAKE_GPUS), "0", "fake this many GPUs, in place of NVML")
    option(parser, "--fake-model", model, "h100", ", ".join(MODELS))
    option(parser, "--exclude-gpus", gpu_list, "", "UUIDs, indices or PCI addresses to leave alone, with commas")
    option(parser, "--xids", grades, "", "grades that replace the catalogue's, such as 13=unhealthy,109=ignore")
    option(parser, "--unknown-xids", grade, "degraded", f"the grade of any other XID: {', '.join(Grade)}")
    option(parser, "--poll-seconds", between(1, 3600), "5", "how often each GPU's state is read")
    option(parser, "--settle-seconds", between(0, 86400), "60", "how long a repaired GPU must stay clean")
    option(parser, "--nvml-seconds", between(1, 3600), str(DEADLINE_SECONDS), "after which an NVML call has hung")
    option(parser, "--evict", switch, "false", "evict the pods of an unhealthy GPU, by a NoExecute taint")
    option(parser, "--node-condition", switch, "false", "keep the condition GPUUnhealthy on the Node")
    option(parser, "--boot-id-file", path, "/proc/sys/kernel/random/boot_id", "changes with each boot")


def run(arguments: Namespace) -> None:
    stop = stop_signal()
    settings = node_settings(arguments)
    health = HealthSettings(
        XidPolicy(arguments.xids, arguments.unknown_xids),
        arguments.poll_seconds,
        arguments.settle_seconds,
        arguments.evict,
        arguments.node_condition,
    )
    boot_id = _boot_id(arguments.boot_id_file)
    Driver(settings, health, _machine(arguments, settings, boot_id), boot_id).run(stop)


def _machine(arguments: Namespace, settings: NodeSettings, boot_id: str) -> Machine:
    fake = None
    files = (Root(arguments.host_root), str(arguments.driver_root), arguments.cdi_hook)
    if arguments.fake_gpus:
        hardware = FakeHardware(fake := settings.paths.fake_hardware)
        plug_in(hardware, settings.node_name, arguments.fake_gpus, arguments.fake_model, boot_id)
        files = (Root(hardware.root, PurePosixPath(hardware.root)), "/", "none")
    nvml = partial(Nvml, fake, arguments.nvml_seconds)
    return Machine(*files, arguments.exclude_gpus, discoverer=nvml(), listener=nvml(), checker=nvml())


def _boot_id(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""
