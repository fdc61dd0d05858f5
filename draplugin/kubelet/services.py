"""Turns the kubelet's gRPC calls into plain calls on a `Plugin`, and its answers back into wire messages."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import grpc

from draplugin.claims.model import Claim, DeviceHealth
from draplugin.errors import Problem
from draplugin.kubelet.protocol import (
    CALL_SECONDS,
    DRA_VERSIONS,
    HEALTH_VERSIONS,
    Plugin,
    Registrant,
    address,
    service_name,
)
from draplugin.kubelet.wire import dra_v1_pb2, registration_pb2
from draplugin.timing import Deadline

# The kubelet sets a device's health to Unknown after 30 s with no update.
HEALTH_REPEAT_SECONDS = 10
_LISTENING_SECONDS = 1.5
# A call has the claims of one pod. An unprepare is limited only by the size of its message.
MOST_CLAIMS = 256
_MOST_MESSAGE_BYTES = 1 << 20


class _ShrinkingPool(ThreadPoolExecutor):
    """The library's pool keeps each thread for as long as it lives, so this passes calls on to one that it replaces."""

    def __init__(self, most: int, name: str) -> None:
        self._new_pool = partial(ThreadPoolExecutor, most, name)
        self._pool = self._new_pool()
        self._unfinished: set[Future[Any]] = set()

    def submit(self, call: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        self._unfinished.add(future := self._pool.submit(call, *arguments, **options))
        future.add_done_callback(self._unfinished.discard)
        return future

    def shrink(self) -> None:
        if not self._unfinished:
            self._pool = self._new_pool()


# Prepares may wait for many seconds, so nothing else shares their threads. Threads start on demand.
_PREPARES = _ShrinkingPool(512, "prepare")
_STREAMS = ThreadPoolExecutor(32, "health")
_UNPREPARES = ThreadPoolExecutor(2, "unprepare")
_HANDSHAKES = _ShrinkingPool(2, "handshake")


def end_idle_threads() -> float:
    """A step for a loop. An unprepare keeps its threads, so that it never needs a new one."""
    _PREPARES.shrink()
    _HANDSHAKES.shrink()
    return 10


class CallsInFlight:
    def __init__(self) -> None:
        # Streams end once this is false; a graceful stop would wait for them.
        self.is_open = True
        self.calls: set[grpc.ServicerContext] = set()
        self.started = 0

    def note(self, call: grpc.ServicerContext) -> None:
        self.started += 1
        self.calls.add(call)
        if not call.add_callback(lambda: self.calls.discard(call)):
            self.calls.discard(call)


def serve(socket: Path, plugin: Plugin, registrant: Registrant, in_flight: CallsInFlight) -> grpc.Server:
    """Listen on `socket`. Stopping the server unlinks that path, so no two servers may ever share one."""
    handlers = [_dra_service(wire, plugin, in_flight) for wire in DRA_VERSIONS.values()]
    handlers += [_health_service(wire, plugin, in_flight) for wire in HEALTH_VERSIONS.values()]
    handlers.append(_registration_service(registrant))
    server = grpc.server(_HANDSHAKES, handlers, options=[("grpc.max_receive_message_length", _MOST_MESSAGE_BYTES)])
    try:
        server.add_insecure_port(address(socket))
    except RuntimeError as error:
        raise Problem(f"cannot listen on {socket}: check that its directory is writable") from error
    server.start()
    return server


def _dra_service(wire: ModuleType, plugin: Plugin, in_flight: CallsInFlight) -> grpc.GenericRpcHandler:
    def claims_of(request: Any) -> list[Claim]:
        return [Claim(claim.uid, claim.namespace, claim.name) for claim in request.claims]

    def prepare(request: Any, context: grpc.ServicerContext) -> Any:
        in_flight.note(context)
        deadline = Deadline(min(context.time_remaining(), CALL_SECONDS), context.is_active)
        if len(request.claims) > MOST_CLAIMS:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"a prepare may have at most {MOST_CLAIMS} claims")
        results = plugin.prepare(claims_of(request), deadline)
        response = wire.NodePrepareResourcesResponse()
        for uid, result in results.items():
            entry = response.claims[uid]
            entry.error = result.error
            for device in result.devices:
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
        in_flight.note(context)
        response = wire.NodeUnprepareResourcesResponse()
        for claim in claims_of(request):
            plugin.unprepare(claim)
            response.claims.get_or_create(claim.uid)
        return response

    methods = {
        "NodePrepareResources": _method(prepare, wire.NodePrepareResourcesRequest, _PREPARES),
        "NodeUnprepareResources": _method(unprepare, wire.NodeUnprepareResourcesRequest, _UNPREPARES),
    }
    return grpc.method_handlers_generic_handler(service_name(wire), methods)


def _health_service(wire: ModuleType, plugin: Plugin, in_flight: CallsInFlight) -> grpc.GenericRpcHandler:
    def watch(_: Any, context: grpc.ServicerContext) -> Iterator[bytes]:
        in_flight.note(context)
        for devices in plugin.health(lambda: context.is_active() and in_flight.is_open):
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


def health_updates(
    current: Callable[[], Sequence[DeviceHealth] | None], updated: threading.Condition, listening: Callable[[], bool]
) -> Iterator[Sequence[DeviceHealth]]:
    """A health stream of `current`, which is None until it is known. Notify `updated` when it changes."""
    sent, repeat_at = None, 0.0
    while listening():
        with updated:
            devices = current()
            if devices is None or (devices == sent and time.monotonic() < repeat_at):
                updated.wait(_LISTENING_SECONDS)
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
