"""What NVML reports: the GPUs and their MIG instances, polled readings, and events."""

import re
from dataclasses import dataclass
from enum import IntEnum, StrEnum

# As NVIDIA's DRA driver publishes a brand or an architecture that it cannot name.
UNKNOWN = "Unknown"
# The kernel module that CUDA needs beside `nvidia`, and its device node.
UVM = "nvidia-uvm"
# Where NVML looks for NVIDIA's daemons.
PERSISTENCED_SOCKET = "/run/nvidia-persistenced/socket"
FABRIC_MANAGER_SOCKET = "/run/nvidia-fabricmanager/socket"
DAEMON_SOCKETS = (PERSISTENCED_SOCKET, FABRIC_MANAGER_SOCKET)


class ComputeMode(IntEnum):
    """Who may have a CUDA context on a GPU. The numbers are NVML's."""

    DEFAULT = 0
    EXCLUSIVE_THREAD = 1
    PROHIBITED = 2
    EXCLUSIVE_PROCESS = 3


@dataclass(frozen=True)
class MigProfile:
    id: int
    # Such as 1g.10gb+me.
    name: str
    compute_slices: int
    # An instance takes `size` memory slices, from one of `starts`.
    size: int
    starts: tuple[int, ...]
    capacities: dict[str, int]

    @property
    def has_graphics(self) -> bool:
        return "+gfx" in self.name

    @property
    def whole(self) -> tuple[int, int]:
        """The compute slices and the multiprocessors of a compute instance that fills an instance."""
        return self.compute_slices, self.capacities["multiprocessors"]


@dataclass(frozen=True)
class ComputeInstance:
    id: int
    uuid: str
    compute_slices: int
    multiprocessors: int


@dataclass(frozen=True)
class MigInstance:
    id: int
    profile: int
    start: int
    size: int
    computes: tuple[ComputeInstance, ...]

    def overlaps(self, start: int, size: int) -> bool:
        return start < self.start + self.size and self.start < start + size


@dataclass(frozen=True)
class MigState:
    enabled: bool = False
    instances: tuple[MigInstance, ...] = ()

    def at(self, profile: int, start: int) -> MigInstance | None:
        return next((each for each in self.instances if (each.profile, each.start) == (profile, start)), None)


@dataclass(frozen=True)
class Gpu:
    """What NVML has not told has its default."""

    index: int
    uuid: str
    minor: int
    product: str = ""
    brand: str = UNKNOWN
    architecture: str = UNKNOWN
    compute_capability: str = ""
    memory_bytes: int = 0
    pci_bus_id: str | None = None
    addressing_mode: str | None = None
    mig: MigState = MigState()
    mig_profiles: tuple[MigProfile, ...] = ()
    # A virtual machine's part of a GPU. It can read the MIG profiles, and only the hypervisor can apply them.
    is_vgpu: bool = False
    serial: str | None = None
    has_no_memory: bool = False
    has_nvswitch: bool = False
    # The PCI address at the other end of each NVLink that is up. None if NVML has not told, or there is an NVSwitch.
    nvlink_peers: tuple[str, ...] | None = None
    # Its NVLink domain across nodes, as <cluster UUID>.<clique ID>.
    clique: str | None = None
    # False if only the kernel has told of it. Its MIG mode is then not known, so it is watched and not offered.
    is_described: bool = True

    @property
    def can_be_partitioned(self) -> bool:
        # Ampere changes its MIG mode only with a reset, which is not ours to do.
        return bool(self.mig_profiles) and not self.is_vgpu and (self.mig.enabled or self.architecture != "Ampere")


@dataclass(frozen=True)
class Inventory:
    # As the driver spells it, which is how its files are named: 580.65.06.
    driver_version: str
    cuda_version: str
    gpus: tuple[Gpu, ...]
    # One line for each GPU that is there but does not answer.
    left_out: tuple[str, ...]
    # The indices of those among them that this process may not open.
    denied: tuple[int, ...] = ()
    # And of those that answer with an error, and are not lost.
    ailing: tuple[int, ...] = ()


