"""Calls a plugin's socket the way the kubelet does."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import grpc

from draplugin.claims.model import Claim, DeviceHealth, PreparedDevice, PrepareResult
from draplugin.errors import NoAnswer
from draplugin.kubelet.protocol import CALL_SECONDS, DRA_VERSIONS, HEALTH_VERSIONS, address, service_name
from draplugin.kubelet.wire import registration_pb2

_OPTIONS = [
    ("grpc.default_authority", "localhost"),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
]


class Client:
    def __init__(self, path: Path, version: str = "v1.DRAPlugin") -> None:
        self._channel = grpc.insecure_channel(address(path), _OPTIONS)
        self._dra = DRA_VERSIONS[version]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Also ends the calls in flight."""
        self._channel.close()

    def prepare(self, claims: Sequence[Claim], seconds: float = CALL_SECONDS) -> dict[str, PrepareResult]:
        return {
            uid: PrepareResult(tuple(map(_prepared_device, entry.devices)), entry.error)
            for uid, entry in self._claims_call("NodePrepareResources", claims, seconds).items()
        }

    def unprepare(self, claims: Sequence[Claim], seconds: float = CALL_SECONDS) -> dict[str, str]:
        """The error, or an empty string, for each claim."""
        answers = self._claims_call("NodeUnprepareResources", claims, seconds)
        return {uid: entry.error for uid, entry in answers.items()}

    def health(self, version: str = "v1.DRAResourceHealth") -> Iterator[list[DeviceHealth]]:
        wire = HEALTH_VERSIONS[version]
        healthy = {wire.HEALTHY: True, wire.UNHEALTHY: False}
        with _unanswered():
            call: grpc.UnaryStreamMultiCallable[bytes, bytes]
            call = self._channel.unary_stream(f"/{service_name(wire)}/NodeWatchResources")
            for answer in call(b""):
                yield [
                    DeviceHealth(each.device.pool_name, each.device.device_name, healthy.get(each.health), each.message)
                    for each in wire.NodeWatchResourcesResponse.FromString(answer).devices
                ]

    def info(self) -> registration_pb2.PluginInfo:
        answer = self._call(registration_pb2, "GetInfo", registration_pb2.InfoRequest(), 1)
        return registration_pb2.PluginInfo.FromString(answer)

    def notify(self, error: str | None) -> None:
        status = registration_pb2.RegistrationStatus(plugin_registered=error is None, error=error)
        self._call(registration_pb2, "NotifyRegistrationStatus", status, 5)

    def _claims_call(self, method: str, claims: Sequence[Claim], seconds: float) -> Any:
        request = getattr(self._dra, f"{method}Request")(claims=[vars(claim) for claim in claims])
        answer = self._call(self._dra, method, request, seconds)
        return getattr(self._dra, f"{method}Response").FromString(answer).claims

    def _call(self, wire: ModuleType, method: str, request: Any, seconds: float) -> bytes:
        with _unanswered():
            call: grpc.UnaryUnaryMultiCallable[bytes, bytes]
            call = self._channel.unary_unary(f"/{service_name(wire)}/{method}")
            return call(request.SerializeToString(), timeout=seconds)


@contextmanager
def _unanswered() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise NoAnswer(error.details()) from error
    except ValueError as error:  # Another thread closed the channel.
        raise NoAnswer(str(error)) from error


def _prepared_device(device: Any) -> PreparedDevice:
    return PreparedDevice(
        tuple(device.request_names),
        device.pool_name,
        device.device_name,
        tuple(device.cdi_device_ids),
        getattr(device, "share_id", ""),
    )


def is_listening(path: Path) -> bool:
    """Whether a process, frozen or not, is behind this socket."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except BlockingIOError:
            return True  # Its backlog is full.
        except OSError:
            return False
        return True
