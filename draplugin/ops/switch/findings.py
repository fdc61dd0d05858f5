"""What would stop a switch, and what it would break. All of it is pure."""

import re
from collections.abc import Callable, Iterator

from draplugin.cluster.types import JsonObject, Pod
from draplugin.driver.publish.labels import is_written
from draplugin.ops.doctor.model import Check, Result, by_node
from draplugin.ops.doctor.releases import how_to_select, selects
from draplugin.ops.switch.fleet import (
    GATE,
    GPU,
    SWITCHED,
    Fleet,
    Move,
    asked_for,
    gpu_resources,
    is_plugins_pod,
    is_under_way,
    operator_labels,
    relabelled,
)
from draplugin.ops.switch.values import config_of, what_differs
from draplugin.ops.text import some
from draplugin.ops.view.components import is_component
from draplugin.ops.view.objects import (
    container_states,
    containers_of,
    full_name,
    is_ready,
    labels_of,
    name_of,
    node_affinity,
    status_of,
)

_VISIBLE = "NVIDIA_VISIBLE_DEVICES"
# GPU Feature Discovery's, and not those that GPU Operator or an admin sets.
_DISCOVERED = re.compile(r"nvidia\.com/(?!gpu\.(present|deploy|workload)|mig\.config)(v?gpu\.|gfd\.|cuda\.|mig|mps\.)")
_OF_SHARING = re.compile(r"nvidia\.com/(.*\.(replicas|sharing-strategy)|mps\.capable)$")
_NVIDIAS_OWN = re.compile(r"nvidia-device-plugin|gpu-feature-discovery|dra-driver")
# With these, the node would switch, but some workloads would find no GPU on it.
FORCEABLE = ("limits", "resources", "mig", "labels")


def findings(fleet: Fleet, chosen: list[Move], *, may_evict: bool) -> list[Check]:
    """One that fails keeps all the moves from starting."""
    moves = [move for move in chosen if not move.is_done]
    by_name = {move.name: move for move in moves}

    def of_nodes(judge: Callable[[Fleet, Move], Check | None]) -> Iterator[Check]:
        return by_node((move.node for move in moves), lambda node: judge(fleet, by_name[name_of(node)]))

    found = [*of_nodes(_node), *of_nodes(_old_plugin), *_drain(fleet, moves, may_evict)]
    found += _fragile_pods(fleet, [move for move in chosen if not move.is_back])
    if forward := [move for move in moves if not move.is_back]:
        for judge in (_release, _limits, _mig, _sharing, _compute_domains):
            found += of_nodes(judge)
        if from_plugin := [move for move in forward if not move.is_dra]:
            found += [*_mixed_configs(fleet), *_runtime(fleet), *_labels(fleet, from_plugin)]
            found += [*_quotas(fleet), *_priorities(fleet)]
        if fleet.unread:
            detail = f"you may not list {some(sorted(fleet.unread))}, so findings may be missing"
            found.append(Check("access", Result.UNKNOWN, detail, "ask for that permission"))
    return sorted(found, key=lambda check: check.result != Result.FAIL)


def _named(fleet: Fleet, is_meant: Callable[[Pod], object]) -> str:
    """Of the workloads, without NVIDIA's own and ours."""
    meant = ((name, pod) for name, pod in fleet.workloads if is_meant(pod))
    return some(n for n, pod in meant if not (operator_labels(pod) or is_component(pod) or _NVIDIAS_OWN.search(n)))


def _asking(fleet: Fleet, resources: set[str]) -> str:
    return _named(fleet, lambda pod: asked_for(containers_of(pod)) & resources)


def _offered(move: Move) -> set[str]:
    return set() if move.is_dra else gpu_resources(status_of(move.node).get("allocatable")) or {GPU}


def _node(fleet: Fleet, move: Move) -> Check | None:
    if not is_ready(move.node):
        return Check("node", Result.FAIL, "not Ready", "mend it, or choose other nodes")
    if not (move.is_back or is_under_way(move.node) or fleet.has_had_gpus(move.node)):
        return Check("node", Result.FAIL, "no plugin has offered a GPU there", "choose other nodes")
    return None


