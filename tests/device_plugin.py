"""A device plugin for the real kubelet, which hands out these IDs as NVIDIA's hands out GPUs.

Like that one it registers again only after a restart of the kubelet. It also runs in the driver's image, as one file.
"""

import argparse
import json
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from draplugin.errors import Problem
from draplugin.kubelet.device_plugin import register
from draplugin.kubelet.wire import device_plugin_pb2 as wire


def serve(socket, ids):
    def list_and_watch(_, context):
        context.add_callback((ended := threading.Event()).set)
        yield wire.ListAndWatchResponse(devices=[{"id": each, "health": "Healthy"} for each in ids]).SerializeToString()
        ended.wait()

    def allocate(request, _):
        containers = wire.AllocateRequest.FromString(request).container_requests
        answers = [{"envs": {"NVIDIA_VISIBLE_DEVICES": ",".join(each.devices_ids)}} for each in containers]
        return wire.AllocateResponse(container_responses=answers).SerializeToString()

    methods = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
        "Allocate": grpc.unary_unary_rpc_method_handler(allocate),
    }
    server = grpc.server(ThreadPoolExecutor(8), [grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)])
    server.add_insecure_port(f"unix:{socket}")
    server.start()
    return server


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resource", default="nvidia.com/gpu")
    parser.add_argument("--socket", help="its name; by default as NVIDIA's plugin has it")
    parser.add_argument("--by-node", nargs=2, metavar=("NODE", "JSON"), help="take the IDs from this table")
    parser.add_argument("ids", nargs="*")
    options = parser.parse_args()
    ids = json.loads(options.by_node[1])[options.by_node[0]] if options.by_node else options.ids
    name = options.socket or f"nvidia-{options.resource.partition('/')[2]}.sock"
    socket = Path("/var/lib/kubelet/device-plugins", name)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    while True:
        server = serve(socket, ids)
        try:
            register(socket, options.resource)
            while socket.exists():
                time.sleep(0.2)
        except Problem as problem:
            print(problem, flush=True)
        finally:
            server.stop(0).wait()
        time.sleep(1)


if __name__ == "__main__":
    main()
