"""The kubelet's side of a plugin: its gRPC protocol, registration, and its own checkpoint file."""
