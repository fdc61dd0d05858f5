"""The gRPC side of a plugin: wire messages in, plain calls on a `Plugin` out."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol
from urllib.parse import quote

import grpc

from draplugin.claims.model import Claim, DeviceHealth, Outcome
from draplugin.errors import Problem
from draplugin.kubelet.wire import dra_v1_pb2, dra_v1beta1_pb2, health_v1_pb2, health_v1alpha1_pb2, registration_pb2
from draplugin.timing import Deadline

# What the kubelet allows a prepare or an unprepare.
CALL_SECONDS = 45
DRA_VERSIONS: Mapping[str, ModuleType] = {"v1.DRAPlugin": dra_v1_pb2, "v1beta1.DRAPlugin": dra_v1beta1_pb2}
HEALTH_VERSIONS: Mapping[str, ModuleType] = {
    "v1.DRAResourceHealth": health_v1_pb2,
    "v1alpha1.DRAResourceHealth": health_v1alpha1_pb2,
}
# The kubelet takes a device for Unknown after 30 s with no word.
HEALTH_REPEAT_SECONDS = 10
_LISTENING_SECONDS = 1.5
PLUGIN_TYPE = "DRAPlugin"
# A call has the claims of one pod. A release has no limit but the size of its message.
MOST_CLAIMS = 256
_MOST_MESSAGE_BYTES = 1 << 20

# Prepares may wait for many seconds, so nothing else shares their threads. Threads start on demand.
_PREPARES = ThreadPoolExecutor(512, "prepare")
_STREAMS = ThreadPoolExecutor(32, "health")
_RELEASES = ThreadPoolExecutor(4, "release")
_HANDSHAKES = ThreadPoolExecutor(2, "handshake")


class Plugin(Protocol):
    """Either call may come twice, at once, and for claims that were never seen."""

    def prepare(self, claims: Sequence[Claim], deadline: Deadline) -> Mapping[str, Outcome]:
        """One outcome for each claim, by UID."""

    def release(self, claim: Claim) -> None:
        """Must neither fail nor wait."""

    def health(self, listening: Callable[[], bool]) -> Iterator[Sequence[DeviceHealth]]:
        """All devices, at each change and now and then, for as long as `listening`."""


class Registrant(Protocol):
    def info(self) -> registration_pb2.PluginInfo: ...

    def registered(self, error: str | None) -> None: ...


def address(socket: Path) -> str:
    return "unix:" + quote(str(socket))


def service_name(wire: ModuleType) -> str:
    (service,) = wire.DESCRIPTOR.services_by_name.values()
    return str(service.full_name)


class Traffic:
    def __init__(self) -> None:
        # Streams end once this is false; a graceful stop would wait for them.
        self.is_welcome = True
        self.calls: set[grpc.ServicerContext] = set()

    def note(self, call: grpc.ServicerContext) -> None:
        self.calls.add(call)
        if not call.add_callback(lambda: self.calls.discard(call)):
            self.calls.discard(call)


def serve(socket: Path, plugin: Plugin, registrant: Registrant, traffic: Traffic) -> grpc.Server:
    """Listen on `socket`. Stopping the server unlinks that path, so no two servers may ever share one."""
    handlers = [_dra_service(wire, plugin, traffic) for wire in DRA_VERSIONS.values()]
    handlers += [_health_service(wire, plugin, traffic) for wire in HEALTH_VERSIONS.values()]
    handlers.append(_registration_service(registrant))
    server = grpc.server(_HANDSHAKES, handlers, options=[("grpc.max_receive_message_length", _MOST_MESSAGE_BYTES)])
    try:
        server.add_insecure_port(address(socket))
    except RuntimeError as error:
        raise Problem(f"cannot listen on {socket}: check that its directory is writable") from error
    server.start()
    return server


def _dra_service(wire: ModuleType, plugin: Plugin, traffic: Traffic) -> grpc.GenericRpcHandler:
    def claims_of(request: Any) -> list[Claim]:
        return [Claim(claim.uid, claim.namespace, claim.name) for claim in request.claims]

    def prepare(request: Any, context: grpc.ServicerContext) -> Any:
        traffic.note(context)
        deadline = Deadline(min(context.time_remaining(), CALL_SECONDS), context.is_active)
        if len(request.claims) > MOST_CLAIMS:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"a prepare may have at most {MOST_CLAIMS} claims")
        outcomes = plugin.prepare(claims_of(request), deadline)
        response = wire.NodePrepareResourcesResponse()
        for uid, outcome in outcomes.items():
            entry = response.claims[uid]
            entry.error = outcome.error
            for device in outcome.devices:
                added = entry.devices.add(
                    request_names=device.requests,
                    pool_name=device.pool,
                    device_name=device.device,
                    cdi_device_ids=device.cdi_ids,
                )
                if device.share and wire is dra_v1_pb2:
                    added.share_id = device.share
        return response

    def unprepare(request: Any, context: grpc.ServicerContext) -> Any:
        traffic.note(context)
        response = wire.NodeUnprepareResourcesResponse()
        for claim in claims_of(request):
            plugin.release(claim)
            response.claims.get_or_create(claim.uid)
        return response

    methods = {
        "NodePrepareResources": _method(prepare, wire.NodePrepareResourcesRequest, _PREPARES),
        "NodeUnprepareResources": _method(unprepare, wire.NodeUnprepareResourcesRequest, _RELEASES),
    }
    return grpc.method_handlers_generic_handler(service_name(wire), methods)


def _health_service(wire: ModuleType, plugin: Plugin, traffic: Traffic) -> grpc.GenericRpcHandler:
    def watch(_: Any, context: grpc.ServicerContext) -> Iterator[bytes]:
        traffic.note(context)
        for devices in plugin.health(lambda: context.is_active() and traffic.is_welcome):
            response = wire.NodeWatchResourcesResponse()
            for device in devices:
                response.devices.add(
                    device={"pool_name": device.pool, "device_name": device.device},
                    health={True: wire.HEALTHY, False: wire.UNHEALTHY, None: wire.UNKNOWN}[device.healthy],
                    last_updated_time=int(time.time()),
                    message=device.message,
                )
            yield response.SerializeToString()

    method: grpc.RpcMethodHandler[bytes, bytes] = grpc.unary_stream_rpc_method_handler(_on(_STREAMS, watch))
    return grpc.method_handlers_generic_handler(service_name(wire), {"NodeWatchResources": method})


def repeating(
    current: Callable[[], Sequence[DeviceHealth] | None], news: threading.Condition, listening: Callable[[], bool]
) -> Iterator[Sequence[DeviceHealth]]:
    """A health stream of `current`, which is None until it is known. Notify `news` when it changes."""
    sent, repeat_at = None, 0.0
    while listening():
        with news:
            devices = current()
            if devices is None or (devices == sent and time.monotonic() < repeat_at):
                news.wait(_LISTENING_SECONDS)
                continue
        sent, repeat_at = devices, time.monotonic() + HEALTH_REPEAT_SECONDS
        yield devices


def _registration_service(registrant: Registrant) -> grpc.GenericRpcHandler:
    def notify(status: registration_pb2.RegistrationStatus, _: grpc.ServicerContext) -> Any:
        registrant.registered(None if status.plugin_registered else status.error)
        return registration_pb2.RegistrationStatusResponse()

    methods = {
        "GetInfo": _method(lambda *_: registrant.info(), registration_pb2.InfoRequest, _HANDSHAKES),
        "NotifyRegistrationStatus": _method(notify, registration_pb2.RegistrationStatus, _HANDSHAKES),
    }
    return grpc.method_handlers_generic_handler(service_name(registration_pb2), methods)


def _method(
    behaviour: Callable[..., Any], request: Any, threads: ThreadPoolExecutor
) -> "grpc.RpcMethodHandler[Any, Any]":
    behaviour = _on(threads, behaviour)
    return grpc.unary_unary_rpc_method_handler(behaviour, request.FromString, lambda m: m.SerializeToString())


def _on(threads: ThreadPoolExecutor, behaviour: Callable[..., Any]) -> Callable[..., Any]:
    # This attribute is how grpcio lets one method have threads of its own.
    vars(behaviour)["experimental_thread_pool"] = threads
    return behaviour
