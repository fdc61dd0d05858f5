"""Runs the commands that only look, as an operator would."""

import json

from tests.waiting import eventually


def ask(cluster, *arguments):
    """The exit code, and the JSON."""
    status, output = cluster.attempt("draplugin", *arguments, "-o", "json")
    assert "{\n" in output, output
    return status, json.loads(output[output.index("{\n") :])  # Progress may come first.


def stuck(cluster, expected):
    """Wait until `why` lists just these pods or claims, each with these causes, and return its answers by name."""
    expected = {name: codes.split() for name, codes in expected.items()}
    answers = {}

    def agrees():
        answers.clear()
        answers.update({item["name"]: item for item in ask(cluster, "why")[1]["items"]})
        return {name: [cause["code"] for cause in item["causes"]] for name, item in answers.items()} == expected

    try:
        eventually(agrees, f"why to say {expected}", interval=1)
    except AssertionError:
        print(json.dumps(answers, indent=1))
        raise
    return answers


def detail(answers, pod):
    return answers[pod.name]["causes"][0]["detail"]


def fix(answers, pod):
    return answers[pod.name]["causes"][0]["fix"]


def checks(cluster, *flags):
    """The exit code of `doctor`, and its checks by name. With one node, each has one conclusion."""
    status, body = ask(cluster, "doctor", *flags)
    return status, {check["name"]: check for check in body["checks"]}


def with_result(found, result):
    return {name for name, check in found.items() if check["result"] == result}
