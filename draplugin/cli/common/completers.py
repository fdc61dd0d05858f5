"""What a flag's value may be completed to. A cluster that does not answer soon gives no names, and no error."""

from argparse import Action, ArgumentError, ArgumentParser, Namespace, _SubParsersAction
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from argcomplete.completers import FilesCompleter

from draplugin.claims.model import is_object_name
from draplugin.cli.common.options import object_name, path
from draplugin.cluster.api import Api
from draplugin.cluster.kubeconfig import default_namespace, read_kubeconfig
from draplugin.errors import Problem
from draplugin.ops.why.targets import kind_named, path_of

_SECONDS = 3


def add_completers(parser: ArgumentParser, words: Sequence[str]) -> None:
    """`words` are those typed so far, which may say where to look."""
    for action in parser._actions:
        if isinstance(action, _SubParsersAction):
            for command in action.choices.values():
                add_completers(command, words)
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
    return [(word + slash) * bool(slash) + name for name in _names_at(api, path_of(api, kind, namespace))]


def _listed(resource: str, where: Namespace) -> list[str]:
    return _names_at(_api(where), f"/api/v1/{resource}")


def _api(where: Namespace) -> Api:
    return Api(where.kubeconfig, where.context, waits_out_throttling=False)


def _names_at(api: Api, collection: str) -> list[str]:
    # Version 0 is answered from the server's cache.
    found = api.request("GET", collection, query={"resourceVersion": "0"}, seconds=_SECONDS)
    return [name for each in found["items"] or [] if is_object_name(name := each["metadata"]["name"])]
