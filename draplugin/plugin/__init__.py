"""What both the driver and the shim run in order to be the kubelet's plugin. Start reading at runtime.py."""
