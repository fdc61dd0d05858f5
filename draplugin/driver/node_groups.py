"""Node groups: settings that depend on the node's labels.

A relabelled node gets its new group's settings at once. Only the choice of GPUs waits, until no claim has one that
would go: we could no longer prepare that claim again, or undo what it has changed.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field

import msgspec

from draplugin.claims.holds import Holds
from draplugin.cluster.types import Node
from draplugin.driver.devices import Catalog, Sharing
from draplugin.driver.mps.config import MpsSettings
from draplugin.gpu.model import identifiers
from draplugin.health.monitor import HealthSettings
from draplugin.health.store import HistoryStore
from draplugin.paths import NodePaths
from draplugin.storage.checksummed import ChecksummedFile
from draplugin.storage.safe_dir import SafeDir

log = logging.getLogger(__name__)

_FILE = "node-group.json"


@dataclass(frozen=True)
class GpuChoice:
    """Which GPUs the driver manages."""

    # 0 means the node's real ones.
    fake_count: int = 0
    fake_model: str = ""
    # Canonical identifiers, sorted.
    excluded: tuple[str, ...] = ()

    def has_same_hardware(self, other: "GpuChoice") -> bool:
        return (self.fake_count, self.fake_model) == (other.fake_count, other.fake_model)


@dataclass(frozen=True)
class LabelSettings:
    # "single" or "mixed". With None the Node gets no labels.
    mig_strategy: str | None = None
    # Whether pods ask for a share under a name of its own, as nvidia.com/gpu.shared.
    shares_are_renamed: bool = False


@dataclass(frozen=True, kw_only=True)
class NodeGroup:
    # Both are empty for the nodes that are in no group.
    name: str = ""
    node_selector: Mapping[str, str] = field(default_factory=dict)
    health: HealthSettings
    sharing: Sharing
    mps: MpsSettings = field(default_factory=MpsSettings)
    device_metadata: bool = True
    labels: LabelSettings = field(default_factory=LabelSettings)
    gpus: GpuChoice = field(default_factory=GpuChoice)


@dataclass(frozen=True)
class Membership:
    """The node's group, the GPUs that the driver manages, and those that the group wants it to."""

    name: str = ""
    gpus: GpuChoice = field(default_factory=GpuChoice)
    wanted: GpuChoice = field(default_factory=GpuChoice)

    def leaving(self, catalog: Catalog) -> dict[str, str]:
        """By name, the GPUs that the group does not have, each with the reason why it takes no new claim."""
        if self.gpus == self.wanted:
            return {}
        is_replaced = not self.gpus.has_same_hardware(self.wanted)
        return {
            name: "the node's group does not have it, and takes effect once the claims on such GPUs have ended"
            for name, usable in catalog.gpus.items()
            if is_replaced or not identifiers(usable.gpu).isdisjoint(self.wanted.excluded)
        }


class NodeGroups:
    """Finds the node's group. The last of `groups` has no name, and selects every node.

    The membership is stored, so that a driver which starts during a change of group, or while the API server is down,
    goes on as the last one did.
    """

    def __init__(self, groups: Sequence[NodeGroup], paths: NodePaths) -> None:
        self._groups = groups
        self._paths = paths
        self._state = SafeDir(paths.state)
        self._file = ChecksummedFile(self._state, _FILE)

    def group_of(self, node: Node | None) -> NodeGroup | None:
        """None while that cannot be told."""
        if node or len(self._groups) == 1:
            labels = (node and node["metadata"].get("labels")) or {}
            return next(group for group in self._groups if group.node_selector.items() <= labels.items())
        stored = self._load()
        return next((group for group in self._groups if stored and group.name == stored.name), None)

    def gpus_to_start_with(self, group: NodeGroup) -> GpuChoice:
        """For a driver that is not active yet, and so cannot tell which GPUs are in use."""
        if len(self._groups) == 1 or not Holds(SafeDir(self._paths.claims)).uids():
            return group.gpus
        earlier = stored.gpus if (stored := self._load()) else self._groups[-1].gpus
        # If no group has that choice any longer, the chart may have taken away the mounts that it needs.
        return earlier if any(each.gpus == earlier for each in self._groups) else group.gpus

    def save(self, membership: Membership) -> None:
        """The caller has the active lock, and no health monitor runs."""
        if (stored := self._load()) and not stored.gpus.has_same_hardware(membership.gpus):
            # The earlier GPUs would otherwise count as lost.
            store = HistoryStore(self._state)
            store.save({}, store.load()[1])
        if len(self._groups) > 1:
            self._file.update(**asdict(membership))
        elif stored:
            self._state.remove(_FILE)

    def _load(self) -> Membership | None:
        try:
            return msgspec.convert(body, Membership) if (body := self._file.read()) else None
        except msgspec.ValidationError as error:
            log.warning("forgetting the node's group, which cannot be read: %r", error)
            return None
