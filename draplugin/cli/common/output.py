"""How commands print. Names and messages come from the cluster, so they are shown as text and never obeyed."""

import json
from argparse import ArgumentParser
from collections.abc import Iterable, Sequence

from draplugin.logs import printable


def add_output_argument(parser: ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=str.lower, choices=("table", "json"), default="table")


def say(line: str = "") -> None:
    print(printable(line), flush=True)


def say_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = ([printable("-" if cell in (None, "") else str(cell)) for cell in row] for row in rows)
    table = [list(headings), *cells]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        say("  ".join(map(str.ljust, line, widths)).rstrip())


def say_json(body: object) -> None:
    print(json.dumps(body, indent=2), flush=True)
