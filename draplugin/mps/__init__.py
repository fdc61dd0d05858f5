"""NVIDIA's Multi-Process Service: the control daemons, and the files through which the driver asks for them."""
