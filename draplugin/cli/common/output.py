"""How commands print. Names and messages come from the cluster, so they are shown as text and never obeyed."""

import json
import re
import shutil
import sys
import textwrap
from argparse import ArgumentParser
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest

import yaml

from draplugin.logs import printable
from draplugin.ops.text import cut, cut_middle

FORMATS = ("table", "wide", "json", "yaml")
_WIDTH_IN_A_PIPE = 140
# Optional columns are left out before any other gets narrower than this.
_READABLE = 20
_NARROWEST = 7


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


def terminal_width() -> int:
    """0 in a pipe."""
    return shutil.get_terminal_size((0, 0)).columns


def say(line: str = "") -> None:
    print(printable(line), flush=True)


def say_aside(line: str) -> None:
    """For progress and warnings."""
    with suppress(OSError):  # A terminal that has closed must not stop a clean-up, or a switch halfway.
        print(printable(line), file=sys.stderr, flush=True)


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
        print(json.dumps(body, indent=2), flush=True)


@dataclass(frozen=True)
class Text:
    """A cell that can be made narrower."""

    full: str
    lines: Callable[[int], list[str]]
    also_in_a_pipe: bool = False


def say_fitted(
    headings: Sequence[str], rows: Iterable[Sequence[object]], *, wide: bool, optional: Sequence[str] = ()
) -> None:
    """A table that fits the terminal. In a pipe, only the cells made by `listed` are shortened.

    `optional` are the headings of the columns to leave out where there is no room, the least needed first.
    """
    columns = {heading: list(map(_as_text, cells)) for heading, *cells in zip(headings, *rows, strict=True)}
    widths = {heading: max(len(heading), *(len(cell.full) for cell in cells), 0) for heading, cells in columns.items()}
    if (terminal := terminal_width()) and not wide:
        for heading in optional:
            if sum(min(width, _READABLE) + 2 for width in widths.values()) - 2 > terminal:
                widths.pop(heading, None)
        widths = _fitted(widths, list(widths), terminal, _NARROWEST)
    elif not wide:
        lists = [heading for heading, cells in columns.items() if any(cell.also_in_a_pipe for cell in cells)]
        widths = _fitted(widths, lists, _WIDTH_IN_A_PIPE, _READABLE)
    say_table(list(widths), _lines(columns, widths))


def listed(items: Sequence[str], separator: str = ", ") -> Text:
    """Shortened, it has as many items as fit, and the number of the rest."""
    items = list(map(printable, items))
    full = separator.join(items)

    def lines(width: int) -> list[str]:
        shown, rest = items[0], len(items) - 1
        while rest > 1 and len(f"{shown}{separator}{items[-rest]} +{rest - 1}") <= width:
            shown, rest = f"{shown}{separator}{items[-rest]}", rest - 1
        more = f" +{rest}" if rest else ""
        return [cut(shown, width - len(more)) + more]

    return Text(full, lines, also_in_a_pipe=True)


def wrapped(prose: str | None) -> Text:
    """For what has to be read in full."""
    full = printable(prose or "")
    return Text(full, partial(textwrap.wrap, full, break_on_hyphens=False))


def cordon_cell(reason: str | None) -> str | None:
    return "yes" if reason == "" else reason


def _as_text(cell: object) -> Text:
    if isinstance(cell, Text):
        return cell
    full = "" if cell is None else printable(str(cell))
    return Text(full, lambda width: [cut_middle(full, width)])


def _fitted(widths: dict[str, int], flexible: Sequence[str], room: int, narrowest: int) -> dict[str, int]:
    """The flexible columns share the room that the others leave."""
    widths = dict(widths)
    room -= 2 * (len(widths) - 1) + sum(width for heading, width in widths.items() if heading not in flexible)
    for done, heading in enumerate(sorted(flexible, key=widths.__getitem__)):
        widths[heading] = min(widths[heading], max(narrowest, len(heading), room // (len(flexible) - done)))
        room -= widths[heading]
    return widths


def _lines(columns: dict[str, list[Text]], widths: dict[str, int]) -> Iterator[Sequence[str]]:
    for row in zip(*(columns[heading] for heading in widths), strict=True):
        sized = zip(row, widths.values(), strict=True)
        cells = ([cell.full] if len(cell.full) <= width else cell.lines(width) for cell, width in sized)
        yield from zip_longest(*cells, fillvalue=" ")
