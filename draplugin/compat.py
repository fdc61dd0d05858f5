"""The one table of the Python names that version 0.1.0 had, and that have been moved or renamed since.

After the table come the lookups in it, and adapters for the classes whose arguments changed. They are here so that no
other file has an old name.

deprecation.py loads it when one of them is used. It does not grow, since the modules are internal from now on.
"""

import functools
import importlib
import inspect
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from operator import attrgetter
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import msgspec

from draplugin.claims.model import Claim, DeviceHealth, PrepareResult
from draplugin.cluster import informer
from draplugin.deprecation import accepts_old_names
from draplugin.driver import active, conflicts, main, node_groups
from draplugin.driver.prepare import hardware, prepare, reconcile
from draplugin.driver.publish import events, publisher, report
from draplugin.errors import NotActive
from draplugin.gpu import configurator, scanner
from draplugin.health import monitor, watchers
from draplugin.kubelet import server, services
from draplugin.kubelet.checkpoint import pending_unprepares
from draplugin.plugin import drain as draining
from draplugin.plugin import election, rpc, runtime, service
from draplugin.timing import Deadline, Signal

# By old module and then by new module: the names that moved, as `Name` or `OldName=NewName`.
# Those that are now in "compat" take other arguments than their successors, and are adapted below.
MOVED = {
    "claims.folder": {"storage.safe_dir": "Folder=SafeDir"},
    "claims.holds": {"claims.holds": "Released=Unprepared"},
    "claims.journal": {"storage.journal": "Journal"},
    "claims.model": {"claims.model": "Grant=AllocatedDevice Outcome=PrepareResult"},
    "claims.records": {"claims.records": "PIECED_TOGETHER=REBUILT"},
    "claims.sealed": {
        "storage.checksummed": (
            "FORMAT Damaged seal=with_checksum unseal=verify_checksum field SealedFile=ChecksummedFile"
        )
    },
    "cli.host": {"cli.common.host": "add_host_arguments add_boot_id_argument read_boot_id the_machine"},
    "cli.looking": {
        "cli.common.diagnostics": (
            "ALL_IS_WELL FOUND_TROUBLE DOES_NOT_KNOW add_looking_arguments=add_diagnostic_arguments for_this_cluster"
        )
    },
    "cli.nodestate": {"cli.common.node_output": "say_gpus say_node"},
    "cli.onnode": {"cli.common.on_node": "add_where_arguments local_paths pass_to_node"},
    "cli.options": {
        "cli.common.options": (
            "option path object_name driver_name log_format between add_path_arguments "
            "add_node_arguments node_settings add_cluster_arguments seconds stop_signal"
        )
    },
    "cli.output": {"cli.common.output": "add_output_argument say say_table say_json"},
    "cli.serve": {"cli.common.options": "switch"},
    "cluster.api": {"cluster.types": "Object=JsonObject"},
    "cluster.mirror": {"compat": "Mirror"},
    "cluster.notices": {"cluster.events": "timestamp News=Event Notices=EventRecorder"},
    "cluster.slices": {"cluster.slices": "Offer=DesiredPool"},
    "cluster.view": {"compat": "NodeView"},
    "driver.announce": {"driver.publish.events": "NODE_CONDITION _Topic=_EventLimiter", "compat": "Announcer"},
    "driver.board": {
        "driver.snapshot": "Mode Board=NodeSnapshot draw_board=build_snapshot unhealthy_ones",
        "driver.device_state": "DeviceState for_the_kubelet",
    },
    "driver.catalog": {"driver.devices": "gpu_of Device Catalog profile_name"},
    "driver.config": {"driver.prepare.config": "INTERVALS configured"},
    "driver.devices": {"driver.publish.attributes": "PCI_BUS_ID describe capacities_of quantities semver quantity"},
    "driver.driver": {"compat": "Driver"},
    "driver.hardware": {"driver.prepare.hardware": "Stuck=FailingUndo", "compat": "Hardware"},
    "driver.holders": {"driver.prepare.reservations": "Room=Capacity Holders=Reservations"},
    "driver.naming": {"driver.devices": "assign Names=DeviceNames"},
    "driver.offer": {"driver.devices": "Sharing", "driver.publish.slices": "Offering=SliceBuilder"},
    "driver.prepare": {"compat": "Preparer"},
    "driver.publish": {"compat": "Publisher"},
    "driver.report": {
        "driver.device_state": "GpuRow",
        "driver.publish.report": "Report read_report",
        "compat": "Reporter",
    },
    "driver.rivals": {"driver.conflicts": "find_rival=find_conflict", "compat": "rival_of"},
    "driver.stragglers": {"driver.prepare.orphan_containers": "Stragglers=OrphanContainers"},
    "driver.sweep": {"compat": "Sweeper"},
    "driver.term": {"compat": "Workplace Term"},
    "gpu.calls": {"gpu.worker.calls": "initialised initialised_for optional existing open_gpu"},
    "gpu.capabilities": {"gpu.host_files.device_nodes": "MONITOR access_to capability_nodes"},
    "gpu.changer": {"compat": "Bystanders", "gpu.configurator": "Changer=GpuConfigurator"},
    "gpu.discovery": {"gpu.worker.discovery": "discover"},
    "gpu.edits": {"gpu.cdi": "common_edits device_edits"},
    "gpu.fake.base": {"gpu.worker.fake_nvml.base": "FakeBase"},
    "gpu.fake.mig": {"gpu.worker.fake_nvml.mig": "MigHandle FakeMig", "gpu.fake.hardware": "place"},
    "gpu.fake.nvml": {"gpu.worker.fake_nvml.nvml": "FakeNvml"},
    "gpu.files": {
        "gpu.host_files.libraries": "NVML TRIPLET Library",
        "gpu.host_files.finder": "Mount DriverFiles FileFinder",
        "gpu.host_files.device_nodes": "DeviceNode",
        "gpu.host_files.search": "stamp",
    },
    "gpu.identifiers": {"gpu.model": "canonical identifiers"},
    "gpu.inventory": {"gpu.model": "MigProfile ComputeInstance MigInstance MigState Gpu Inventory"},
    "gpu.mig": {"gpu.worker.mig": "is_enabled profiles devices state set_mode create destroy"},
    "gpu.nvml": {
        "gpu.client": (
            "DEADLINE_SECONDS Wanted Evidence Silent=WorkerUnresponsive Refused=ProgramFailed Nvml=NvmlClient"
        )
    },
    "gpu.readings": {"gpu.model": "Failure Reading EventKind Event"},
    "gpu.root": {"gpu.host_files.root": "Root"},
    "gpu.scanner": {"compat": "Scanner"},
    "gpu.veil": {"gpu.worker.device_mask": "all_but=only_minors"},
    "gpu.watching": {"gpu.worker.watch": "Message watch"},
    "gpu.worker": {"gpu.worker.__main__": "main"},
    "health.findings": {"health.model": "Health Finding unhealthy degraded", "health.rules": "symptoms"},
    "health.monitor": {"health.monitor": "Judgement=HealthSnapshot", "compat": "Monitor"},
    "health.orders": {"health.overrides": "Orders=Overrides OrderBook=OverrideStore"},
    "health.sensors": {"health.watchers": "Assignment", "compat": "Sensors"},
    "kubelet.door": {"compat": "Door"},
    "kubelet.drain": {"plugin.drain": "Leaver=DrainHooks", "compat": "drain"},
    "kubelet.foreign": {"kubelet.other_plugins": "ForeignPlugins=OtherPlugins"},
    "kubelet.front": {"plugin.election": "KUBELET_NOTICES_SECONDS", "compat": "Front"},
    "kubelet.intercom": {
        "kubelet.protocol": "PING_SECONDS",
        "compat": "Answerer Prepare Health",
        "plugin.rpc": "Caller=PeerClient",
    },
    "kubelet.ledger": {
        "kubelet.checkpoint": "Entry=KubeletClaim read_ledger=read_kubelet_checkpoint",
        "compat": "owed_claims",
    },
    "kubelet.links": {"kubelet.registration": "Registration Links=RegistrationLinks"},
    "kubelet.locks": {"storage.flock": "try_lock is_locked lock_folder=try_lock_dir taking_turns=dir_lock"},
    "kubelet.probes": {"plugin.probes": "Check Page serve_probes serve_pages"},
    "kubelet.server": {
        "kubelet.protocol": (
            "CALL_SECONDS DRA_VERSIONS HEALTH_VERSIONS PLUGIN_TYPE Plugin Registrant address service_name"
        ),
        "kubelet.services": "HEALTH_REPEAT_SECONDS MOST_CLAIMS Traffic=CallsInFlight repeating=health_updates",
        "compat": "serve",
    },
    "kubelet.siblings": {"plugin.peers": "Role Flag Member=Peer living_members=living_peers Siblings=Peers"},
    "logs": {"logs": "Notice=ChangeLogger"},
    "ops.context": {"cluster.kubeconfig": "default_namespace"},
    "ops.devices": {"ops.view.devices": "Key Holder Device key_of current join_devices"},
    "ops.doctor.examine": {"ops.doctor.checks": "examine=run_checks"},
    "ops.doctor.facts": {"ops.doctor.model": "GPU_LABELS Result Check Plan Trial=DryRun Facts has_gpu_label by_node"},
    "ops.doctor.gather": {"ops.doctor.collect": "gather=collect_facts parse_gates"},
    "ops.gpus": {"ops.node.gpus": "NodeGpus"},
    "ops.kept": {"ops.uninstall.helm": "APP_LABEL Release find_releases label driver_name_of setting_of"},
    "ops.kubelets": {
        "ops.view.kubelets": "node_info kubelet_version is_too_old hangs_on_unprepared_pods deadlocks_when_idle"
    },
    "ops.node": {"ops.node.status": "ProcessRow ClaimRow NodeState read_node"},
    "ops.objects": {
        "ops.view.objects": (
            "name_of full_name labels_of status_of condition is_ready container_states moment last_seen version"
        ),
        "cluster.claims": "results_of consumers_of",
        "cluster.tolerations": "blocking",
        "cluster.quantity": "quantity",
        "ops.text": "duration some",
    },
    "ops.parts": {
        "ops.view.components": (
            "PartState=ComponentState Part=Component is_part=is_component index_parts=index_components read_log"
        )
    },
    "ops.remote": {"ops.node.remote": "run_on_node"},
    "ops.retire": {"ops.uninstall.retirer": "Retirer"},
    "ops.survey": {"ops.view.snapshot": "OURS Survey=ClusterSnapshot Lister collection slim"},
    "ops.undo": {"ops.node.undo": "undo_released=undo_unprepared"},
    "ops.uninstall": {"ops.uninstall.uninstall": "Uninstall"},
    "ops.why.ask": {"ops.why.collect": "Answers ask_about_pod=explain_pod ask_about_all=explain_cluster"},
    "ops.why.case": {"ops.why.context": "Case=PodContext draplugin node_down missing_claims unhealthy_gpus"},
    "ops.why.leaving": {"ops.why.terminating": "why_not_leaving=why_terminating"},
    "ops.why.plugins": {"ops.why.plugins": "nobody_releases=nobody_unprepares"},
    "ops.why.supply": {"ops.why.availability": "Candidate Supply=Availability"},
    "ops.why.wants": {
        "ops.why.requests": (
            "Want=DeviceRequest wants_of=requests_of expressions extended_resources extended_wants=extended_requests"
        )
    },
    "ops.workloads": {"ops.view.workloads": "Workload workloads_of"},
    "shim.endpoint": {"plugin.settings": "NodeSettings", "compat": "Endpoint"},
    "shim.health": {"plugin.health_relay": "HealthRelay"},
    "shim.metrics": {"plugin.metrics": "gauge gauges serve_metrics"},
    "shim.relay": {"compat": "Relay", "plugin.service": "refuse"},
    "shim.shim": {"shim.main": "Shim serve_until_drained"},
    "shim.tally": {"plugin.stats": "CALLS BUCKET_SECONDS Tally=CallStats"},
    "timing": {"timing": "Due=DirtyCheck"},
}

