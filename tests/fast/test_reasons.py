"""Reason codes, and the words by which a node on 0.1.0 says the same."""

import pytest

from draplugin.reasons import Message, Reason, parse, tagged


@pytest.mark.parametrize("reason", Reason)
def test_the_code_counts_whatever_the_words_are(reason):
    words = "prepared claim a: offering no GPUs: held by claim b"
    assert parse(tagged(words, reason)) == Message(reason, words)


def test_a_code_that_a_user_wrote_does_not_count():
    assert parse(tagged("unknown field 'x [reason=Prepared]'", Reason.PREPARE_FAILED)).reason == Reason.PREPARE_FAILED
    assert parse(tagged("unknown field 'x [reason=DeviceHeld]'", None)).reason is None


def test_a_code_from_a_later_version_is_not_guessed_at():
    assert parse("prepared claim a [reason=Later]") == Message(None, "prepared claim a")


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("offering no GPUs: no kubelet has answered our registration", Reason.KUBELET_NOT_ANSWERING),
        ("offering no GPUs: no libnvidia-ml.so.1 under /: check nvidiaDriverRoot", Reason.DRIVER_FILES_MISSING),
        ("offering no GPUs: NVML did not answer", Reason.NOT_OFFERING),
        ("cannot prepare claim team/a (u): gpu-0 is still held by claim team/b (v)", Reason.DEVICE_HELD),
        ("cannot prepare claim team/a (u): gpu-0 is unhealthy", Reason.PREPARE_FAILED),
        ("claim team/a (u) is waiting: gpu-0 is still held by claim team/b (v)", None),
        ("prepared claim team/a (u) with gpu-0", Reason.PREPARED),
        ("registered with the kubelet", None),
    ],
)
def test_words_with_no_code(words, reason):
    assert parse(words) == Message(reason, words)