def _old_plugin(fleet: Fleet, move: Move) -> Check | None:
    if move.is_back and not move.plugins:
        return Check("old-plugin", Result.FAIL, "no plugin of NVIDIA's would come back", "install it again first")
    if not (move.plugins or move.is_labelled):
        detail = "no DaemonSet of NVIDIA's device plugin or DRA driver would start a pod there"
        fix = f"end any pause or taint that keeps it off. Or remove its plugin yourself, and label it {SWITCHED}=true"
        return Check("old-plugin", Result.FAIL, detail, fix)
    if staying := [full_name(plugin.daemonset) for plugin in move.staying]:
        fix = "give its chart the affinity below, in Git if it comes from there; its restart harms no running pod"
        return Check("old-plugin", Result.FAIL, f"DaemonSet {some(staying)} would stay in spite of the label", fix)
    return None


def _release(fleet: Fleet, move: Move) -> Check | None:
    if not fleet.facts.is_installed:
        return Check("release", Result.FAIL, "draplugin is not installed", "install the chart with the values below")
    node = relabelled(move.node, move.labels)
    if selects(driver := fleet.facts.our_daemonsets["driver"], node):
        return None
    detail = f"release {fleet.facts.release} would not run there"
    return Check("release", Result.FAIL, detail, how_to_select(driver, node))


def _drain(fleet: Fleet, moves: list[Move], may_evict: bool) -> Iterator[Check]:
    if staying := [move.name for move in moves if not move.why_drain]:
        yield Check("drain", Result.OK, f"{some(staying)}: no drain is needed", nodes=tuple(staying))
    for why in dict.fromkeys(move.why_drain for move in moves if move.why_drain):
        alike = [move for move in moves if move.why_drain == why]
        nodes = tuple(move.name for move in alike)
        pods = some(_pods_to_go(fleet, [move for move in alike if not move.is_labelled]))
        if not pods:
            result, detail, fix = Result.OK, "and there are none now", ""
        elif may_evict:
            result, detail, fix = Result.WARN, f"so these are evicted: {pods}", "start again any with no controller"
        elif alike[0].is_back:
            result, detail, fix = Result.WARN, f"so it waits for {pods}", "to evict them, add --drain"
        else:
            result, detail, fix = Result.FAIL, f"and these run there: {pods}", "to evict them, add --drain"
        yield Check("drain", result, f"{some(nodes)}: {why}. GPU pods have to go first, {detail}", fix, nodes)


def _pods_to_go(fleet: Fleet, moves: list[Move]) -> Iterator[str]:
    of_plugin = {move.name for move in moves if not (move.is_back or move.is_dra)}
    yield from (
        full_name(pod) for pod in fleet.pods if pod["spec"].get("nodeName") in of_plugin and is_plugins_pod(pod)
    )
    for name in (move.name for move in moves if move.name not in of_plugin):
        for device in fleet.facts.snapshot.devices_on(fleet.facts.driver, name):
            yield from map(str, device.users)


def _limits(fleet: Fleet, move: Move) -> Check | None:
    if move.why_no_limits and (workloads := _asking(fleet, _offered(move))):
        detail = f"{move.why_no_limits}, so these would get no GPU there: {workloads}"
        fix = f"use Kubernetes 1.36, or {GATE} in all parts of 1.34 or 1.35. Or give them claims, and add --force"
        return Check("limits", Result.FAIL, detail, fix)
    if not fleet.facts.is_installed or move.why_no_limits:
        return None
    if workloads := _asking(fleet, lost := _offered(move) - fleet.served):
        detail = f"no DeviceClass of ours serves {some(sorted(lost))}, which these ask for: {workloads}"
        fix = "set deviceClass.extendedResourceName or deviceClass.migProfiles. Or change them, and add --force"
        return Check("resources", Result.FAIL, detail, fix)
    return None


def _mig(fleet: Fleet, move: Move) -> Check | None:
    labels, flags = labels_of(move.node), config_of(fleet, move).flags
    if flags.get("migStrategy", labels.get("nvidia.com/mig.strategy")) != "single":
        return None
    why = f"under the MIG strategy single, {GPU} is an instance, while ours is always a whole GPU"
    if (product := labels.get(f"{GPU}.product")) is None:
        return Check("mig", Result.UNKNOWN, why, "if a GPU there is in MIG mode, ask for nvidia.com/mig-<profile>")
    if "-MIG-" in product and (workloads := _asking(fleet, {GPU})):
        profile = product.partition("-MIG-")[2].removesuffix("-SHARED")
        fix = f"have those that run there ask for nvidia.com/mig-{profile}, and add --force"
        return Check("mig", Result.FAIL, f"{why}. These ask for it: {workloads}", fix)
    return None


