"""Print the script that completes commands and flags, and the names of contexts, namespaces, nodes and pods.

`kubectl draplugin` needs no script but kubectl's own, which finds the program kubectl_complete-draplugin on the PATH.

  source <(draplugin completion bash)    # in ~/.bashrc
  source <(draplugin completion zsh)     # in ~/.zshrc, after compinit
"""

import io
import os
import shlex
import sys
from argparse import Action, ArgumentError, ArgumentParser, Namespace, _SubParsersAction
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from argcomplete.completers import ChoicesCompleter, FilesCompleter
from argcomplete.finders import CompletionFinder
from argcomplete.lexers import split_line
from argcomplete.shell_integration import shellcode

from draplugin.claims.model import is_object_name
from draplugin.cli import COMMANDS, build_parser
from draplugin.cli.common.diagnostics import add_diagnostic_arguments
from draplugin.cli.common.flag_order import command_first
from draplugin.cli.common.options import object_name, path
from draplugin.cluster.api import Api
from draplugin.cluster.kubeconfig import default_namespace, read_kubeconfig
from draplugin.errors import Problem
from draplugin.ops.why.targets import kind_named, path_of

# What the last line of an answer tells kubectl, in the numbers of its library, Cobra.
_NO_SPACE, _NO_FILES = 2, 4
_SECONDS = 3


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
    print(*choices, f":{_NO_FILES | (_NO_SPACE if goes_on else 0)}", sep="\n")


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
    _add_completers(parser, words)
    finder(parser, always_complete_options=False, default_completer=ChoicesCompleter([]), **options)


def _add_completers(parser: ArgumentParser, words: Sequence[str]) -> None:
    """`words`, those typed so far, may say where to look. A cluster that is slow gives no names, and no error."""
    for action in parser._actions:
        if isinstance(action, _SubParsersAction):
            for command in action.choices.values():
                _add_completers(command, words)
        elif action.type is path:
            vars(action)["completer"] = FilesCompleter()
        elif names := _names_for(action, parser):
            vars(action)["completer"] = partial(_quietly, names, words)


def _names_for(action: Action, parser: ArgumentParser) -> Callable[[Namespace], list[str]] | None:
    if not action.option_strings:
        return _targets if parser.prog.endswith(" why") else None
    by_flag: dict[str, Callable[[Namespace], list[str]]] = {
        "context": _contexts,
        "namespace": partial(_listed, "namespaces"),
        "node": partial(_listed, "nodes"),
    }
    return by_flag.get(action.dest)


def _quietly(names: Callable[[Namespace], list[str]], words: Sequence[str], prefix: str = "", **_: Any) -> list[str]:
    where = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    where.add_argument("--kubeconfig", type=path)
    where.add_argument("--context", nargs="?")
    where.add_argument("-n", "--namespace", type=object_name, nargs="?")
    try:
        return names(where.parse_known_args(words, Namespace(prefix=prefix))[0])
    except (Problem, ArgumentError):
        return []


def _contexts(where: Namespace) -> list[str]:
    return [name for name in read_kubeconfig(where.kubeconfig, None).namespaces if name.isprintable()]


def _targets(where: Namespace) -> list[str]:
    """Pods, or after KIND/ those of that kind."""
    word, slash, _ = where.prefix.partition("/")
    if (kind := kind_named(word) if slash else "Pod") is None:
        return []
    namespace, api = where.namespace or default_namespace(where.kubeconfig, where.context), _api(where)
    return [f"{word}/{name}" if slash else name for name in _names_at(api, path_of(api, kind, namespace))]


def _listed(resource: str, where: Namespace) -> list[str]:
    return _names_at(_api(where), f"/api/v1/{resource}")


def _api(where: Namespace) -> Api:
    return Api(where.kubeconfig, where.context, waits_out_throttling=False)


def _names_at(api: Api, collection: str) -> list[str]:
    # Version 0 is answered from the server's cache.
    found = api.request("GET", collection, query={"resourceVersion": "0"}, seconds=_SECONDS)
    return [name for each in found["items"] or [] if is_object_name(name := each["metadata"]["name"])]
