"""Formats values and tables as plain text that fits a terminal."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from fraudstream.operations.printable import printable

_GAP = 2


def format_value(value: Any) -> str:
    """Returns the value as a person would read it, with its control characters escaped."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, Mapping):
        return "\n".join(f"{format_value(name)}: {format_value(item)}" for name, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(format_value, value))
    return "-" if value is None else printable(str(value)).removesuffix("T00:00:00Z")


def labelled(rows: Iterable[Sequence[RenderableType]], label_style: str = "bold") -> Table:
    """Returns a grid of labels with a text beside each. A long text wraps within its column."""
    grid = Table.grid(Column(style=label_style, overflow="fold"), Column(overflow="fold"), padding=(0, _GAP))
    for row in rows:
        grid.add_row(*row)
    return grid


def table(rows: Sequence[Any], width: int) -> Group:
    """Returns a table of mappings or structs, with a line for each and no cell broken.

    Where it is wider than `width`, the headings wrap. Then the widest columns move to lines below their row.
    """
    import msgspec

    plain = msgspec.to_builtins(rows)
    columns = {
        printable(name).replace("_", " "): [format_value(row[name]) for row in plain]
        for name in plain[0]
        if name != "format"
    }
    widths = _column_widths(columns, width)

    def line(cells: Iterable[str], style: str = "") -> Text:
        return Text((" " * _GAP).join(map(set_cell_size, cells, widths.values())).rstrip(), style)

    def lines() -> Iterator[RenderableType]:
        for words in zip_longest(*(textwrap.wrap(name, size) for name, size in widths.items()), fillvalue=""):
            yield line(words, "bold")
        for index in range(len(plain)):
            yield line(columns[name][index] for name in widths)
            below = [(f"  {name}", cells[index]) for name, cells in columns.items() if name not in widths]
            if below := [(name, cell) for name, cell in below if cell]:
                yield labelled(below, "dim")

    return Group(*lines())


def _column_widths(columns: Mapping[str, list[str]], width: int) -> dict[str, int]:
    """Returns the width of each column that stays in the table. The first always stays."""

    def fits(widths: dict[str, int]) -> bool:
        return sum(widths.values()) + _GAP * (len(widths) - 1) <= width

    narrowest = {
        name: max(width if "\n" in cell else cell_len(cell) for cell in (*cells, *name.split()))
        for name, cells in columns.items()
    }
    while len(narrowest) > 1 and not fits(narrowest):
        del narrowest[max(list(narrowest)[1:], key=narrowest.__getitem__)]
    whole_headings = {name: max(size, cell_len(name)) for name, size in narrowest.items()}
    return whole_headings if fits(whole_headings) else narrowest
