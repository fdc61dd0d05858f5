"""A Kubernetes DRA driver for NVIDIA GPUs whose pods can always be deleted."""

__version__ = "0.2.0"
