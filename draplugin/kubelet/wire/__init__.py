"""The kubelet's protocols. The `_pb2` files are generated from protos/ by `make protos`."""
