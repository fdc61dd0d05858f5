"""The old plugin's settings on a node, and the chart values that mean the same. All of it is pure."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import yaml

from draplugin.cluster.types import JsonObject
from draplugin.ops.doctor.releases import selects
from draplugin.ops.switch.fleet import GPU, SWITCHED, Fleet, Move, OldPlugin, is_switched, operator_labels
from draplugin.ops.view.objects import containers_of, labels_of, node_affinity

_CONFIG_LABEL = "nvidia.com/device-plugin.config"
# By their names in the plugin's config file.
_VARIABLES = {
    "migStrategy": "MIG_STRATEGY",
    "nvidiaDriverRoot": "NVIDIA_DRIVER_ROOT",
    "gdrcopyEnabled": "GDRCOPY_ENABLED",
    "gdsEnabled": "GDS_ENABLED",
    "mofedEnabled": "MOFED_ENABLED",
}


@dataclass(frozen=True)
class Config:
    flags: Mapping[str, str] = field(default_factory=dict)
    # How many pods can have one device.
    replicas: int = 1
    has_mps: bool = False
    is_renamed: bool = False
    # Why the config file could not be used.
    doubt: str = ""


def config_of(fleet: Fleet, move: Move) -> Config:
    if not move.plugins:
        return Config()
    plugin = move.plugins[0]
    files = fleet.config_files.get(plugin.daemonset["metadata"]["uid"], {})
    given = dict(_settings(plugin))
    name = labels_of(move.node).get(_CONFIG_LABEL) or given.get("DEFAULT_CONFIG") or _fallback(files, given)
    try:
        config = _parse(files[name]) if name and files else Config()
    except KeyError:
        config = Config(doubt=f"the plugin has no config {name}")
    except (yaml.YAMLError, AttributeError, TypeError, ValueError, OverflowError, RecursionError):
        config = Config(doubt=f"the plugin's config {name} is malformed")
    overrides = {flag: given[variable] for flag, variable in _VARIABLES.items() if given.get(variable)}
    return replace(config, flags={**config.flags, **overrides})


def _settings(plugin: OldPlugin) -> Iterator[tuple[str, str]]:
    """By the variable's name. A flag comes later, and so wins."""
    for container in containers_of(plugin.pod):
        yield from ((variable["name"], variable.get("value", "")) for variable in container.get("env") or [])
        for flag, _, value in (word.partition("=") for word in container.get("args") or [] if word.startswith("--")):
            yield flag[2:].upper().replace("-", "_"), value or "true"


def _fallback(files: Mapping[str, str], given: Mapping[str, str]) -> str | None:
    for name in (given.get("CONFIG_FILE", "").rpartition("/")[2], "default"):
        if name in files:
            return name
    return next(iter(files)) if len(files) == 1 else None


def _parse(text: str) -> Config:
    body = yaml.safe_load(text) or {}
    sharing = body.get("sharing") or {}
    has_mps = bool((sharing.get("mps") or {}).get("resources"))
    shared = sharing.get("mps" if has_mps else "timeSlicing") or {}
    replicas = max((int(resource.get("replicas", 1)) for resource in shared.get("resources") or []), default=1)
    flags = {flag: str(value) for flag, value in (body.get("flags") or {}).items() if value is not None}
    return Config(flags, replicas, has_mps, replicas > 1 and bool(shared.get("renameByDefault")))


def chart_values(fleet: Fleet, moves: list[Move]) -> JsonObject:
    """Give it every node that has the old plugin, since one release serves them all."""
    # A release that already has other nodes must not be taken off them.
    others = (move.node for move in moves if fleet.facts.is_installed and not is_switched(move.node))
    has_others = any(selects(fleet.facts.our_daemonsets["driver"], node) for node in others)
    values: JsonObject = {} if has_others else {"nodeSelector": {SWITCHED: "true"}}
    if not (configs := [(move, config_of(fleet, move)) for move in moves if move.plugins]):
        return values
    first, config = configs[0]
    is_operators = bool(operator_labels(first.plugins[0].pod))
    pods = (daemonset["spec"]["template"] for daemonset in fleet.facts.daemonsets)
    has_driver_pod = is_operators and any("nvidia.com/gpu.deploy.driver" in operator_labels(pod) for pod in pods)
    has_driver_pod &= labels_of(first.node).get("nvidia.com/gpu.deploy.driver") == "true"
    if root := config.flags.get("nvidiaDriverRoot", "/run/nvidia/driver" if has_driver_pod else ""):
        values["nvidiaDriverRoot"] = root
    if first.is_dra:
        return values | {"deviceClass": {"create": False}}

    classes: JsonObject = {"extendedResourceGate": True} if fleet.has_gate and fleet.facts.server_minor < 36 else {}
    if all(each.is_renamed for _, each in configs):
        classes["extendedResourceName"] = f"{GPU}.shared"
    if classes:
        values["deviceClass"] = classes
    if any(f"{GPU}.product" in labels_of(move.node) for move in moves):
        strategy = config.flags.get("migStrategy")
        values["nodeLabels"] = {"enabled": True} | (
            {"migStrategy": strategy} if strategy in ("single", "mixed") else {}
        )
    for name in ("gdrcopy", "gds", "mofed"):
        setting = config.flags.get(f"{name}Enabled", "auto" if is_operators else "").lower()
        if setting in ("auto", "true", "1"):
            values.setdefault("gpuDirect", {})[name] = setting if setting == "auto" else True

    # Where nodes cannot be told apart the fewest replicas win, so that no GPU is shared that was not.
    by_replicas = sorted(configs, key=lambda config: -config[1].replicas)
    sharing = {labels_of(move.node).get(_CONFIG_LABEL, ""): each for move, each in by_replicas}
    usual = sharing.pop("", Config())
    groups = [
        {"name": f"config-{number}", "nodeSelector": {_CONFIG_LABEL: name}} | changes
        for number, (name, each) in enumerate(sorted(sharing.items()), 1)
        if (changes := _sharing(each, usual))
    ]
    return values | _sharing(usual, Config()) | ({"nodeGroups": groups} if groups else {})


def what_differs(fleet: Fleet, moves: list[Move]) -> list[str]:
    """The settings for which `chart_values` has to choose one of several."""
    configs = [(labels_of(move.node).get(_CONFIG_LABEL), config_of(fleet, move)) for move in moves if move.plugins]
    mixed = [flag for flag in _VARIABLES if len({config.flags.get(flag) for _, config in configs}) > 1]
    ways_to_share = {(name, config.replicas, config.has_mps) for name, config in configs}
    return [*mixed, "sharing"] if len(ways_to_share) > len(dict(configs)) else mixed


def _sharing(config: Config, inherited: Config) -> JsonObject:
    values: JsonObject = {}
    if config.replicas != inherited.replicas:
        values["consumableShares"] = str(config.replicas) if config.replicas > 1 else ""
    if config.has_mps != inherited.has_mps:
        values["mps"] = {"enabled": config.has_mps}
    return values


def affinity_for(plugin: OldPlugin) -> JsonObject:
    """Its own, narrowed to the nodes that are not switched. A node needs to meet only one term, so each says it."""
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    rule = {"key": SWITCHED, "operator": "NotIn", "values": ["true"]}
    terms = node_affinity(plugin.pod).get("nodeSelectorTerms") or [{}]
    terms = [term | {"matchExpressions": [*term.get("matchExpressions", []), rule]} for term in terms]
    affinity = {"affinity": {"nodeAffinity": {required: {"nodeSelectorTerms": terms}}}}
    return {"kubeletPlugin": affinity} if plugin.is_dra else affinity
