"""-w prints changes, and outlasts an API server that is away for a while."""

import json

import pytest
import yaml

from draplugin.cli.common.output import say_body
from draplugin.cli.common.watch import watch
from draplugin.cluster.api import ApiError


def watched(output, *answers):
    """The pauses that it made."""
    script, pauses = iter([*answers, KeyboardInterrupt()]), []

    def look():
        if isinstance(answer := next(script), BaseException):
            raise answer
        return answer

    with pytest.raises(KeyboardInterrupt):
        watch(output, look, lambda seen: say_body(output, seen), lambda seen: seen["state"], pauses.append)
    return pauses


def test_only_changes_are_printed_and_a_passing_error_is_told_once(capsys):
    first, older, changed = ({"state": state, "age": age} for state, age in (("a", 1), ("a", 2), ("b", 3)))
    pauses = watched("yaml", first, older, *[ApiError("away")] * 3, older, changed)
    output, errors = capsys.readouterr()
    assert list(yaml.safe_load_all(output)) == [first, changed]
    assert errors.splitlines() == ["draplugin: away; still watching", "draplugin: up to date again"]
    assert pauses == [2, 2, 2, 4, 6, 2, 2]


def test_json_is_a_stream_with_nothing_between(capsys):
    watched("json", {"state": "a"}, {"state": "b"})
    assert capsys.readouterr().out == "".join(json.dumps({"state": each}, indent=2) + "\n" for each in "ab")


def test_an_error_at_the_first_look_ends_it():
    with pytest.raises(ApiError):
        watched("table", ApiError("wrong server"))


def test_a_slow_look_earns_a_long_pause(monkeypatch):
    clock = iter([0, 5, 25])
    monkeypatch.setattr("draplugin.cli.common.watch.time", type("Clock", (), {"monotonic": clock.__next__}))
    assert watched("json", {"state": "a"}) == [20]


def test_yaml_quotes_what_other_parsers_would_not_read_as_text(capsys):
    say_body("yaml", {"names": ("y", "1e3", "no", "\x1b[2J")})
    assert capsys.readouterr().out == "names:\n- 'y'\n- '1e3'\n- 'no'\n- \"\\e[2J\"\n"
