"""kubectl takes its flags anywhere, as in `kubectl -n team get pods`. argparse is stricter."""

from argparse import ArgumentParser
from collections.abc import Sequence
from copy import copy
from typing import Any

_TAKE_A_VALUE = (
    *("-n", "--namespace", "--context", "--kubeconfig", "-o", "--output", "-l", "--selector"),
    *("--driver-name", "--node", "--timeout", "--kubelet-dir"),
)
_FOR_THE_PARSER_ITSELF = ("-h", "--help", "--version", "--")
_HAVE_ACTIONS = ("gpu", "fake")


class FlagsAmongNames(ArgumentParser):
    """Takes `why job -n team train`, where argparse would end the list of names at the flag."""

    _is_retrying = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self._is_retrying or self._subparsers:
            return super().parse_known_args(args, namespace)
        untouched = copy(namespace)
        parsed, left = super().parse_known_args(args, namespace)
        if not _starts_with_a_name(left):
            return parsed, left
        self._is_retrying = True  # Before Python 3.13 the call below comes back here.
        try:
            return self.parse_known_intermixed_args(args, untouched)
        finally:
            self._is_retrying = False


def command_first(words: Sequence[str]) -> list[str]:
    """With the flags that came before the command, or before its action, moved to just after."""
    flags, rest = _split(words)
    if not _starts_with_a_name(rest):
        # The parser would take a flag's value for a mistyped command.
        return list(rest if set(flags) & set(_TAKE_A_VALUE) else words)
    command, *rest = rest
    if command in _HAVE_ACTIONS:
        more, after = _split(rest)
        if not _starts_with_a_name(after):
            return [command, *rest]
        return [command, after[0], *flags, *more, *after[1:]]
    return [command, *flags, *rest]


def _split(words: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    at = 0
    while at < len(words) and words[at].startswith("-") and words[at] not in _FOR_THE_PARSER_ITSELF:
        at += 2 if words[at] in _TAKE_A_VALUE else 1
    return words[:at], words[at:]


def _starts_with_a_name(words: Sequence[str]) -> bool:
    return bool(words) and not words[0].startswith("-")
