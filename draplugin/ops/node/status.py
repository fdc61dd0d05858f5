"""What a node's own disk says. It asks neither the driver nor the API server, so it works when both are down."""

from contextlib import closing
from dataclasses import dataclass

from draplugin.claims.checkpoint import Checkpoint
from draplugin.claims.model import is_uid
from draplugin.driver.reports import GpuRow, read_report
from draplugin.errors import Problem
from draplugin.gpu.changes import ChangeLog
from draplugin.kubelet.checkpoint import KubeletClaim, read_kubelet_checkpoint
from draplugin.kubelet.registration import RegistrationLinks
from draplugin.paths import NodePaths
from draplugin.plugin.peers import Flag, Peer, living_peers
from draplugin.plugin.rpc import PeerClient
from draplugin.storage import clock
from draplugin.storage.checksummed import Damaged
from draplugin.storage.journal import Journal
from draplugin.storage.safe_dir import SafeDir

_PING_SECONDS = 3


@dataclass(frozen=True)
class ProcessRow:
    name: str
    answers: bool
    in_front: bool
    active: bool
    draining: bool


@dataclass(frozen=True)
class ClaimRow:
    claim: str
    uid: str
    devices: list[str]
    # prepared, preparing, damaged, released, or unseen for one whose prepare never reached us.
    state: str
    held_since: float | None


@dataclass(frozen=True)
class NodeState:
    # The mode and the GPUs are as a driver last reported them.
    mode: str | None
    why: str
    gpus: tuple[GpuRow, ...]
    processes: list[ProcessRow]
    claims: list[ClaimRow]
    # By UUID.
    changes: dict[str, str]
    journal: list[dict[str, str]]

    @property
    def has_driver(self) -> bool:
        return any(process.active and process.answers for process in self.processes)

    @property
    def is_draining(self) -> bool:
        return bool(self.processes) and all(process.draining for process in self.processes)


def read_node(paths: NodePaths, boot_id: str, journal_lines: int) -> NodeState:
    paths.check_kubelet_dir()
    state, changes = SafeDir(paths.state), ChangeLog(SafeDir(paths.changes), boot_id)
    clock.join(state, may_start=False)
    try:
        if state.stat(".") is None:
            raise Problem(f"{paths.state} does not exist, so draplugin has not run here: check --driver-name")
        report, registration = read_report(state), RegistrationLinks(paths).current()
        leader = registration.server.partition(".")[0] if registration else None
        return NodeState(
            report.mode if report else None,
            report.why if report else "",
            report.gpus if report else (),
            [_process(peer, leader) for peer in living_peers(SafeDir(paths.run))],
            _claims(Checkpoint(paths), read_kubelet_checkpoint(paths) or {}),
            {uuid: str(made) for uuid in changes.uuids() if (made := changes.read(uuid))},
            Journal(state).entries()[-journal_lines:] if journal_lines else [],
        )
    except OSError as error:
        raise Problem(f"cannot read {paths.state} ({error.strerror}): run this as root") from error


def _process(peer: Peer, leader: str | None) -> ProcessRow:
    with closing(PeerClient(peer.socket)) as client:
        answers = client.answers(_PING_SECONDS)
    return ProcessRow(peer.name, answers, peer.name == leader, peer.has(Flag.ACTIVE), peer.has(Flag.DRAINING))


def _claims(checkpoint: Checkpoint, kubelet_claims: dict[str, KubeletClaim]) -> list[ClaimRow]:
    def row(uid: str) -> ClaimRow:
        stamp = checkpoint.holds.stamp(uid)
        try:
            record = checkpoint.records.read(uid)
            state = ("prepared" if stamp else "released") if record else ("preparing" if stamp else "unseen")
        except Damaged:
            record, state = None, "damaged"
        known = record or kubelet_claims.get(uid)
        name = f"{known.claim.namespace}/{known.claim.name}" if known and known.claim.name else ""
        devices = [allocated.device for allocated in known.allocated_devices] if known else []
        return ClaimRow(name, uid, devices, state, stamp / 1e9 + clock.behind_wall() if stamp else None)

    uids = checkpoint.holds.uids() | checkpoint.records.uids() | set(filter(is_uid, kubelet_claims))
    return sorted(map(row, uids), key=lambda row: (row.claim, row.uid))
