"""Print the script that completes commands and flags, and the names of contexts, namespaces, nodes and pods.

`kubectl draplugin` needs no script but kubectl's own, which finds the program kubectl_complete-draplugin on the PATH.

  source <(draplugin completion bash)    # in ~/.bashrc
  source <(draplugin completion zsh)     # in ~/.zshrc, after compinit
"""

import io
import os
import shlex
import sys
from argparse import ArgumentParser, Namespace
from typing import Any

from argcomplete.completers import ChoicesCompleter
from argcomplete.finders import CompletionFinder
from argcomplete.lexers import split_line
from argcomplete.shell_integration import shellcode

from draplugin.cli import COMMANDS, build_parser
from draplugin.cli.common.completers import add_completers
from draplugin.cli.common.diagnostics import add_diagnostic_arguments
from draplugin.cli.common.flag_order import command_first

# What the last line of an answer tells kubectl, in the numbers of its library, Cobra.
_NO_SPACE, _NO_FILES = 2, 4


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("shell", type=str.lower, choices=("bash", "zsh"))


def run(arguments: Namespace) -> int:
    print(shellcode(["draplugin", "kubectl-draplugin"], use_defaults=False, shell=arguments.shell))
    return 0


def complete_for_shell() -> None:
    """The script has put the line into the environment. This answers it, and exits."""
    _complete(CompletionFinder())


def complete_for_kubectl() -> None:
    """The program kubectl_complete-draplugin. Its arguments are the words so far, the last of them unfinished."""
    *words, unfinished = sys.argv[1:] or [""]
    line = f"{shlex.join(['draplugin', *words])} {shlex.quote(unfinished) if unfinished else ''}"
    os.environ |= {"COMP_LINE": line, "COMP_POINT": str(len(line))}
    os.environ |= {"_ARGCOMPLETE": "1", "_ARGCOMPLETE_IFS": "\n", "_ARGCOMPLETE_DFS": "\t"}
    _complete(_Unquoted(), output_stream=(answer := io.StringIO()), exit_method=lambda status: None)
    # After --flag=, kubectl wants just the values.
    flag = unfinished.partition("=")[0] + "=" if unfinished.startswith("-") else ""
    choices = [each.removeprefix(flag).rstrip("\t") for each in answer.getvalue().splitlines()]
    goes_on = any(each.partition("\t")[0].endswith("/") for each in choices)
    print(*choices, f":{_NO_FILES | _NO_SPACE * goes_on}", sep="\n")


class _Unquoted(CompletionFinder):
    """kubectl's own script quotes for the shell."""

    def quote_completions(self, completions: list[str], *_: Any, **__: Any) -> list[str]:
        return completions


def _complete(finder: CompletionFinder, **options: Any) -> None:
    words = split_line(os.environ["COMP_LINE"], int(os.environ["COMP_POINT"]))[3][1:]
    command = next(iter(command_first(words)), None)
    parser = build_parser(command if command in COMMANDS else None)
    # So that it reads past those flags, and completes their values, before the command too.
    add_diagnostic_arguments(parser, "as for kubectl")
    add_completers(parser, words)
    finder(parser, always_complete_options=False, default_completer=ChoicesCompleter([]), **options)
