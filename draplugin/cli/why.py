"""Say why a pod is Pending, not starting or Terminating, for how long, and which command fixes it.

With no pod, list everything that is stuck on a DRA claim, of any driver. It only reads.

It exits with 0 if nothing is stuck, with 3 if something is, with 4 if something is and the cause is not known,
and with 1 if it could not look.

  draplugin why
  draplugin why trainer-0 -n research
  kubectl draplugin why -o json
"""

import textwrap
from argparse import ArgumentParser, Namespace
from dataclasses import asdict, replace

from draplugin.cli.common.diagnostics import (
    ALL_IS_WELL,
    DOES_NOT_KNOW,
    FOUND_TROUBLE,
    add_diagnostic_arguments,
    for_this_cluster,
)
from draplugin.cli.common.options import object_name
from draplugin.cli.common.output import say, say_json, say_table
from draplugin.cluster.api import Api
from draplugin.cluster.kubeconfig import default_namespace
from draplugin.logs import printable
from draplugin.ops.text import duration
from draplugin.ops.why.answers import Answer, Code
from draplugin.ops.why.collect import explain_cluster, explain_pod

_WIDTH = 110


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("pod", nargs="?", type=pod_name, metavar="POD", help="NAME or pod/NAME")
    add_diagnostic_arguments(parser, "default: with a pod, the kubeconfig context's; with none, all")


def pod_name(text: str) -> str:
    kind, _, name = text.partition("/")
    return object_name(name if name and kind in ("po", "pod", "pods") else text)


def run(arguments: Namespace) -> int:
    api = Api(arguments.kubeconfig, arguments.context)
    if arguments.pod:
        namespace = arguments.namespace or default_namespace(arguments.kubeconfig, arguments.context)
        answers, forbidden = explain_pod(api, namespace, arguments.pod)
    else:
        answers, forbidden = explain_cluster(api, arguments.namespace)
    answers = [
        replace(answer, causes=[replace(c, fix=for_this_cluster(c.fix, arguments)) for c in answer.causes])
        for answer in answers
    ]
    if arguments.output == "json":
        say_json({"items": list(map(asdict, answers)), "forbidden": sorted(forbidden)})
        return exit_code(answers)
    if answers:
        say_answers(answers)
    else:
        say("Nothing is stuck on a DRA claim" + (f" in {arguments.namespace}." if arguments.namespace else "."))
    if forbidden:
        say()
        say(f"This may be incomplete: you may not list the cluster's {', '.join(sorted(forbidden))}.")
    return exit_code(answers)


def exit_code(answers: list[Answer]) -> int:
    codes = {answer.causes[0].code for answer in answers if answer.causes} - {Code.IN_PROGRESS}
    return DOES_NOT_KNOW if Code.UNKNOWN in codes else FOUND_TROUBLE if codes else ALL_IS_WELL


def say_answers(answers: list[Answer]) -> None:
    say_table(
        ("NAMESPACE", "NAME", "STATE", "FOR", "NODE", "CAUSE"),
        (
            (a.namespace, _name(a), a.state, duration(a.seconds), a.node, ", ".join(c.code for c in a.causes))
            for a in answers
        ),
    )
    for answer in answers:
        say()
        say(f"{_name(answer)} in {answer.namespace}" + (":" if answer.causes else " waits for nothing."))
        for cause in answer.causes:
            for line in textwrap.wrap(printable(cause.detail), _WIDTH, break_long_words=False, break_on_hyphens=False):
                say(f"  {line}")
            if cause.fix:
                say(f"    $ {cause.fix}")


def _name(answer: Answer) -> str:
    return f"{answer.kind.lower()}/{answer.name}"
