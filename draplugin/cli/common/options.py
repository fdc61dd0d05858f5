"""Flags that several commands share, and the checks on what people type into them."""

import atexit
import faulthandler
import os
import signal
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from draplugin.claims.model import is_object_name
from draplugin.durations import parse_duration
from draplugin.errors import Problem
from draplugin.names import DEFAULT_DRIVER_NAME
from draplugin.paths import DEFAULT_CDI_DIR, DEFAULT_KUBELET_DIR, NodePaths
from draplugin.plugin.settings import NodeSettings


def option(parser: ArgumentParser, flag: str, kind: Callable[[str], Any], default: str | None, text: str) -> None:
    """Add a flag that can also be given in the environment, where empty means unset."""
    variable = "DRAPLUGIN_" + flag.removeprefix("--").upper().replace("-", "_")
    parser.add_argument(
        flag,
        type=lambda value: kind(value.strip()),
        default=os.environ.get(variable, "").strip() or default,
        metavar=kind.__name__.upper().rpartition("_")[2],
        help=f"{text} ({f'default: {default}; ' if default else ''}or set {variable})",
    )


def path(text: str) -> Path:
    if not text:
        raise ArgumentTypeError("the path is empty")
    return Path(os.path.abspath(os.path.expanduser(text)))


def object_name(text: str) -> str:
    if not is_object_name(text.lower()):
        raise ArgumentTypeError(f"{text!r} is not a Kubernetes name: use letters, digits, '-' and '.'")
    return text.lower()


def node_name(text: str) -> str:
    """Also as `kubectl get nodes -o name` prints it."""
    return object_name(text.strip().removeprefix("node/"))


def driver_name(text: str) -> str:
    if len(text) > 63:
        raise ArgumentTypeError(f"{text!r} is longer than the 63 characters that a driver's name may have")
    return object_name(text)


def log_format(text: str) -> str:
    if text.lower() not in ("text", "json"):
        raise ArgumentTypeError(f"{text!r} is not text or json")
    return text.lower()


def log_level(text: str) -> str:
    level = {"warn": "warning"}.get(text.lower(), text.lower())
    if level not in ("debug", "info", "warning", "error"):
        raise ArgumentTypeError(f"{text!r} is not debug, info, warning or error")
    return level


def switch(text: str) -> bool:
    answers = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
    if text.lower() not in answers:
        raise ArgumentTypeError(f"{text!r} is not true or false")
    return answers[text.lower()]


def between(least: int, most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return number


def add_path_arguments(parser: ArgumentParser) -> None:
    option(parser, "--kubelet-dir", path, DEFAULT_KUBELET_DIR, "the kubelet's --root-dir")
    option(parser, "--cdi-dir", path, DEFAULT_CDI_DIR, "where the container runtime looks for CDI specs")


def add_log_arguments(parser: ArgumentParser) -> None:
    option(parser, "--log-format", log_format, "text", "text or json")
    option(parser, "--log-level", log_level, "info", "debug, info, warning or error")


def add_node_arguments(parser: ArgumentParser) -> None:
    option(parser, "--node-name", object_name, None, "this node's name in Kubernetes")
    option(parser, "--driver-name", driver_name, DEFAULT_DRIVER_NAME, "the DRA driver's name")
    add_path_arguments(parser)
    option(parser, "--device-plugins-dir", path, None, "the kubelet's; by default in --kubelet-dir")
    option(parser, "--kubeconfig", path, None, "needed outside a pod")
    option(parser, "--probe-port", between(1, 65535), None, "serve /healthz, /readyz and /usage; off unless set")
    option(parser, "--pod-uid", str, None, "what `top` must give for /usage; without it, only loopback gets that")
    option(parser, "--hook-dir", path, None, "for the image's hook, at the host's path; by default in --kubelet-dir")
    option(parser, "--metrics-port", between(1, 65535), None, "serve /metrics; off unless set")
    add_log_arguments(parser)
    option(parser, "--patience", between(0, 3600), "20", "seconds after which an absent plugin counts as gone")


def node_settings(arguments: Namespace) -> NodeSettings:
    if not arguments.node_name:
        raise Problem("this node's name is needed: give --node-name, or set DRAPLUGIN_NODE_NAME")
    if arguments.kubeconfig and not os.path.isfile(arguments.kubeconfig):
        raise Problem(f"{arguments.kubeconfig} is not a file: correct --kubeconfig")
    paths = NodePaths(arguments.kubelet_dir, arguments.cdi_dir, arguments.driver_name, arguments.device_plugins_dir)
    paths.check()
    return NodeSettings(
        arguments.node_name,
        paths,
        arguments.kubeconfig,
        arguments.probe_port,
        arguments.metrics_port,
        arguments.patience,
        arguments.hook_dir,
        arguments.pod_uid,
    )


def add_cluster_arguments(parser: ArgumentParser, namespace_help: str) -> None:
    parser.add_argument("--kubeconfig", type=path, help="as for kubectl")
    parser.add_argument("--context", help="as for kubectl")
    parser.add_argument("-n", "--namespace", type=object_name, help=namespace_help)
    parser.add_argument(
        "--timeout", type=seconds, default=300, metavar="SECONDS", help="how long to wait (default: 300)"
    )


def seconds(text: str) -> int:
    """Also as kubectl takes it: 90s, 5m."""
    try:
        return round(parse_duration(text, least=0, most=86400))
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from error


def stop_signal() -> Callable[[], object]:
    """Returns a function that waits for SIGTERM or SIGINT.

    A SIGINT after that ends the process without a drain, and SIGUSR1 logs every stack.
    """

    def on_the_first(*_: object) -> None:
        signal.signal(signal.SIGINT, lambda *_: os._exit(130))

    # The kernel may give a signal to any thread, and only this pipe then wakes the main one.
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, on_the_first)
    # Python drops its handlers as it exits. The kubelet's SIGTERM comes just then, and would look like a crash.
    atexit.register(signal.signal, signal.SIGTERM, signal.SIG_IGN)
    faulthandler.register(signal.SIGUSR1)
    return lambda: os.read(reader, 1)