# The old names of parameters, with the new ones. One applies wherever a function has the new name and not the old.
KEYWORDS = {
    "board": "snapshot",
    "bystanders": "hooks",
    "case": "context",
    "door": "server",
    "endpoint": "runtime",
    "grant": "allocated",
    "grants": "allocated_devices",
    "harmless_trial": "harmless_dry_run",
    "judgement": "health",
    "ledger": "kubelet_claims",
    "let_go": "closed",
    "member": "peer",
    "news": "event updated",
    "orders": "overrides",
    "part": "component role",
    "privileged_trial": "privileged_dry_run",
    "raised": "is_set",
    "rival": "conflict",
    "room": "capacity",
    "siblings": "peers",
    "supply": "availability",
    "survey": "snapshot",
    "term": "active",
    "told": "reported",
    "veil": "mask",
    "want": "request",
}

# By class: its old attributes, as `old=new`.
ATTRIBUTES = {
    "claims.cdi.Specs": "grants=allocated_devices",
    "claims.checkpoint.Checkpoint": "release=unprepare finish_releases=finish_unprepares",
    "claims.records.Record": "grants=allocated_devices",
    "cluster.claims.Allocation": "grants=allocated_devices",
    "cluster.informer.Informer": "start=loop.start",
    "driver.active.ActiveDriver": "holders=reservations board=observer.snapshot end=stop",
    "driver.active.DriverContext": "endpoint=runtime view=cache",
    "driver.main.Driver": "left_alone=no_peer_stays turn_off_the_lights=final_cleanup",
    "driver.prepare.prepare.Preparer": (
        "holders=reservations stragglers=orphans read_allocation=claims.allocation scan=scanner.fresh "
        "catalog=names.catalog rival=conflicts.find check_health=health.check"
    ),
    "driver.prepare.reconcile.Reconciler": "forget_released=forget_unprepared",
    "driver.prepare.reservations.Reservations": "only_one_on=claim_lock take=reserve",
    "driver.publish.events._EventLimiter": "tell=report",
    "driver.publish.slices.SliceBuilder": "board=snapshot",
    "driver.snapshot.NodeSnapshot": "orders=overrides",
    "gpu.configurator.ChangeHooks": "hands_off=keep_closed",
    "gpu.scanner.GpuScanner": "start=loop.start",
    "gpu.worker.fake_nvml.base.FakeBase": "all_but=only_minors",
    "health.monitor.HealthMonitor": "hands_off=watchers.keep_closed _heard=on_evidence",
    "health.monitor.HealthSnapshot": "orders=overrides",
    "health.overrides.OverrideStore": "give=update",
    "health.watchers.Assignment": "let_go=closed",
    "health.watchers.Watchers": "hands_off=keep_closed",
    "kubelet.checkpoint.KubeletClaim": "grants=allocated_devices",
    "kubelet.registration.Registration": "door=server",
    "kubelet.registration.RegistrationLinks": "hand_to=point_at",
    "kubelet.services.CallsInFlight": "is_welcome=is_open",
    "ops.doctor.model.Facts": (
        "survey=snapshot part=component privileged_trial=privileged_dry_run harmless_trial=harmless_dry_run"
    ),
    "ops.node.gpus.NodeGpus": "order=override",
    "ops.view.snapshot.ClusterSnapshot": "parts=components part=component",
    "ops.why.context.PodContext": "survey=snapshot grants=allocated_devices",
    "paths.NodePaths": "ledger=kubelet_checkpoint",
    "plugin.election.Election": (
        "foreign=other_plugin start=loop.start is_mine=is_leader door_answers=server_answers "
        "find_foreign=find_other_plugin has_made_way=has_yielded"
    ),
    "plugin.peers.Peers": "everyone=all caller=client hang_up=disconnect bury_the_dead=remove_dead",
    "plugin.runtime.PluginRuntime": (
        "siblings=peers tally=service.stats front=election release_the_rest=unprepare_leftovers"
    ),
    "plugin.service.PluginService": "tally=stats release=unprepare",
    "shim.main.Shim": "left_alone=no_peer_stays turn_off_the_lights=final_cleanup",
    "timing.DirtyCheck": "hurry=mark is_due=is_dirty",
}
HAD_FROM_JSON = ("gpu.model.Gpu", "gpu.model.Inventory", "gpu.model.MigState")


