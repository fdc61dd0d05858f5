"""Flags go where kubectl's users put them, and --help and a normal start stay as they should be."""

import subprocess
import sys

import pytest

from draplugin.cli import build_parser, main
from draplugin.cli.common.flag_order import command_first


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("-n status why p", {"namespace": "status"}),
        ("--context c -ojson -A --trouble status", {"context": "c", "output": "json", "trouble": True}),
        ("-nx -o=yaml --selector=a=b status -n y", {"namespace": "y", "output": "yaml", "selector": "a=b"}),
        ("--context c gpu --node node/n1 cordon -- gpu-1", {"context": "c", "node": "n1", "gpu": "gpu-1"}),
    ],
)
def test_flags_may_come_before_the_command(typed, expected):
    words = command_first(typed.split())
    assert expected.items() <= vars(build_parser(words[0]).parse_args(words)).items()


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("why job -n team train", {"namespace": "team", "names": ["job", "train"]}),
        ("-n team why a -o json b -w c", {"namespace": "team", "output": "json", "names": ["a", "b", "c"]}),
        (
            "fake mig gpu-0 --node n1 1g.10gb 2g.20gb",
            {"node": "n1", "gpu": "gpu-0", "profiles": ["1g.10gb", "2g.20gb"]},
        ),
    ],
)
def test_flags_may_come_among_names(typed, expected):
    test_flags_may_come_before_the_command(typed, expected)


@pytest.mark.parametrize(("typed", "refused"), [("status -n team extra", "extra"), ("why a -n team b --x", "--x")])
def test_a_word_too_many_is_still_refused(typed, refused, capsys):
    with pytest.raises(SystemExit):
        main(typed.split())
    assert f"unrecognized arguments: {refused}\n" in capsys.readouterr().err


@pytest.mark.parametrize("typed", ["", "--version", "-h status", "gpu --help", "gpu"])
def test_a_line_with_no_command_or_action_is_left_to_the_parser(typed):
    assert command_first(typed.split()) == typed.split()


def test_flags_with_no_command_are_told_that_it_is_missing(capsys):
    with pytest.raises(SystemExit):
        main(["-n", "team"])
    assert "required: COMMAND" in capsys.readouterr().err


def test_help_lists_what_people_run_first():
    for_people, for_pods = build_parser(None).format_help().split("commands that the chart's pods run:")
    assert ("\n  status " in for_people, "\n  serve " in for_pods, "\n  serve " in for_people) == (True, True, False)


def test_a_normal_start_does_not_load_completion():
    script = "import sys; from draplugin import cli; cli.build_parser('status'); sys.exit('argcomplete' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