def _sharing(fleet: Fleet, move: Move) -> Check | None:
    config = config_of(fleet, move)
    if config.doubt:
        return Check("sharing", Result.UNKNOWN, config.doubt, "if it shares GPUs, set consumableShares yourself")
    if config.replicas < 2:
        return None
    detail = f"{config.replicas} pods share a GPU, which takes no new one until the last of the plugin's has ended"
    fix = "switch few such nodes at a time"
    if not fleet.facts.setting_on(move.node, "CONSUMABLE_SHARES"):
        detail, fix = f"{detail}. Each would then take a whole GPU", "set consumableShares as below"
    if config.has_mps:
        detail += ". A pod's limits bring no MPS"
        fix += ", and for MPS give pods claims with that strategy"
    return Check("sharing", Result.WARN, detail, fix)


def _compute_domains(fleet: Fleet, move: Move) -> Check | None:
    if not any("compute-domain" in str(plugin.pod["spec"]["containers"]) for plugin in move.plugins):
        return None
    fix = "after the last node, keep NVIDIA's chart with resources.gpus.enabled=false and its former affinity"
    return Check("compute-domains", Result.WARN, "the ComputeDomain plugin leaves too, being in the same pod", fix)


def _mixed_configs(fleet: Fleet) -> Iterator[Check]:
    if mixed := what_differs(fleet, [fleet.move(node, is_back=False) for node in fleet.facts.snapshot.nodes]):
        detail = f"the plugin's {some(mixed)} is not the same on all nodes, which the values below do not tell apart"
        yield Check("values", Result.WARN, detail, "give such nodes a group in nodeGroups, or a release of their own")


def _fragile_pods(fleet: Fleet, moves: list[Move]) -> Iterator[Check]:
    # Those that have their GPUs through DRA, or wait for a node and may get them so.
    of_dra = [pod for pod in fleet.pods if not (pod["spec"].get("nodeName") and is_plugins_pod(pod))]
    of_dra = [pod for pod in of_dra if asked_for(containers_of(pod))]

    def is_ahead(other: Pod, pod: Pod) -> bool:
        may_be_beside = other["spec"].get("nodeName") in (None, pod["spec"]["nodeName"])
        is_older = other["metadata"]["creationTimestamp"] <= pod["metadata"]["creationTimestamp"]
        return may_be_beside and is_older and bool(asked_for(containers_of(other)) & asked_for(containers_of(pod)))

    def is_fragile(pod: Pod) -> bool:
        """A restarted kubelet admits each pod anew, and wants the plugin for any GPU container that is not running.

        It goes from the oldest to the youngest, and counts the GPUs that came through DRA against the plugin's.
        """
        if any(is_ahead(other, pod) for other in of_dra):
            return True
        with_gpus = {container["name"] for container in containers_of(pod) if asked_for([container])}
        states = (state for state in container_states(pod) if state["name"] in with_gpus)
        return any("terminated" in s or "BackOff" in (s.get("waiting") or {}).get("reason", "") for s in states)

    nodes = {move.name for move in moves if not move.why_drain}
    old = (pod for pod in fleet.pods if pod["spec"].get("nodeName") in nodes and is_plugins_pod(pod))
    if names := [full_name(pod) for pod in old if is_fragile(pod)]:
        detail = (
            "after the switch, a restart of the kubelet can fail these for good, since a GPU container of theirs has "
            f"finished or is in back-off, or an older pod gets its GPUs through DRA: {', '.join(names)}"
        )
        yield Check("kubelet-restart", Result.WARN, detail, "restart no kubelet until they have ended or been replaced")


