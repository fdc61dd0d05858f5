"""What a node's own disk says. It asks neither the driver nor the API server, so it works when both are down."""

from contextlib import closing, suppress
from dataclasses import dataclass

from draplugin.claims.checkpoint import Checkpoint
from draplugin.claims.folder import Folder
from draplugin.claims.journal import Journal
from draplugin.claims.model import Claim, is_uid
from draplugin.claims.sealed import Damaged
from draplugin.driver.report import GpuRow, read_report
from draplugin.errors import Problem
from draplugin.gpu.changes import ChangeLog
from draplugin.kubelet.intercom import Caller
from draplugin.kubelet.ledger import Entry, read_ledger
from draplugin.kubelet.links import Links
from draplugin.kubelet.siblings import Flag, Member, living_members
from draplugin.paths import NodePaths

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
    state, changes = Folder(paths.state), ChangeLog(Folder(paths.changes), boot_id)
    try:
        if state.stat(".") is None:
            raise Problem(f"{paths.state} does not exist, so draplugin has not run here: check --driver-name")
        report, registration = read_report(state), Links(paths).current()
        front = registration.door.partition(".")[0] if registration else None
        return NodeState(
            report.mode if report else None,
            report.why if report else "",
            report.gpus if report else (),
            [_process(member, front) for member in living_members(Folder(paths.run))],
            _claims(Checkpoint(paths), read_ledger(paths) or {}),
            {uuid: str(made) for uuid in changes.uuids() if (made := changes.read(uuid))},
            Journal(state).entries()[-journal_lines:] if journal_lines else [],
        )
    except OSError as error:
        raise Problem(f"cannot read {paths.state} ({error.strerror}): run this as root") from error


def _process(member: Member, front: str | None) -> ProcessRow:
    with closing(Caller(member.socket)) as caller:
        answers = caller.answers(_PING_SECONDS)
    return ProcessRow(member.name, answers, member.name == front, member.has(Flag.ACTIVE), member.has(Flag.DRAINING))


def _claims(checkpoint: Checkpoint, ledger: dict[str, Entry]) -> list[ClaimRow]:
    def row(uid: str) -> ClaimRow:
        stamp, entry = checkpoint.holds.stamp(uid), ledger.get(uid)
        claim, grants, state = (entry.claim, entry.grants, "damaged") if entry else (Claim(uid), (), "damaged")
        with suppress(Damaged):
            if record := checkpoint.records.read(uid):
                claim, grants, state = record.claim, record.grants, "prepared" if stamp else "released"
            else:
                state = "preparing" if stamp else "unseen"
        name = f"{claim.namespace}/{claim.name}" if claim.name else ""
        return ClaimRow(name, uid, [grant.device for grant in grants], state, stamp / 1e9 if stamp else None)

    uids = checkpoint.holds.uids() | checkpoint.records.uids() | set(filter(is_uid, ledger))
    return sorted(map(row, uids), key=lambda each: (each.claim, each.uid))