def find(module: str, name: str) -> object:
    """What was `name` in `module`."""
    for home, names in MOVED.get(module.removeprefix("draplugin."), {}).items():
        if new := _pairs(names).get(name):
            _warn(f"{module}.{name}", "an internal class" if home == "compat" else f"draplugin.{home}.{new}", 4)
            return _resolve(f"{home}.{new}")
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def old_module(name: str) -> ModuleSpec | None:
    return ModuleSpec(name, _OldModuleLoader()) if name.removeprefix("draplugin.") in MOVED else None


def renamed_keywords(keywords: Mapping[str, object], parameters: Collection[str]) -> dict[str, object]:
    """An old keyword wins over a new one, since `dataclasses.replace` passes both."""
    renamed = dict(keywords)
    for old in keywords.keys() - parameters:
        if new := next((each for each in KEYWORDS.get(old, "").split() if each in parameters), None):
            _warn(f"the parameter {old}", new, 4)
            renamed[new] = renamed.pop(old)
    return renamed


class _OldModule(ModuleType):
    """Names that are not in the table, such as imported ones, are read and patched in the module's successors."""

    def _successors_with(self, name: str) -> list[ModuleType]:
        homes = MOVED[self.__name__.removeprefix("draplugin.")].keys() - {"compat"}
        modules = (importlib.import_module(f"draplugin.{home}") for home in sorted(homes))
        return [module for module in modules if name in vars(module) and not name.startswith("__")]

    def __getattr__(self, name: str) -> object:
        if name not in vars(self).get("__all__", ()) and (successors := self._successors_with(name)):
            return getattr(successors[0], name)
        return find(self.__name__, name)

    def __setattr__(self, name: str, value: object) -> None:
        for module in self._successors_with(name):
            setattr(module, name, value)
        super().__setattr__(name, value)