def _runtime(fleet: Fleet) -> Iterator[Check]:
    def uses_variable(pod: Pod) -> bool:
        for container in containers_of(pod):
            values = {each["name"]: each.get("value", "from elsewhere") for each in container.get("env") or []}
            if values.get(_VISIBLE, "void") not in ("void", "none"):
                return True
        return bool(re.search(rf"\$[({{]?{_VISIBLE}", str(containers_of(pod))))

    if workloads := _named(fleet, lambda pod: str(pod["spec"].get("runtimeClassName")).startswith("nvidia")):
        detail = f"these name NVIDIA's RuntimeClass, and would not start once it has gone: {workloads}"
        fix = "keep it and the toolkit, or drop runtimeClassName once switched"
        yield Check("runtime-class", Result.WARN, detail, fix)
    if workloads := _named(fleet, uses_variable):
        detail = f"with a GPU of ours {_VISIBLE} is void, and without one nothing books what it names: {workloads}"
        fix = "ask for GPUs in limits or a claim, and use a claim with admin access to monitor them all"
        yield Check("visible-devices", Result.WARN, detail, fix)


def _labels(fleet: Fleet, moves: list[Move]) -> Iterator[Check]:
    def wanted(pod: Pod) -> dict[str, str]:
        terms: list[JsonObject] = node_affinity(pod).get("nodeSelectorTerms") or []
        rules = {rule["key"]: str(rule.get("values")) for term in terms for rule in term.get("matchExpressions") or []}
        return rules | (pod["spec"].get("nodeSelector") or {})

    def shares_alike(move: Move) -> bool:
        shares = fleet.facts.setting_on(move.node, "CONSUMABLE_SHARES")
        return str(shares or 1) == str(config_of(fleet, move).replicas)

    is_shared_alike = all(map(shares_alike, moves))

    def is_lost(key: str, value: str) -> bool:
        has_changed = not is_shared_alike and (_OF_SHARING.match(key) or "-SHARED" in value)
        return bool(_DISCOVERED.match(key) and (has_changed or not is_written(key)))

    def lost(pod: Pod) -> list[str]:
        return [key for key, value in wanted(pod).items() if is_lost(key, value)]

    # In the plugin's own chart, it shares the plugin's affinity.
    discovery = [each for each in fleet.facts.daemonsets if "gpu-feature-discovery" in name_of(each)]
    leaves = any(selects(d, m.node) and not selects(d, relabelled(m.node, m.labels)) for d in discovery for m in moves)
    result = Result.FAIL if leaves else Result.WARN
    when = "it leaves with the plugin" if leaves else "you remove it"
    if workloads := _named(fleet, lost):
        keys = some(key for _, pod in fleet.workloads for key in lost(pod))
        detail = f"we would not write {keys} as GPU Feature Discovery does, and these select on it: {workloads}"
        yield Check("labels", result, detail, f"select on a label of your own before {when}")
    is_on = (fleet.facts.setting("NODE_LABELS") or "false").lower() != "false"
    if not is_on and (workloads := _named(fleet, lambda pod: any(map(is_written, wanted(pod))))):
        detail = f"these select on GPU Feature Discovery's labels, and would find no node once it has gone: {workloads}"
        yield Check("labels", result, detail, f"set nodeLabels.enabled=true before {when}")


def _quotas(fleet: Fleet) -> Iterator[Check]:
    def limiting(*prefixes: str) -> str:
        hard = ((quota, status_of(quota).get("hard") or {}) for quota in fleet.quotas)
        return some(full_name(quota) for quota, keys in hard if any(key.startswith(prefixes) for key in keys))

    driver = fleet.facts.driver
    whole = fleet.facts.snapshot.device_class.get(driver)
    if not (whole and whole["spec"].get("extendedResourceName")) and (quotas := limiting("requests.nvidia.com/")):
        detail = f"a pod with a claim of its own gets round ResourceQuota {quotas}"
        fix = f"add {driver}.deviceclass.resource.k8s.io/devices to it, or on 1.36 set deviceClass.sharedQuota=true"
        yield Check("quota", Result.WARN, detail, fix)
    if quotas := limiting("count/resourceclaims", f"extended.{driver}.deviceclass"):
        detail = f"each pod that asks for {GPU} gets a claim, which counts against ResourceQuota {quotas}"
        yield Check("quota", Result.WARN, detail, "make sure that it has room for them")


def _priorities(fleet: Fleet) -> Iterator[Check]:
    if workloads := _named(fleet, lambda pod: pod["spec"].get("priorityClassName") and asked_for(containers_of(pod))):
        detail = f"DRA has no preemption, so these would wait for a GPU whatever their priority: {workloads}"
        fix = "let a queue such as Kueue preempt, or leave them some nodes with the device plugin"
        yield Check("priority", Result.WARN, detail, fix)
