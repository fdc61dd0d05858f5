"""What a polled reading says about a GPU, in words that a person can act on."""

import math
from collections.abc import Iterator

from draplugin.gpu.model import Failure, Reading
from draplugin.health.model import REMAP_PENDING, Cure, Finding, Health, degraded, unhealthy
from draplugin.health.xids import NEED_A_REBOOT

_FAILURES: dict[str, Finding] = {
    Failure.LOST: unhealthy("lost", "the GPU is missing from the bus or does not answer", "reboot the node"),
    Failure.RESET_REQUIRED: unhealthy("reset-required", "the GPU has stopped working", "reset it"),
}
# The numbers below are NVML's.
_RECOVERY_ACTIONS = {
    1: unhealthy("recovery-action", "the NVIDIA driver asks for a reset", "reset the GPU"),
    2: unhealthy("recovery-action", "the NVIDIA driver asks for a reboot", "reboot the node", needs_reboot=True),
    3: degraded("recovery-action", "the NVIDIA driver asks that peer-to-peer traffic stop", "end the jobs that use it"),
    4: unhealthy(
        "recovery-action", "the NVIDIA driver asks for a reset once work has ended", "drain the GPU and reset it"
    ),
    5: degraded("recovery-action", "the NVIDIA driver asks that its IMEX domain be recovered", "see nvidia-imex"),
    6: unhealthy(
        "recovery-action",
        "the NVIDIA driver asks for a bus reset",
        "reset the GPU's bus, or reboot the node",
        needs_reboot=True,
    ),
    7: unhealthy(
        "recovery-action", "the NVIDIA driver asks for a system reboot", "power-cycle the machine", needs_reboot=True
    ),
}
_SLOWDOWNS = {
    0x80: degraded("power-brake", "slowed by the power brake", "check the power supply"),
    0x40: degraded("thermal", "slowed sharply because it is too hot", "check the cooling"),
    0x20: degraded("thermal", "slowed because it is too hot", "check the cooling"),
    0x08: degraded("slowdown", "slowed by its hardware", "check the cooling and the power supply"),
}
_FABRIC_STARTING = (1, 2)
_FABRIC_COMPLETE = 3
_FABRIC_UNHEALTHY = 2
_FABRIC_LIMITED = 3
# By PCIe generation, in GT/s. The limits on replays and on remapped rows are DCGM's.
_LANE_SPEEDS = {1: 2.5, 2: 5, 3: 8, 4: 16, 5: 32, 6: 64}
_REPLAYS_A_MINUTE_PER_GT = 0.06
_MANY_REMAPPED_ROWS = 512
_FLOOD_A_MINUTE = 1000
# After any of these a GPU runs nothing more.
DEADLY = {"lost", "reset-required", *(f"xid-{xid}" for xid in (46, 62, 79, 95, 119, 120, 143))}
# These do not come and go.
LASTING = (REMAP_PENDING, "spare-rows", "sram-threshold", "pcie-lanes")


def cure_of(finding: Finding) -> Cure | None:
    if finding.code == "remap-failed":
        return Cure.REPLACE
    if finding.needs_reboot or finding.code in ("lost", *(f"xid-{xid}" for xid in NEED_A_REBOOT)):
        return Cure.REBOOT
    return Cure.RESET if finding.needs_reset else None


def gravity(finding: Finding) -> tuple[bool, int, bool]:
    """Among Degraded ones a pending remap leads, since it is acted on."""
    cure = cure_of(finding)
    return finding.health == Health.UNHEALTHY, list(Cure).index(cure) if cure else -1, finding.code == REMAP_PENDING


def awaits_fabric(reading: Reading) -> bool:
    # In MIG mode a GPU uses no NVLinks, and never joins.
    return reading.fabric_state in _FABRIC_STARTING and reading.mig_instances is None


def symptoms(reading: Reading, most_nvlinks: int, most_lanes: int = 0) -> list[Finding]:
    """Gravest first."""
    return sorted((*_symptoms(reading, most_nvlinks), *_wear(reading, most_lanes)), key=gravity, reverse=True)


def _symptoms(reading: Reading, most_nvlinks: int) -> Iterator[Finding]:
    if failure := reading.failure:
        advice = "see the kernel's log, and reset the GPU"
        yield _FAILURES.get(failure) or unhealthy("failing-queries", f"NVML's queries fail ({failure})", advice)
    if reading.remap_failed:
        yield unhealthy("remap-failed", "a failed row of memory could not be remapped", "replace the GPU")
    if action := _RECOVERY_ACTIONS.get(reading.recovery_action or 0):
        yield action
    yield from _fabric(reading)
    if reading.remap_pending or reading.retirement_pending:
        yield degraded(REMAP_PENDING, "bad memory is waiting to be retired", "cordon the GPU and reset it")
    if reading.uncorrected_errors:
        yield degraded("ecc", "uncorrectable memory errors since its last reset", "cordon the GPU and reset it")
    uses_nvlinks = reading.mig_instances is None and not awaits_fabric(reading)
    if uses_nvlinks and reading.nvlinks_up is not None and reading.nvlinks_up < most_nvlinks:
        yield degraded("nvlink", f"{reading.nvlinks_up} of {most_nvlinks} NVLinks are up", "see 'nvidia-smi nvlink -s'")
    yield from (finding for bit, finding in _SLOWDOWNS.items() if bit & (reading.slowdown_reasons or 0))


def _wear(reading: Reading, most_lanes: int) -> Iterator[Finding]:
    """No reason has a count in it, which would change the verdict at each reading."""
    if reading.is_past_sram_threshold:
        yield degraded("sram-threshold", "its SRAM has had more errors than NVIDIA allows", "plan to replace the GPU")
    if reading.banks_short_of_rows or (reading.remapped_rows or 0) >= _MANY_REMAPPED_ROWS:
        yield degraded("spare-rows", "its memory is running out of spare rows", "plan to replace the GPU")
    if (reading.corrected_errors_a_minute or 0) > _FLOOD_A_MINUTE:
        yield degraded("ecc-storm", "a storm of corrected memory errors", "run 'dcgmi diag' when it is idle")
    if reading.pcie_lanes and reading.pcie_lanes < most_lanes:
        yield degraded("pcie-lanes", f"{reading.pcie_lanes} of {most_lanes} PCIe lanes are up", "reseat the card")
    speed = (reading.pcie_lanes or 16) * _LANE_SPEEDS.get(reading.pcie_generation or 0, max(_LANE_SPEEDS.values()))
    if (reading.pcie_replays_a_minute or 0) > math.ceil(speed * _REPLAYS_A_MINUTE_PER_GT):
        yield degraded("pcie-replays", "its PCIe link has to resend too much", "reseat the card, and check its riser")


def _fabric(reading: Reading) -> Iterator[Finding]:
    if awaits_fabric(reading):
        yield unhealthy("fabric", "it has not joined its NVLink fabric", "check Fabric Manager", needs_reset=False)
    elif reading.fabric_state == _FABRIC_COMPLETE and reading.mig_instances is None:
        if reading.fabric_failed or reading.fabric_summary == _FABRIC_UNHEALTHY:
            yield unhealthy("fabric", "its NVLink fabric has failed", "see Fabric Manager's log", needs_reset=False)
        elif reading.fabric_summary == _FABRIC_LIMITED:
            yield degraded("fabric", "its NVLink fabric has reduced bandwidth", "see Fabric Manager's log")