class _OldModuleLoader(Loader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _OldModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        homes = MOVED[module.__name__.removeprefix("draplugin.")]
        _warn(module.__name__, "other internal modules", 3)
        vars(module)["__all__"] = [name for names in homes.values() for name in _pairs(names)]


def _pairs(names: str) -> dict[str, str]:
    return {each.partition("=")[0]: each.rpartition("=")[2] for each in names.split()}


def _warn(old: str, new: str, stacklevel: int) -> None:
    warnings.warn(f"{old} is deprecated, and has been replaced by {new}", DeprecationWarning, stacklevel=stacklevel)


@functools.cache
def _resolve(path: str) -> Any:
    """The object at this path under draplugin, made to accept its old keywords."""
    module, _, name = path.rpartition(".")
    found = getattr(importlib.import_module(f"draplugin.{module}"), name)
    if inspect.isfunction(found):
        return accepts_old_names(found)
    if inspect.isclass(found) and not getattr(found, "_is_protocol", False):
        for member, method in inspect.getmembers_static(found, inspect.isfunction):
            if member == "__init__" or not member.startswith("_"):
                setattr(found, member, accepts_old_names(method))
    return found


def _alias(old: str, new: str) -> property:
    def get(instance: object) -> object:
        _warn(f"the attribute {old}", new, 3)
        return attrgetter(new)(instance)

    return property(get, lambda instance, value: setattr(instance, new, value))


def _add_old_attributes() -> None:
    for path, names in ATTRIBUTES.items():
        for old, new in _pairs(names).items():
            setattr(_resolve(path), old, _alias(old, new))
    for path in HAD_FROM_JSON:
        _resolve(path).from_json = classmethod(lambda cls, body: msgspec.convert(body, cls))


# The adapters. They wrap the callables that 0.1.0 took in objects that look like today's collaborators.

Prepare = Callable[[Sequence[Claim], Deadline], Mapping[str, PrepareResult]]
Health = Callable[[Callable[[], bool]], Iterator[Sequence[DeviceHealth]]]


def _with(**attributes: object) -> Any:
    return SimpleNamespace(**attributes)


def _with_latest(latest: Callable[[], object], **attributes: object) -> Any:
    source = type("Source", (SimpleNamespace,), {"latest": property(lambda _: latest())})
    return source(changed=Signal(), **attributes)


def _observer(board: Any) -> Any:
    return _with(snapshot=board, changed=Signal(), missing_features=set())


def _plugin(plugin: Any) -> Any:
    if not hasattr(plugin, "release"):
        return plugin
    return _with(prepare=plugin.prepare, unprepare=plugin.release, health=lambda listening: plugin.health(listening))


def _hooks(leaver: Any) -> Any:
    return _with(no_peer_stays=leaver.left_alone, final_cleanup=leaver.turn_off_the_lights)


def _start(loops: Any) -> None:
    for loop in loops:
        loop.start()


def _never_prepares(claims: Any, deadline: Any) -> Any:
    raise NotActive


def rival_of(driver_name: str, front: Any, view: Any, scan: Any) -> str | None:
    return conflicts.Conflicts(paths=_with(driver_name=driver_name), election=front, cache=view).find(scan)


def owed_claims(paths: Any, checkpoint: Any) -> list[Claim]:
    return pending_unprepares(_with(paths=paths, holds=checkpoint.holds))


def serve(socket: Path, plugin: Any, registrant: Any, traffic: Any) -> Any:
    return services.serve(socket, _plugin(plugin), registrant, traffic)


def drain(siblings: Any, front: Any, owed: Any, leaver: Any) -> None:
    # With no kubelet checkpoint to read, the holds say which unprepares are pending.
    checkpoint = _with(paths=_with(kubelet_checkpoint=Path("/")), holds=_with(uids=lambda: map(str, owed())))
    draining.drain(peers=siblings, election=front, checkpoint=checkpoint, hooks=_hooks(leaver))


class Door(server.PluginServer):
    def __init__(self, path: Path, plugin: Any, registrant: Any) -> None:
        super().__init__(path, _plugin(plugin), registrant)


class Front(election.Election):
    def __init__(self, paths: Any, siblings: Any, plugin: Any, patience: float) -> None:
        super().__init__(paths=paths, peers=siblings, plugin=plugin, patience=patience)


class Answerer(rpc.PeerServer):
    def __init__(self, path: Path, prepare: Prepare, health: Health) -> None:
        super().__init__(path, _with(prepare=prepare, health=health))


class Relay(service.PluginService):
    def __init__(self, checkpoint: Any, siblings: Any, why_no_driver: Any, patience: float) -> None:
        super().__init__(checkpoint=checkpoint, peers=siblings, patience=patience)
        _ask_before_each_prepare(self, why_no_driver)
        self.health_relay.loop.start()


def _ask_before_each_prepare(relay: Any, why_no_driver: Any) -> None:
    relay.__class__ = type("Relay", (type(relay),), {"why_no_driver": property(lambda _: why_no_driver())})


class Endpoint(runtime.PluginRuntime):
    def __init__(
        self,
        settings: Any,
        role: Any,
        prepare: Prepare = _never_prepares,
        health: Health = lambda listening: iter(()),
        why_no_driver: Any = lambda: None,
    ) -> None:
        super().__init__(settings=settings, role=role)
        self._handler = _with(prepare=prepare, health=health)
        _ask_before_each_prepare(self.service, why_no_driver)

    def start(self) -> None:
        self.listen(self._handler)
        _start(self.loops)

    def owed(self) -> list[Claim]:
        return pending_unprepares(self.checkpoint)

    def drain(self, leaver: Any) -> None:
        super().drain(_hooks(leaver))


class Mirror(informer.Informer[Any]):
    def __init__(self, api: Any, what: str, path: Any, fields: str, on_change: Any) -> None:
        super().__init__(api=api, what=what, path=path, fields=fields, changed=_with(notify=on_change))


class NodeView(informer.NodeCache):
    def __init__(self, api: Any, node_name: str, on_change: Any) -> None:
        super().__init__(api=api, node_name=node_name)
        self.changed.subscribe(on_change)

    def start(self) -> None:
        _start(self.loops)


class Scanner(scanner.GpuScanner):
    def __init__(self, machine: Any, paused: bool, on_change: Any) -> None:
        super().__init__(machine=machine, paused=paused)
        self.changed.subscribe(on_change)


class Bystanders(configurator.ChangeHooks):
    def __init__(
        self,
        hands_off: Any = nullcontext,
        minor_changed: Any = lambda: None,
        instance_destroyed: Any = lambda uuid, instance: None,
    ) -> None:
        vars(self).update(keep_closed=hands_off, minor_changed=minor_changed, instance_destroyed=instance_destroyed)


class Sensors(watchers.Watchers):
    def __init__(self, machine: Any, poll_seconds: float, heard: Any, failed: Any) -> None:
        super().__init__(
            machine=machine, poll_seconds=poll_seconds, handler=_with(on_evidence=heard, on_failure=failed)
        )

    def start(self) -> None:
        _start(self.loops)


class Monitor(monitor.HealthMonitor):
    def __init__(
        self, settings: Any, machine: Any, folder: Any, boot_id: str, inputs: Any, on_change: Any, on_mig_change: Any
    ) -> None:
        scans, orders = _with_latest(lambda: inputs()[0], look_again=on_mig_change), _with_latest(lambda: inputs()[1])
        super().__init__(
            settings=settings, machine=machine, folder=folder, boot_id=boot_id, scanner=scans, overrides=orders
        )
        self.changed.subscribe(on_change)

    def start(self) -> None:
        _start(self.loops)


class Hardware(hardware.Hardware):
    def __init__(self, machine: Any, holders: Any, bystanders: Any, on_change: Any) -> None:
        super().__init__(machine=machine, reservations=holders, orphans=_with(uses=lambda _: False), hooks=bystanders)
        self.changed.subscribe(on_change)


class Preparer(prepare.Preparer):
    def __init__(
        self,
        checkpoint: Any,
        holders: Any,
        stragglers: Any,
        hardware: Any,
        node_name: str,
        boot_id: str,
        read_allocation: Any,
        scan: Any,
        catalog: Any,
        rival: Any,
        check_health: Any,
        shares: int | None = None,
        closing: Any = None,
    ) -> None:
        super().__init__(
            checkpoint=checkpoint,
            reservations=holders,
            orphans=stragglers,
            hardware=hardware,
            claims=_with(allocation=read_allocation),
            scanner=_with(fresh=scan),
            names=_with(catalog=catalog),
            conflicts=_with(find=rival, held_by_other_installs=dict),
            health=_with(check=check_health),
            node_name=node_name,
            boot_id=boot_id,
            shares=shares,
            **({"closing": closing} if closing else {}),
        )


class Sweeper(reconcile.Reconciler):
    def __init__(self, paths: Any, preparer: Any, latest_scan: Any) -> None:
        super().__init__(preparer=preparer, scanner=_with_latest(latest_scan), wake_on=Signal())


class Publisher(publisher.Publisher):
    def __init__(
        self,
        settings: Any,
        view: Any,
        board: Any,
        sharing: Any,
        taints: Any,
        names: Any,
        front: Any,
        why_not_registered: Any,
    ) -> None:
        endpoint = _with(election=front, why_not_registered=why_not_registered, registration_is_overdue=lambda: False)
        super().__init__(
            settings=settings,
            cache=view,
            observer=_observer(board),
            sharing=sharing,
            taints=taints,
            names=names,
            runtime=endpoint,
        )


class Announcer(events.HealthReporter):
    def __init__(self, notices: Any, view: Any, holders: Any, board: Any, node_condition: bool) -> None:
        super().__init__(
            recorder=notices, cache=view, reservations=holders, observer=_observer(board), node_condition=node_condition
        )


class Reporter(report.ReportWriter):
    def __init__(self, folder: Any, board: Any, nvml_is_open: Any) -> None:
        super().__init__(folder=folder, observer=_observer(board), machine=_with(nvml_is_open=nvml_is_open))


class Workplace(active.DriverContext):
    def __init__(
        self,
        settings: Any,
        health: Any,
        sharing: Any,
        machine: Any,
        boot_id: str,
        endpoint: Any,
        scanner: Any,
        view: Any,
        orders: Any,
    ) -> None:
        super().__init__(
            settings=settings,
            health=health,
            sharing=sharing,
            machine=machine,
            boot_id=boot_id,
            runtime=endpoint,
            scanner=scanner,
            cache=view,
            overrides=_with_latest(orders),
        )

    def orders(self) -> Any:
        return self.overrides.latest


class Term(active.ActiveDriver):
    def __init__(self, place: Any) -> None:
        super().__init__(place)
        self.start()

    def wake(self) -> None:
        self._context.overrides.changed.notify()


class Driver(main.Driver):
    def __init__(self, settings: Any, health: Any, sharing: Any, machine: Any, boot_id: str) -> None:
        groups = [node_groups.NodeGroup(health=health, sharing=sharing)]
        super().__init__(settings=settings, groups=groups, machine_for=lambda _: machine, boot_id=boot_id)


_add_old_attributes()
