"""How one node is shown, by `status`, `gpu list` and `gpu history`."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from draplugin.cli.common.output import cordon_cell, say, say_fitted, say_table, wrapped
from draplugin.driver.reports import GpuRow
from draplugin.health.timeline import TimelineEntry
from draplugin.ops.node.status import NodeState, ProcessRow


def say_gpus(mode: str, why: str, gpus: Iterable[GpuRow], *, has_driver: bool, wide: bool) -> None:
    if not has_driver:
        say("No driver is running, or it does not answer. This is what one last reported.")
    say(f"Mode: {mode}" + (f" ({why})" if why else ""))
    rows = (
        (gpu.name, gpu.health, cordon_cell(gpu.cordon), gpu.product, gpu.pci_bus_id, gpu.uuid, wrapped(gpu.reason))
        for gpu in gpus
    )
    headings = ("NAME", "HEALTH", "CORDON", "PRODUCT", "PCI", "UUID", "REASON")
    say_fitted(headings, rows, wide=wide, optional=("UUID", "PRODUCT", "PCI"))


def say_history(gpu: GpuRow, entries: Sequence[TimelineEntry], *, wide: bool) -> None:
    facts = {"Name": gpu.name, "Product": gpu.product, "UUID": gpu.uuid, "PCI": gpu.pci_bus_id, "Serial": gpu.serial}
    for name, value in (facts | {"Health": gpu.health + (f" ({gpu.reason})" if gpu.reason else "")}).items():
        say(f"{name + ':':9}{value or '-'}")
    say()
    if not entries:
        say("Nothing has happened to it.")
        return
    rows = (
        (each.time[:19] + "Z", each.event, each.device, " ".join(each.pods), wrapped(each.message)) for each in entries
    )
    say_fitted(("TIME", "EVENT", "DEVICE", "PODS", "MESSAGE"), rows, wide=wide, optional=("DEVICE", "PODS"))


def say_node(node: NodeState, *, wide: bool) -> None:
    say_gpus(node.mode or "none yet", node.why, node.gpus, has_driver=node.has_driver, wide=wide)
    say()
    if node.processes:
        say_table(("PROCESS", "STATE"), ((each.name, _state(each)) for each in node.processes))
    else:
        say("Neither driver nor shim is running, so pods with claims cannot be deleted: see 'draplugin rescue --help'.")
    if node.is_draining:
        say("Draining: nothing follows these processes, so one stays until the claims below are unprepared.")
    say()
    if node.claims:
        rows = ((row.claim, row.uid, ",".join(row.devices), row.state, _time(row.held_since)) for row in node.claims)
        say_fitted(("CLAIM", "UID", "DEVICES", "STATE", "SINCE"), rows, wide=wide, optional=("UID",))
    else:
        say("No claims.")
    for uuid, changes in node.changes.items():
        say(f"Changed on {uuid}: {changes}")
    if node.journal:
        say()
        say("Journal:")
        for entry in node.journal:
            say("  " + " ".join(entry.get(key, "-") for key in ("time", "process", "level", "message")))


def _state(process: ProcessRow) -> str:
    words = {
        "frozen": not process.answers,
        "in front": process.in_front,
        "active": process.active,
        "draining": process.draining,
    }
    return ", ".join(word for word, applies in words.items() if applies) or "standing by"


def _time(seconds: float | None) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds") if seconds else ""
