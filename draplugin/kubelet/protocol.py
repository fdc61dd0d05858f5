"""What the kubelet expects of a DRA plugin: the services, their versions and their deadlines."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Protocol
from urllib.parse import quote

from draplugin.claims.model import Claim, DeviceHealth, PrepareResult
from draplugin.kubelet.wire import dra_v1_pb2, dra_v1beta1_pb2, health_v1_pb2, health_v1alpha1_pb2, registration_pb2
from draplugin.timing import Deadline

# What the kubelet allows a prepare or an unprepare.
CALL_SECONDS = 45

DRA_VERSIONS: Mapping[str, ModuleType] = {"v1.DRAPlugin": dra_v1_pb2, "v1beta1.DRAPlugin": dra_v1beta1_pb2}

HEALTH_VERSIONS: Mapping[str, ModuleType] = {
    "v1.DRAResourceHealth": health_v1_pb2,
    "v1alpha1.DRAResourceHealth": health_v1alpha1_pb2,
}

PLUGIN_TYPE = "DRAPlugin"


class Plugin(Protocol):
    """The kubelet repeats calls after a timeout or a restart. So they may overlap, and may name unknown claims."""

    def prepare(self, claims: Sequence[Claim], deadline: Deadline) -> Mapping[str, PrepareResult]:
        """One result for each claim, by UID."""

    def unprepare(self, claim: Claim) -> None:
        """It must neither fail nor wait: the kubelet does not finish the pod until this has returned."""

    def health(self, listening: Callable[[], bool]) -> Iterator[Sequence[DeviceHealth]]:
        """Yields all devices after each change, and every few seconds, until `listening` returns False."""


class Registrant(Protocol):
    def info(self) -> registration_pb2.PluginInfo: ...

    def registered(self, error: str | None) -> None: ...


def address(socket: Path) -> str:
    return "unix:" + quote(str(socket))


def service_name(wire: ModuleType) -> str:
    (service,) = wire.DESCRIPTOR.services_by_name.values()
    return str(service.full_name)


# Long enough that a process on a starved node is not taken for a frozen one.
PING_SECONDS = 8
