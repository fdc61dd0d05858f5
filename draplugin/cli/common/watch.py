"""How `status`, `top` and `why` look at a cluster: once or, with -w, again and again, printing each change."""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import NoReturn, TypeVar

from draplugin.cli.common.diagnostics import add_diagnostic_arguments, explaining_bad_selector
from draplugin.cli.common.output import is_for_program, say, say_aside
from draplugin.errors import Problem

Seen = TypeVar("Seen")

_PAUSE_SECONDS = 2
# A look at a large cluster is slow and costly. This keeps the API server free of us for four fifths of the time.
_PAUSE_PER_SECOND_OF_LOOKING = 4
_LONGEST_PAUSE_AFTER_ERROR_SECONDS = 30


def add_look_arguments(parser: ArgumentParser, namespace_help: str, all_namespaces_help: str) -> None:
    add_diagnostic_arguments(parser, namespace_help)
    parser.add_argument("-A", "--all-namespaces", action="store_true", help=all_namespaces_help)
    parser.add_argument("-w", "--watch", action="store_true", help="print again whenever it changes, until Ctrl-C")


def chosen_namespace(arguments: Namespace) -> str | None:
    """None with -A, which wins over -n as it does for kubectl, and with neither."""
    return None if arguments.all_namespaces else arguments.namespace


def show_or_watch(
    arguments: Namespace,
    look: Callable[[], Seen],
    show: Callable[[Seen], int],
    without_ages: Callable[[Seen], object] = lambda seen: seen,
) -> int:
    """`look` asks the cluster and prints nothing. `show` prints what it saw, and returns the exit code.

    With -w, `show` runs again whenever the result of `without_ages` differs from the one before.
    """
    look = explaining_bad_selector(arguments.selector)(look)
    if arguments.watch:
        watch(arguments.output, look, show, without_ages)
    return show(look())


def watch(
    output: str,
    look: Callable[[], Seen],
    show: Callable[[Seen], object],
    without_ages: Callable[[Seen], object],
    sleep: Callable[[float], None] = time.sleep,
) -> NoReturn:
    """Only the first look may fail: that is a wrong flag or a missing right, and waiting would not help."""
    has_shown, shown, error, failures = False, None, "", 0
    while True:
        started = time.monotonic()
        try:
            seen = look()
        except Problem as problem:
            if not has_shown:
                raise
            if str(problem) != error:
                say_aside(f"draplugin: {problem}; still watching")
            error, failures = str(problem), failures + 1
            sleep(min(_PAUSE_SECONDS * failures, _LONGEST_PAUSE_AFTER_ERROR_SECONDS))
            continue
        took = time.monotonic() - started
        if failures:
            say_aside("draplugin: up to date again")
        error, failures = "", 0
        if (essence := without_ages(seen)) != shown or not has_shown:
            _separate(output, is_first=not has_shown)
            show(seen)
            has_shown, shown = True, essence
        sleep(max(_PAUSE_SECONDS, took * _PAUSE_PER_SECOND_OF_LOOKING))


def _separate(output: str, *, is_first: bool) -> None:
    if output == "yaml":
        say("---")
    elif not (is_first or is_for_program(output)):
        say()
        say(f"--- {time.strftime('%H:%M:%S')}")
