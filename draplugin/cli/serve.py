"""Run the driver: offer this node's GPUs to the scheduler, and prepare the claims that the kubelet sends.

draplugin serve --node-name gpu-node-1
draplugin serve --node-name kind-worker --fake-gpus 8 --fake-model h100
"""

import re
from argparse import ArgumentError, ArgumentParser, ArgumentTypeError, Namespace
from copy import copy
from dataclasses import replace

import msgspec

from draplugin.cli.common.host import (
    add_host_arguments,
    add_mps_shm_argument,
    machine_with_changes,
    mps_shm_dir,
    read_boot_id,
    the_machine,
)
from draplugin.cli.common.options import (
    add_node_arguments,
    between,
    node_settings,
    object_name,
    option,
    stop_signal,
    switch,
)
from draplugin.driver.devices import Sharing
from draplugin.driver.main import Driver
from draplugin.driver.mps.config import MpsSettings
from draplugin.driver.node_groups import GpuChoice, LabelSettings, NodeGroup
from draplugin.durations import parse_duration
from draplugin.errors import Problem
from draplugin.gpu.client import DEADLINE_SECONDS
from draplugin.gpu.direct import KINDS
from draplugin.gpu.fake.hardware import FakeHardware
from draplugin.gpu.fake.install import plug_in
from draplugin.gpu.fake.models import MAX_FAKE_GPUS, MODELS
from draplugin.gpu.host_files.hook import IN_IMAGE, ShippedHook
from draplugin.gpu.indexes import Indexes
from draplugin.gpu.model import canonical
from draplugin.gpu.scanner import Machine
from draplugin.health.history import FABRIC_SECONDS
from draplugin.health.monitor import HealthSettings
from draplugin.health.xids import Grade, XidPolicy
from draplugin.ops.node.undo import undo_after_last_claims
from draplugin.storage.safe_dir import SafeDir


