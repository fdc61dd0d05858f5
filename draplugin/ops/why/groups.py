"""Puts together the answers that say the same, so that 3,000 pods with one cause read like one."""

import re
from collections.abc import Iterable

from draplugin.ops.why.answers import Answer, State

_AGE = re.compile(r"\b\d+[dhms](\d+[hms])?\b")
# What looks like an age in a Pending pod's cause can also be an amount, such as 500m of CPU.
_DOWN_FOR = re.compile(rf"down for {_AGE.pattern}")
_UID = re.compile(r"\b[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b")
_GPU = re.compile(r"\bgpu-\d+[\w-]*")


def grouped(answers: Iterable[Answer]) -> list[list[Answer]]:
    """In the order of each group's first answer."""
    groups: dict[object, list[Answer]] = {}
    for answer in answers:
        said = tuple((cause.code, in_general(cause.detail, answer)) for cause in answer.causes)
        groups.setdefault((answer.kind, answer.state, said), []).append(answer)
    return list(groups.values())


def in_general(detail: str, answer: Answer) -> str:
    """Without what differs from one pod to the next, although the cause is the same."""
    for name in sorted([*answer.claims, answer.name, answer.node or ""], key=len, reverse=True):
        if name and name in detail:
            detail = re.sub(rf"(?<![\w.-]){re.escape(name)}(?![\w-])", "", detail)
    if answer.state == State.PENDING:
        return _DOWN_FOR.sub("", detail)
    return _GPU.sub("", _UID.sub("", _AGE.sub("", detail)))
