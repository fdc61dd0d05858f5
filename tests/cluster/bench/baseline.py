"""The least that a DRA plugin can do for a claim: one API read, one durable write and one spec file."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from kubernetes import client, config

from draplugin.kubelet.wire import dra_v1_pb2 as wire

RECORDS, SPECS = Path("/var/lib/baseline"), Path("/run/baseline")


def main(socket):
    config.load_kube_config()
    api = client.ResourceV1Api()
    for directory in (RECORDS, SPECS):
        directory.mkdir(exist_ok=True)
    records = os.open(RECORDS, os.O_RDONLY)

    def prepare(request, _):
        response = wire.NodePrepareResourcesResponse()
        for claim in wire.NodePrepareResourcesRequest.FromString(request).claims:
            api.read_namespaced_resource_claim(claim.name, claim.namespace)
            with open(RECORDS / f"{claim.uid}.new", "wb", buffering=0) as record:
                record.write(bytes(900))
                os.fsync(record.fileno())
            os.rename(record.name, RECORDS / claim.uid)
            os.fsync(records)
            (SPECS / claim.uid).write_bytes(bytes(5000))
            response.claims[claim.uid].devices.add(device_name="gpu")
        return response.SerializeToString()

    def unprepare(request, _):
        response = wire.NodeUnprepareResourcesResponse()
        for claim in wire.NodeUnprepareResourcesRequest.FromString(request).claims:
            for directory in (SPECS, RECORDS):
                (directory / claim.uid).unlink()
            os.fsync(records)
            response.claims.get_or_create(claim.uid)
        return response.SerializeToString()

    methods = {
        "NodePrepareResources": grpc.unary_unary_rpc_method_handler(prepare),
        "NodeUnprepareResources": grpc.unary_unary_rpc_method_handler(unprepare),
    }
    service = grpc.method_handlers_generic_handler(wire.DESCRIPTOR.services_by_name["DRAPlugin"].full_name, methods)
    server = grpc.server(ThreadPoolExecutor(16), [service])
    server.add_insecure_port(f"unix:{socket}")
    server.start()
    server.wait_for_termination()


if __name__ == "__main__":
    main(sys.argv[1])
