"""Tab in the real bash and zsh, for draplugin itself and through the real kubectl."""

import os
import pty
import re
import select
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from draplugin.demo.node import StandInNode
from tests.harness import tools
from tests.waiting import eventually


@pytest.fixture(scope="module")
def shells():
    return tools.conda("shells", "zsh", "bash-completion")


@pytest.fixture(scope="module")
def environment(shells):
    programs = (Path(sys.executable).parent, tools.kubernetes("1.34.3").directory, shells / "bin", "/usr/bin", "/bin")
    with StandInNode() as node:
        node.api.put("namespaces", {"metadata": {"name": "research"}})
        node.api.put("pods", {"metadata": {"namespace": "research", "name": "trainer-0"}})
        (node.home / "some file").touch()
        yield {
            "PATH": os.pathsep.join(map(str, programs)),
            "HOME": str(node.home),
            "KUBECONFIG": str(node.kubeconfig),
            "TERM": "dumb",
        }


@contextmanager
def terminal(command, environment):
    """Yields a function that types a line and Tab, and returns the line as it then is."""
    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    shell = subprocess.Popen(["setsid", "--ctty", *command], env=environment, cwd=environment["HOME"], **streams)
    screen = ""

    def shows(pattern):
        nonlocal screen
        while select.select([ours], [], [], 0)[0]:
            screen += os.read(ours, 65536).decode(errors="replace")
        if found := re.search(pattern, screen, re.DOTALL):
            screen = ""
        return found

    def completed(line):
        os.write(ours, f"{line}\t\x01printf '%s<' ''; echo \x05; echo '>'\n".encode())
        return eventually(lambda: shows(r"\n<([^\r\n]*)\r\n>.*ready% "), f"{line} to be completed")[1]

    try:
        eventually(lambda: shows("ready% "), "the prompt")
        yield completed
    finally:
        print(screen)
        shell.kill()
        shell.wait()
        os.close(ours)
        os.close(theirs)


@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_tab_completes(shell, shells, environment):
    start, file, command = {
        "bash": (f"source {shells}/share/bash-completion/bash_completion", ".bashrc", ["bash", "-i"]),
        "zsh": ("bindkey -e; autoload -U compinit; compinit -u", ".zshrc", ["zsh", "-d", "-i"]),
    }[shell]
    lines = (start, f"source <(draplugin completion {shell})", f"source <(kubectl completion {shell})")
    prompt = {"bash": "PS1='ready% '", "zsh": "PS1='ready%% '"}[shell]
    Path(environment["HOME"], file).write_text("\n".join([*lines, prompt]))
    expected = {
        "draplugin sta": "draplugin status",
        "draplugin -n x status --output=y": "draplugin -n x status --output=yaml",
        "draplugin status --kubeconfig so": "draplugin status --kubeconfig some file",
        "draplugin gpu list --node d": "draplugin gpu list --node demo-node",
        "kubectl draplugin status --tro": "kubectl draplugin status --trouble",
        "kubectl draplugin status --output=y": "kubectl draplugin status --output=yaml",
    }
    with terminal(command, environment | {"TERM": "xterm" if shell == "zsh" else "dumb"}) as completed:
        assert {line: completed(line) for line in expected} == expected


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["gpu", "un"], ["uncordon"]),
        (["status", "-o", ""], ["table", "wide", "json", "yaml"]),
        (["--context", ""], ["demo"]),
        (["why", "-n", "r"], ["research"]),
        (["-n", "research", "why", "t"], ["trainer-0"]),
        (["-n", "research", "why", "po/t"], ["po/trainer-0"]),
        (["why", "--context", "typo", "t"], []),
    ],
)
def test_kubectl_asks_the_plugin(environment, words, expected):
    *choices, directive = tools.run("kubectl", "__complete", "draplugin", *words, env=environment).splitlines()
    assert ([each.partition("\t")[0] for each in choices], directive) == (expected, ":4")
