"""Say why a pod is Pending, not starting or Terminating, for how long, and which command fixes it.

It takes pods, or what makes or holds them: job, cronjob, deploy, rs, sts, ds and resourceclaim. With no name, it lists
every stuck pod that has a DRA claim, of any driver. Pods with one cause are shown together. It only reads.

It exits with 0 if nothing is stuck, with 3 if something is, with 4 if something is and the cause is not known,
and with 1 if it could not look.

  draplugin why
  draplugin why trainer-0 -n research
  draplugin why job/train -w
  kubectl draplugin why -A -l team=vision -o json
"""

import textwrap
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable
from dataclasses import replace

from draplugin.cli.common.diagnostics import (
    ALL_IS_WELL,
    DOES_NOT_KNOW,
    FOUND_TROUBLE,
    add_selector_argument,
    for_this_cluster,
)
from draplugin.cli.common.options import object_name
from draplugin.cli.common.output import is_for_program, say, say_body, say_fitted, terminal_width
from draplugin.cli.common.watch import add_look_arguments, chosen_namespace, show_or_watch
from draplugin.cluster.api import Api
from draplugin.cluster.kubeconfig import default_namespace
from draplugin.logs import printable
from draplugin.ops.text import duration, some
from draplugin.ops.why.answers import Answer, Code, grouped
from draplugin.ops.why.collect import Answers, explain_cluster, explain_targets
from draplugin.ops.why.targets import KINDS, Target, kind_named

_WIDTH = 110
_MOST_GROUPS_EXPLAINED = 30


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", type=_word, metavar="NAME", help="a pod, KIND/NAME, or KIND NAME")
    everywhere = "in every namespace, whatever -n says"
    add_look_arguments(parser, "default: with a name, the kubeconfig context's; with none, all", everywhere)
    add_selector_argument(parser, "pods")
    parser.set_defaults(refuse=parser.error)


def _word(text: str) -> str:
    word, slash, name = text.strip().partition("/")
    if not slash:
        return object_name(word)
    if not (kind := kind_named(word)):
        raise ArgumentTypeError(f"{word!r} is not one of {', '.join(map(str.lower, KINDS))}: name its pods, or use -l")
    return f"{kind}/{object_name(name)}"


def _targets(words: list[str]) -> list[Target]:
    kind = kind_named(words[0]) if len(words) > 1 and not any("/" in word for word in words) else None
    named = (word if "/" in word else f"{kind or 'Pod'}/{word}" for word in words[bool(kind) :])
    return [Target(*word.split("/")) for word in named]


def run(arguments: Namespace) -> int:
    if (targets := _targets(arguments.names)) and (arguments.selector or arguments.all_namespaces):
        arguments.refuse("a name cannot be given together with -l or -A: give its namespace with -n")
    api = Api(arguments.kubeconfig, arguments.context)

    def look() -> Answers:
        if targets:
            namespace = arguments.namespace or default_namespace(arguments.kubeconfig, arguments.context)
            return explain_targets(api, namespace, targets)
        return explain_cluster(api, chosen_namespace(arguments), arguments.selector)

    return show_or_watch(arguments, look, lambda seen: _show(arguments, *seen), _without_ages)


def _without_ages(seen: Answers) -> object:
    return [(a.namespace, a.name, a.state, a.node, [cause.likeness for cause in a.causes]) for a in seen[0]]


def _show(arguments: Namespace, answers: list[Answer], forbidden: frozenset[str]) -> int:
    answers = [
        replace(answer, causes=[replace(c, fix=for_this_cluster(c.fix, arguments)) for c in answer.causes])
        for answer in answers
    ]
    if is_for_program(arguments.output):
        say_body(arguments.output, {"items": [answer.as_json() for answer in answers], "forbidden": sorted(forbidden)})
        return exit_code(answers)
    if answers:
        say_answers(answers, is_wide=arguments.output == "wide")
    else:
        namespace = chosen_namespace(arguments)
        where = f" in {namespace}" if namespace else ""
        which = f" with the labels {arguments.selector}" if arguments.selector else ""
        say(f"Nothing is stuck on a DRA claim{where}{which}.")
    if forbidden:
        say()
        say(f"This may be incomplete: you may not list the cluster's {', '.join(sorted(forbidden))}.")
    return exit_code(answers)


def exit_code(answers: list[Answer]) -> int:
    codes = {answer.causes[0].code for answer in answers if answer.causes} - {Code.IN_PROGRESS}
    return DOES_NOT_KNOW if Code.UNKNOWN in codes else FOUND_TROUBLE if codes else ALL_IS_WELL


def say_answers(answers: list[Answer], *, is_wide: bool = False) -> None:
    groups = grouped(answers)
    rows = [(*_row([answer]), ", ".join(answer.claims)) for answer in answers] if is_wide else map(_row, groups)
    headings = ("NAMESPACE", "NAME", "STATE", "FOR", "NODE", "CAUSE", *(["CLAIMS"] if is_wide else []))
    say_fitted(headings, rows, wide=is_wide, optional=("NODE", "FOR"))
    for group in groups if is_wide else groups[:_MOST_GROUPS_EXPLAINED]:
        say()
        _say_causes(group)
    if not is_wide and (more := len(groups) - _MOST_GROUPS_EXPLAINED) > 0:
        say()
        say(f"For the other {more} rows, name a pod or give -o wide.")


def _row(group: list[Answer]) -> tuple[str, ...]:
    first, age = group[0], duration(max(answer.seconds for answer in group))
    namespaces, nodes = _first_of(a.namespace for a in group), _first_of(a.node for a in group if a.node)
    name = _name(first) + (f" +{len(group) - 1}" if len(group) > 1 else "")
    return namespaces, name, first.state, age, nodes, ", ".join(cause.code for cause in first.causes)


def _say_causes(group: list[Answer]) -> None:
    first, others = group[0], group[1:]
    say(f"{_name(first)} in {first.namespace}" + (":" if first.causes else " waits for nothing."))
    for cause in first.causes:
        _say_wrapped(cause.detail)
        for line in cause.example.splitlines():
            say(f"    {line}")
        if cause.fix and not cause.example:
            say(f"    $ {cause.fix}")
    if others:
        names = some(a.name if a.namespace == first.namespace else f"{a.namespace}/{a.name}" for a in others)
        _say_wrapped(f"Likewise {names}.")


def _say_wrapped(text: str) -> None:
    width = min(_WIDTH, max(terminal_width() - 2, 0) or _WIDTH)
    for line in textwrap.wrap(printable(text), width, break_long_words=False, break_on_hyphens=False):
        say(f"  {line}")


def _first_of(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return f"{distinct[0]} +{len(distinct) - 1}" if len(distinct) > 1 else "".join(distinct)


def _name(answer: Answer) -> str:
    return f"{answer.kind.lower()}/{answer.name}"
