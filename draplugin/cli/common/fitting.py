"""Tables whose lists and free text are shortened to fit the terminal."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from draplugin.cli.common.output import say_table
from draplugin.logs import printable

_WIDTH_IN_A_PIPE = 140
_NARROWEST_TEXT = 20


@dataclass(frozen=True)
class Text:
    """A cell that can be shortened."""

    full: str
    shortened: Callable[[int], str]


Cell = str | int | Text | None


def say_fitted(headings: Sequence[str], rows: Sequence[Sequence[Cell]], *, wide: bool) -> None:
    if wide or not rows:
        say_table(headings, (list(map(_full, row)) for row in rows))
    else:
        widths = _fitted(headings, rows)
        say_table(headings, (list(map(_shortened, row, widths)) for row in rows))


def listed(items: Sequence[str], separator: str, shorten: Callable[[str, int], str]) -> Text:
    """Shortened, it has as many items as fit, and the number of the rest."""
    items = list(map(printable, items))
    full = separator.join(items)

    def shortened(width: int) -> str:
        if len(full) <= width:
            return full
        shown, rest = items[0], len(items) - 1
        while rest > 1 and len(f"{shown}{separator}{items[-rest]} +{rest - 1}") <= width:
            shown, rest = f"{shown}{separator}{items[-rest]}", rest - 1
        more = f" +{rest}" if rest else ""
        return shorten(shown, width - len(more)) + more

    return Text(full, shortened)


def _fitted(headings: Sequence[str], rows: Sequence[Sequence[Cell]]) -> list[int]:
    """Each column's width. Those with Text share the room that the others leave."""
    widths = [max(len(_full(cell)) for cell in column) for column in zip(headings, *rows, strict=True)]
    texts = sorted((at for at, cell in enumerate(rows[0]) if isinstance(cell, Text)), key=widths.__getitem__)
    room = shutil.get_terminal_size((_WIDTH_IN_A_PIPE, 0)).columns - 2 * (len(widths) - 1)
    room -= sum(width for at, width in enumerate(widths) if at not in texts)
    for done, at in enumerate(texts):
        widths[at] = min(widths[at], max(_NARROWEST_TEXT, room // (len(texts) - done)))
        room -= widths[at]
    return widths


def _full(cell: Cell) -> str:
    return cell.full if isinstance(cell, Text) else "" if cell is None else str(cell)


def _shortened(cell: Cell, width: int) -> str:
    return cell.shortened(width) if isinstance(cell, Text) else _full(cell)
