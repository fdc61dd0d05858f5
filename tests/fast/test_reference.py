"""The docs say what the code does."""

import argparse
import json
import re
from pathlib import Path

import pytest
import yaml

from draplugin.cli import COMMANDS, serve, shim

REPO = Path(__file__).parents[2]


def rows(section):
    text = (REPO / "docs/reference.md").read_text().partition(f"\n## {section}\n")[2].partition("\n## ")[0]
    cells = ([cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("| `"))
    return {first.strip("`"): second.replace("`", "") for first, second, *_ in cells}


def flags(command):
    command.add_arguments(parser := argparse.ArgumentParser(add_help=False))
    return {action.option_strings[0]: action.default or "" for action in parser._actions}


def test_the_reference_has_every_command():
    assert rows("Commands").keys() == COMMANDS.keys()


def test_the_reference_has_every_flag_with_its_default():
    assert rows("Flags") == flags(serve)
    assert list(rows("Flags"))[: len(flags(shim))] == list(flags(shim))


def test_the_reference_has_every_value_with_its_default():
    documented = rows("Values")

    def flattened(values, prefix=""):
        for key, value in values.items():
            if prefix + key in documented or not (value and isinstance(value, dict)):
                yield prefix + key, json.dumps(value)
            else:
                yield from flattened(value, f"{prefix}{key}.")

    assert documented == dict(flattened(yaml.safe_load((REPO / "charts/draplugin/values.yaml").read_text())))


@pytest.mark.parametrize("page", [*REPO.glob("*.md"), *REPO.glob("docs/*.md")], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def exists(link):
        name, _, anchor = link.partition("#")
        if not (target := page.parent / name if name else page).exists():
            return False
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        return not anchor or anchor in (re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings)

    assert [link for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()) if not exists(link)] == []