class Failure(StrEnum):
    LOST = "lost"
    RESET_REQUIRED = "reset-required"
    # It may have failed, or have been given to another kernel driver.
    NOT_LISTED = "not-listed"
    # This process may not open the GPU, which may be in perfect health.
    NO_ACCESS = "no-access"
    # A call for this GPU does not return, while those for others do.
    STALLED = "stalled"


@dataclass(frozen=True)
class InstanceMemory:
    instance: int
    used_bytes: int
    total_bytes: int


@dataclass(frozen=True)
class Usage:
    """How a GPU is being used. A figure is None if NVML does not have it, or has failed to give it."""

    # On the monotonic clock.
    read_at: float
    # The percentage of NVML's latest sample period, a second at most, in which a kernel ran.
    utilization: int | None = None
    # Whether there is any sign of work since the last poll: a kernel, or video being encoded or decoded.
    has_worked: bool | None = None
    # Without what the NVIDIA driver reserves for itself, as in nvidia-smi.
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    power_milliwatts: int | None = None
    temperature_celsius: int | None = None
    # Memory is the only one of these figures that NVML has for a MIG instance.
    instances: tuple[InstanceMemory, ...] = ()


@dataclass(frozen=True)
class Reading:
    # On the monotonic clock. Two workers may read one GPU, and their answers can cross.
    began: float = 0
    ended: float = 0
    # Whether its XIDs are being listened for; None if that was not tried.
    has_events: bool | None = None
    # A `Failure`, or NVML's words for another error. With one, the rest is empty.
    failure: str | None = None
    recovery_action: int | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    retirement_pending: bool | None = None
    nvlinks_up: int | None = None
    fabric_state: int | None = None
    fabric_failed: bool | None = None
    fabric_summary: int | None = None
    slowdown_reasons: int | None = None
    remapped_rows: int | None = None
    # These six are read about once a minute. The generation is the link's best, since an idle GPU lowers it.
    pcie_lanes: int | None = None
    pcie_generation: int | None = None
    pcie_replays_a_minute: int | None = None
    corrected_errors_a_minute: int | None = None
    # Banks of memory with one spare row or none.
    banks_short_of_rows: int | None = None
    is_past_sram_threshold: bool | None = None
    # These two only grow, until the GPU is reset or, outside persistence mode, closed by its last user.
    uncorrected_errors: int | None = None
    energy: int | None = None
    is_persistent: bool = True
    compute_mode: int | None = None
    # In milliwatts.
    power_limit: int | None = None
    # The IDs of its MIG instances; None outside MIG mode.
    mig_instances: list[int] | None = None
    # It has no bearing on the GPU's health. None if it was not ready in time.
    usage: Usage | None = None


class EventKind(StrEnum):
    XID = "xid"
    DOUBLE_BIT_ERROR = "double-bit-error"
    ECC_STORM = "ecc-storm"
    # An NVSwitch's numbered errors, which only the kernel's log has.
    FATAL_SXID = "fatal-sxid"
    SXID = "sxid"
    # Not a fault in itself: the reading that follows says what has changed.
    STATE_CHANGED = "state-changed"
    MIG_CHANGED = "mig-changed"


@dataclass(frozen=True)
class Event:
    kind: str
    # The XID or SXid, for an event of those kinds.
    number: int = 0
    # The MIG instance that it is attributed to.
    instance: int | None = None


_UUID = re.compile(r"(?:gpu-)?([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})")
_PCI_ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")


def canonical(text: str) -> str | None:
    """One spelling for a UUID, an index or a PCI address; None for anything else."""
    text = text.strip().lower()
    if uuid := _UUID.fullmatch(text):
        return f"GPU-{uuid[1]}"
    if address := _PCI_ADDRESS.fullmatch(text):
        return f"{int(address[1] or '0', 16):04x}:{address[2]}"
    return str(int(text)) if re.fullmatch(r"[0-9]{1,4}", text) else None


def identifiers(gpu: Gpu) -> set[str | None]:
    return {gpu.uuid, str(gpu.index), gpu.pci_bus_id}
