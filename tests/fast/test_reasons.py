"""Reason codes."""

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


def test_words_with_no_code_decide_nothing():
    assert parse("prepared claim a") == Message(None, "prepared claim a")
