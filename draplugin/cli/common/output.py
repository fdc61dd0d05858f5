"""How commands print. Names and messages come from the cluster, so they are shown as text and never obeyed."""

import json
import re
from argparse import ArgumentParser
from collections.abc import Iterable, Sequence

import yaml

from draplugin.logs import printable

FORMATS = ("table", "wide", "json", "yaml")


class _Dumper(yaml.CSafeDumper):
    """Also quotes the strings that Go's and YAML 1.2's parsers would read as booleans or numbers, such as y and 1e3."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile(r"[yYnN]$"), list("yYnN"))
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(0o[0-7]+|[\d._]+([eE][-+]?\d+)?)$"), list("-+.0123456789")
)


def add_output_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        type=lambda text: text.strip().lower(),
        choices=FORMATS,
        default="table",
        help="wide is a table with nothing left out (default: table)",
    )


def is_for_program(output: str) -> bool:
    """If so, print with `say_body`, and put nothing else on standard output."""
    return output in ("json", "yaml")


def say(line: str = "") -> None:
    print(printable(line), flush=True)


def say_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = ([printable("-" if cell in (None, "") else str(cell)) for cell in row] for row in rows)
    table = [list(headings), *cells]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        say("  ".join(map(str.ljust, line, widths)).rstrip())


def say_body(output: str, body: object) -> None:
    """The same data as JSON or as YAML."""
    if output == "yaml":
        plain = json.loads(json.dumps(body))  # YAML would otherwise name the classes of enums and tuples.
        print(yaml.dump(plain, Dumper=_Dumper, sort_keys=False), end="", flush=True)
    else:
        say_json(body)


def say_json(body: object) -> None:
    print(json.dumps(body, indent=2), flush=True)
