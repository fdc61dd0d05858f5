"""A Kubernetes DRA driver for NVIDIA GPUs whose pods can always be deleted."""

from draplugin.deprecation import install_import_hook

__version__ = "0.1.0"

install_import_hook()
