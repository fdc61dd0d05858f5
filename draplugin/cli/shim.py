"""Run the shim: take the kubelet's calls, pass prepares on to the driver, and unprepare claims even with no driver.

draplugin shim --node-name gpu-node-1
"""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from draplugin.cli.common.options import add_node_arguments, node_settings, stop_signal


def add_arguments(parser: ArgumentParser) -> None:
    add_node_arguments(parser)


def run(arguments: Namespace) -> None:
    wait_for_stop = stop_signal()
    with _without_openssl():
        from draplugin.shim.main import Shim
    Shim(node_settings(arguments)).run(wait_for_stop)


@contextmanager
def _without_openssl() -> Iterator[None]:
    """hashlib, and the asyncio that gRPC imports, load OpenSSL if they can, which takes the shim to 32 MiB.

    Both work without it. An import fails while its entry is None, and works again once that is removed.
    """
    hidden = {"ssl", "_hashlib"} - sys.modules.keys()
    for name in hidden:
        sys.modules[name] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
