"""Everything that faces the kubelet: the gRPC services, registration, sibling processes and the drain."""
