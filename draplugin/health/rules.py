"""What a polled reading says about a GPU, in words that a person can act on."""

from collections.abc import Iterator

from draplugin.gpu.model import Failure, Reading
from draplugin.health.model import Cure, Finding, Health, degraded, unhealthy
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


def cure_of(finding: Finding) -> Cure | None:
    if finding.code == "remap-failed":
        return Cure.REPLACE
    if finding.needs_reboot or finding.code in ("lost", *(f"xid-{xid}" for xid in NEED_A_REBOOT)):
        return Cure.REBOOT
    return Cure.RESET if finding.needs_reset else None


def awaits_fabric(reading: Reading) -> bool:
    # In MIG mode a GPU uses no NVLinks, and never joins.
    return reading.fabric_state in _FABRIC_STARTING and reading.mig_instances is None


def symptoms(reading: Reading, most_nvlinks: int) -> list[Finding]:
    """Gravest first."""
    return sorted(_symptoms(reading, most_nvlinks), key=lambda finding: finding.health != Health.UNHEALTHY)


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
        yield degraded("remap-pending", "bad memory is waiting to be retired", "cordon the GPU and reset it")
    if reading.uncorrected_errors:
        yield degraded("ecc", "uncorrectable memory errors since its last reset", "cordon the GPU and reset it")
    uses_nvlinks = reading.mig_instances is None and not awaits_fabric(reading)
    if uses_nvlinks and reading.nvlinks_up is not None and reading.nvlinks_up < most_nvlinks:
        yield degraded("nvlink", f"{reading.nvlinks_up} of {most_nvlinks} NVLinks are up", "see 'nvidia-smi nvlink -s'")
    yield from (finding for bit, finding in _SLOWDOWNS.items() if bit & (reading.slowdown_reasons or 0))


def _fabric(reading: Reading) -> Iterator[Finding]:
    if awaits_fabric(reading):
        yield unhealthy("fabric", "it has not joined its NVLink fabric", "check Fabric Manager", needs_reset=False)
    elif reading.fabric_state == _FABRIC_COMPLETE and reading.mig_instances is None:
        if reading.fabric_failed or reading.fabric_summary == _FABRIC_UNHEALTHY:
            yield unhealthy("fabric", "its NVLink fabric has failed", "see Fabric Manager's log", needs_reset=False)
        elif reading.fabric_summary == _FABRIC_LIMITED:
            yield degraded("fabric", "its NVLink fabric has reduced bandwidth", "see Fabric Manager's log")
