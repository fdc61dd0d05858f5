"""What `draplugin status` shows of a cluster: each node's GPUs and their holders, and its driver and shim."""
