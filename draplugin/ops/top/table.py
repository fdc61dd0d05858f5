"""The cells of `top`'s table: a row for each holder of a device, and one for a device that has none."""

from collections.abc import Iterator, Sequence

from draplugin.driver.reports import DeviceUsage
from draplugin.ops.text import duration
from draplugin.ops.top.model import Device, Holder

NOT_AVAILABLE = "not available"
_HEADINGS = ("NODE", "GPU", "USE", "MEMORY", "POWER", "TEMP", "HELD BY", "FOR", "IDLE")
_WIDE_HEADINGS = ("CLAIM", "HEALTH", "PRODUCT", "UUID", "NOTE")

Row = tuple[str | None, ...]


def headings(*, wide: bool) -> tuple[str, ...]:
    return _HEADINGS + _WIDE_HEADINGS if wide else _HEADINGS


def rows(devices: Sequence[Device], *, wide: bool) -> Iterator[Row]:
    partitioned = {(each.node, each.usage.parent) for each in devices if each.holders}
    for device in devices:
        usage = device.usage
        is_partitioned = (device.node, usage.name) in partitioned
        nobody = "(its MIG instances)" if is_partitioned else None
        for holder in _holders_shown(device, wide, is_partitioned) or (None,):
            held = (_who(holder, wide), duration(holder.usage.held_seconds), _idle(holder)) if holder else None
            more = (holder and holder.claim, usage.health, usage.product, usage.uuid, usage.note) if wide else ()
            yield device.node, usage.name, *_figures(usage), *(held or (nobody, None, None)), *more


def _holders_shown(device: Device, wide: bool, is_partitioned: bool) -> Sequence[Holder]:
    """A monitor has admin access to every GPU, and would double the table."""
    users = [each for each in device.holders if each.usage.access != "admin"]
    return users if (users or is_partitioned) and not wide else device.holders


def _figures(usage: DeviceUsage) -> Row:
    used, total = usage.memory_used_bytes, usage.memory_total_bytes
    return (
        NOT_AVAILABLE if usage.utilization is None else f"{usage.utilization}%",
        NOT_AVAILABLE if used is None or total is None else f"{used / 2**30:.1f}/{total / 2**30:.1f}Gi",
        NOT_AVAILABLE if usage.power_watts is None else f"{usage.power_watts:.0f}W",
        NOT_AVAILABLE if usage.temperature_celsius is None else f"{usage.temperature_celsius}C",
    )


def _who(holder: Holder, wide: bool) -> str:
    if holder.claim is None:
        who = f"claim {holder.usage.claim_uid}"
    elif not holder.pods:
        who = f"claim {holder.namespace}/{holder.claim}"
    elif wide or len(holder.pods) == 1:
        who = ",".join(f"{holder.namespace}/{pod}" for pod in holder.pods)
    else:
        who = f"{holder.namespace}/{holder.pods[0]} and {len(holder.pods) - 1} more"
    return who if holder.usage.access == "exclusive" else f"{who} ({holder.usage.access})"


def _idle(holder: Holder) -> str | None:
    usage = holder.usage
    if usage.access == "admin":
        return None
    if usage.idle_seconds is None:
        return NOT_AVAILABLE
    if usage.idle_is_lower_bound:
        return f"at least {duration(usage.idle_seconds)}"
    return duration(usage.idle_seconds) if usage.idle_seconds else None
