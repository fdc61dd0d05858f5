"""The calls that the placeholder makes to the kubelet, and answers for it."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc

from draplugin.errors import Problem
from draplugin.kubelet.protocol import address
from draplugin.kubelet.wire import device_plugin_pb2 as wire
from draplugin.kubelet.wire import pod_resources_pb2

_SECONDS = 2


def allocatable_resources(kubelet_dir: Path) -> set[str]:
    """Those that have a connected plugin with a healthy device."""
    answer = _call(kubelet_dir / "pod-resources/kubelet.sock", "v1.PodResourcesLister/GetAllocatableResources")
    return {found.resource_name for found in pod_resources_pb2.AllocatableResourcesResponse.FromString(answer).devices}


def forget_ended_pods(kubelet_dir: Path) -> None:
    _call(kubelet_dir / "pod-resources/kubelet.sock", "v1.PodResourcesLister/List")


def register(socket: Path, resource: str) -> None:
    request = wire.RegisterRequest(version="v1beta1", endpoint=socket.name, resource_name=resource)
    _call(socket.with_name("kubelet.sock"), "v1beta1.Registration/Register", request.SerializeToString())


def list_no_devices(socket: Path, resource: str) -> None:
    """Be the plugin of this resource for a moment."""
    ended = threading.Event()

    def list_and_watch(_: Any, context: grpc.ServicerContext) -> Iterator[bytes]:
        context.add_callback(ended.set)
        yield wire.ListAndWatchResponse().SerializeToString()

    methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
    }
    with ThreadPoolExecutor(1) as thread:
        server = grpc.server(thread, [grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)])
        try:
            server.add_insecure_port(address(socket))
        except RuntimeError as error:
            raise Problem(f"cannot listen on {socket}: check that its directory is writable") from error
        server.start()
        try:
            register(socket, resource)
            if not ended.wait(_SECONDS):
                raise Problem("the kubelet did not ask for the devices")
        finally:
            server.stop(_SECONDS).wait()


def _call(socket: Path, method: str, request: bytes = b"") -> bytes:
    try:
        with grpc.insecure_channel(address(socket), [("grpc.default_authority", "localhost")]) as channel:
            call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(f"/{method}")
            return call(request, timeout=_SECONDS)
    except grpc.RpcError as error:
        raise Problem(f"the kubelet does not answer at {socket} ({error.details()})") from error
