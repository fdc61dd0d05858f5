"""Reason codes, by which `doctor`, `why` and `rescue` understand a log line or an error.

A message that carries one has the form `summary: detail [reason=Code]`. The code is stable, and the words may change.
"""

import re
from dataclasses import dataclass
from enum import StrEnum


class Reason(StrEnum):
    # Why a driver offers no GPUs.
    KUBELET_NOT_ANSWERING = "KubeletNotAnswering"
    DRIVER_FILES_MISSING = "DriverFilesMissing"
    PAUSED = "Paused"
    NOT_OFFERING = "NotOffering"
    # How a prepare ended.
    PREPARED = "Prepared"
    DEVICE_HELD = "DeviceHeld"
    DEVICE_DIRTY = "DeviceDirty"
    PREPARE_FAILED = "PrepareFailed"
    # A rescue Job has found the vanished driver absent, and answers the kubelet in its place.
    RESCUE_STARTED = "RescueStarted"


NOT_OFFERING = (Reason.KUBELET_NOT_ANSWERING, Reason.DRIVER_FILES_MISSING, Reason.PAUSED, Reason.NOT_OFFERING)
PREPARE_RESULTS = (Reason.PREPARED, Reason.DEVICE_HELD, Reason.DEVICE_DIRTY, Reason.PREPARE_FAILED)

_TAG = re.compile(r" \[reason=(\w+)\]")


@dataclass(frozen=True)
class Message:
    # None if it has no code, or one from a later version.
    reason: Reason | None
    # Without the code.
    text: str

    @property
    def summary(self) -> str:
        return self.text.partition(": ")[0]

    @property
    def detail(self) -> str:
        return self.text.partition(": ")[2]


def tagged(text: str, reason: Reason | None) -> str:
    """The text may quote what a user wrote, which must not pass for a code."""
    text = _TAG.sub(r" (reason=\1)", text)
    return f"{text} [reason={reason}]" if reason else text


def parse(text: str) -> Message:
    """The last code counts, since a detail may quote what a user wrote."""
    if codes := _TAG.findall(text):
        return Message(next((reason for reason in Reason if reason == codes[-1]), None), _TAG.sub("", text))
    return Message(None, text)
