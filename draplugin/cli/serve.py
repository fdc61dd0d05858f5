"""Run the driver: offer this node's GPUs to the scheduler, and prepare the claims that the kubelet sends.

draplugin serve --node-name gpu-node-1
draplugin serve --node-name kind-worker --fake-gpus 8 --fake-model h100
"""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import replace

from draplugin.cli.common.host import add_host_arguments, read_boot_id, the_machine
from draplugin.cli.common.options import add_node_arguments, between, node_settings, option, stop_signal, switch
from draplugin.driver.devices import Sharing
from draplugin.driver.main import Driver
from draplugin.gpu.client import DEADLINE_SECONDS
from draplugin.gpu.fake.hardware import FakeHardware
from draplugin.gpu.fake.install import plug_in
from draplugin.gpu.fake.models import MAX_FAKE_GPUS, MODELS
from draplugin.gpu.model import canonical
from draplugin.health.history import FABRIC_SECONDS
from draplugin.health.monitor import HealthSettings
from draplugin.health.xids import Grade, XidPolicy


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


def shares(text: str) -> int | str | None:
    if text.lower() in ("", "disabled"):
        return None
    if text.lower() in ("memory", "unlimited"):
        return text.lower()
    if not text.isdecimal():
        raise ArgumentTypeError(f"{text!r} is not a number of shares, memory, unlimited or disabled")
    return between(1, 1000)(text)


def add_arguments(parser: ArgumentParser) -> None:
    add_node_arguments(parser)
    add_host_arguments(parser)
    option(parser, "--cdi-hook", hook, "auto", "nvidia-cdi-hook: auto (the image's or the node's), none or a path")
    option(parser, "--fake-gpus", between(0, MAX_FAKE_GPUS), "0", "fake this many GPUs, in place of NVML")
    option(parser, "--fake-model", model, "h100", ", ".join(MODELS))
    option(parser, "--exclude-gpus", gpu_list, "", "UUIDs, indices or PCI addresses to leave alone, with commas")
    option(parser, "--xids", grades, "", "grades that replace the catalogue's, such as 13=unhealthy,109=ignore")
    option(parser, "--unknown-xids", grade, "degraded", f"the grade of any other XID: {', '.join(Grade)}")
    option(parser, "--poll-seconds", between(1, 3600), "5", "how often each GPU's state is read")
    option(parser, "--settle-seconds", between(0, 86400), "60", "how long a repaired GPU must stay clean")
    option(parser, "--fabric-seconds", between(0, 86400), str(FABRIC_SECONDS), "for a GPU to join its NVLink fabric")
    option(parser, "--require-fabric", switch, "true", "false for FABRIC_MODE=1, where GPUs join only when in use")
    option(parser, "--nvml-seconds", between(1, 3600), str(DEADLINE_SECONDS), "after which an NVML call has hung")
    option(parser, "--evict", switch, "false", "evict the pods of a GPU that has failed")
    option(parser, "--auto-reset", switch, "false", "reset a failed GPU once no container has it, if that can cure it")
    option(parser, "--node-condition", switch, "false", "keep the condition GPUUnhealthy on the Node")
    option(parser, "--dynamic-mig", switch, "false", "offer every MIG profile, and make instances on demand")
    option(parser, "--consumable-shares", shares, "disabled", "let claims share a device: a count, memory or unlimited")


def run(arguments: Namespace) -> None:
    stop = stop_signal()
    settings = node_settings(arguments)
    health = HealthSettings(
        XidPolicy(arguments.xids, arguments.unknown_xids),
        arguments.poll_seconds,
        arguments.settle_seconds,
        arguments.evict,
        arguments.node_condition,
        arguments.fabric_seconds if arguments.require_fabric else None,
        arguments.auto_reset,
    )
    paths, boot_id = settings.paths, read_boot_id(arguments)
    if arguments.fake_gpus:
        plug_in(
            FakeHardware(paths.fake_hardware), settings.node_name, arguments.fake_gpus, arguments.fake_model, boot_id
        )
    machine = the_machine(arguments, paths, fake=bool(arguments.fake_gpus), seconds=arguments.nvml_seconds)
    machine = replace(
        machine, excluded=arguments.exclude_gpus, cdi_hook="none" if arguments.fake_gpus else arguments.cdi_hook
    )
    sharing = Sharing(arguments.dynamic_mig, arguments.consumable_shares)
    Driver(settings=settings, health=health, sharing=sharing, machine=machine, boot_id=boot_id).run(stop)