class GroupFlags(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    name: str
    node_selector: dict[str, str]
    # By name, without the dashes.
    flags: dict[str, str] = {}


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


def strategy(text: str) -> str:
    if text.lower() not in ("single", "mixed"):
        raise ArgumentTypeError(f"{text!r} is not single or mixed")
    return text.lower()


def auto_switch(text: str) -> bool | None:
    try:
        return None if text.lower() == "auto" else switch(text)
    except ArgumentTypeError:
        raise ArgumentTypeError(f"{text!r} is not auto, true or false") from None


def namespace_and_name(text: str) -> tuple[str, str]:
    namespace, _, name = text.partition("/")
    return object_name(namespace), object_name(name)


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


def interval(text: str) -> float | None:
    if text.strip().lower() in ("", "never", "off", "false", "0"):
        return None
    try:
        return parse_duration(text, least=0, most=float("inf"), needs_unit=True) or None
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def node_groups(text: str) -> list[GroupFlags]:
    try:
        groups = msgspec.json.decode(text or "[]", type=list[GroupFlags])
    except msgspec.DecodeError as error:
        raise ArgumentTypeError(f"this is not a JSON list of {{name, nodeSelector, flags}}: {error}") from None
    names = [group.name for group in groups]
    for name in (name for name in names if not name or names.count(name) > 1):
        raise ArgumentTypeError(f"each group needs a name of its own, and {name!r} is not one")
    return groups


def add_arguments(parser: ArgumentParser) -> None:
    add_node_arguments(parser)
    add_host_arguments(parser)
    option(parser, "--cdi-hook", hook, "auto", "nvidia-cdi-hook: auto (the image's or the node's), none or a path")
    option(parser, "--device-metadata", switch, "true", "mount the device metadata file into containers")
    option(parser, "--nvml-seconds", between(1, 3600), str(DEADLINE_SECONDS), "after which an NVML call has hung")
    add_mps_shm_argument(parser)
    option(parser, "--node-labels", switch, "false", "give the Node the labels of GPU Feature Discovery")
    option(parser, "--mig-strategy", strategy, "single", "how those describe MIG instances: single or mixed")
    option(parser, "--shares-renamed", switch, "false", "leave -SHARED out of them, as for nvidia.com/gpu.shared")
    for kind in KINDS:
        option(
            parser, f"--{kind}", auto_switch, "false", "give its devices to pods that ask for nvidia.com/gpu, or auto"
        )
    option(parser, "--brake", namespace_and_name, None, "the fleet's brake, to ask before evicting or resetting")
    option(parser, "--node-groups", node_groups, "", "JSON: [{name, nodeSelector, flags}], to override the flags below")
    _add_group_arguments(parser)


def _add_group_arguments(parser: ArgumentParser) -> None:
    option(parser, "--fake-gpus", between(0, MAX_FAKE_GPUS), "0", "fake this many GPUs, in place of NVML")
    option(parser, "--fake-model", model, "h100", ", ".join(MODELS))
    option(parser, "--exclude-gpus", gpu_list, "", "UUIDs, indices or PCI addresses to leave alone, with commas")
    option(parser, "--xids", grades, "", "grades that replace the catalogue's, such as 13=unhealthy,109=ignore")
    option(parser, "--unknown-xids", grade, "degraded", f"the grade of any other XID: {', '.join(Grade)}")
    option(parser, "--poll-seconds", between(1, 3600), "5", "how often each GPU's state is read")
    option(parser, "--settle-seconds", between(0, 86400), "60", "how long a repaired GPU must stay clean")
    option(parser, "--fabric-seconds", between(0, 86400), str(FABRIC_SECONDS), "for a GPU to join its NVLink fabric")
    option(parser, "--require-fabric", switch, "true", "false for FABRIC_MODE=1, where GPUs join only when in use")
    option(parser, "--evict", switch, "false", "evict the pods of a GPU that has failed")
    option(parser, "--auto-reset", switch, "false", "reset a failed GPU once no container has it, if that can cure it")
    option(parser, "--dry-run", switch, "false", "only say what those two would do; with neither, what both would")
    option(parser, "--node-condition", switch, "false", "keep the condition GPUUnhealthy on the Node")
    option(parser, "--test-idle", interval, "", "how often to test a GPU that nobody has, such as 24h; empty for never")
    option(parser, "--dynamic-mig", switch, "false", "offer every MIG profile, and make instances on demand")
    option(parser, "--consumable-shares", shares, "disabled", "let claims share a device: a count, memory or unlimited")
    option(parser, "--mps", switch, "false", "accept MPS configs; 'draplugin mps' must run on the node")
    option(parser, "--mps-enforce-shares", switch, "false", "with --mps, limit every share of memory through MPS")


def groups_of(arguments: Namespace) -> list[NodeGroup]:
    """The last is for the nodes that are in no group."""
    return [_group(arguments, given) for given in (*(arguments.node_groups or ()), GroupFlags("", {}))]


def _group(arguments: Namespace, given: GroupFlags) -> NodeGroup:
    _add_group_arguments(parser := ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False))
    try:
        flags, unknown = parser.parse_known_args([f"--{k}={v}" for k, v in given.flags.items()], copy(arguments))
    except ArgumentError as error:
        raise Problem(f"in node group {given.name}, {error}") from None
    if unknown:
        raise Problem(f"in node group {given.name}, {unknown[0].partition('=')[0]} is not a flag that a group can set")
    rehearses_both = flags.dry_run and not (flags.evict or flags.auto_reset)
    return NodeGroup(
        name=given.name,
        node_selector=given.node_selector,
        health=HealthSettings(
            XidPolicy(flags.xids, flags.unknown_xids),
            flags.poll_seconds,
            flags.settle_seconds,
            flags.evict or rehearses_both,
            flags.node_condition,
            flags.fabric_seconds if flags.require_fabric else None,
            flags.auto_reset or rehearses_both,
            dry_run=flags.dry_run,
            test_idle_seconds=flags.test_idle,
        ),
        sharing=Sharing(flags.dynamic_mig, flags.consumable_shares),
        mps=MpsSettings(flags.mps, flags.mps_enforce_shares, mps_shm_dir(arguments)),
        device_metadata=arguments.device_metadata,
        labels=LabelSettings(flags.mig_strategy if flags.node_labels else None, flags.shares_renamed),
        gpus=GpuChoice(flags.fake_gpus, flags.fake_model if flags.fake_gpus else "", tuple(sorted(flags.exclude_gpus))),
    )


def run(arguments: Namespace) -> None:
    wait_for_stop = stop_signal()
    settings, boot_id = replace(node_settings(arguments), brake=arguments.brake), read_boot_id(arguments)

    def machine_for(gpus: GpuChoice) -> Machine:
        if gpus.fake_count:
            hardware = FakeHardware(settings.paths.fake_hardware)
            plug_in(hardware, settings.node_name, gpus.fake_count, gpus.fake_model, boot_id)
        machine = the_machine(arguments, settings.paths, fake=bool(gpus.fake_count), seconds=arguments.nvml_seconds)
        cdi_hook = "none" if gpus.fake_count else arguments.cdi_hook
        shipped = None if gpus.fake_count else ShippedHook(IN_IMAGE, arguments.hook_dir or settings.paths.hooks)
        indexes, excluded = Indexes(SafeDir(settings.paths.state), fake=bool(gpus.fake_count)), frozenset(gpus.excluded)
        machine = replace(machine, gpu_direct={kind: getattr(arguments, kind) for kind in KINDS})
        return replace(machine, indexes=indexes, excluded=excluded, cdi_hook=cdi_hook, shipped_hook=shipped)

    driver = Driver(settings=settings, groups=groups_of(arguments), machine_for=machine_for, boot_id=boot_id)
    driver.run(wait_for_stop)
    undo_after_last_claims(settings.paths, machine_with_changes(arguments, settings.paths), driver.is_uninstalled)
