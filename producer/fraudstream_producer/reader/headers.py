"""Which of the first rows of a text or a sheet is the header, if any is."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fraudstream_producer.layouts import REQUIRED, is_position, key, known_keys
from fraudstream_schemas.errors import BadFile

HEADER_SEARCH_ROWS = 50
DATE = r"\d{1,4}[-/.] ?(\d\d?|[A-Za-z]{3})[-/.] ?\d{2,4}|\d\d? [A-Za-z]{3,9} \d{4}"
_TIME = re.compile(rf"({DATE})([T .,].*)?|1\d{{9}}(\d{{3}})?")
_AMOUNT = re.compile(r"[-+(]?\W?\d[\d.,' ]*[.,]\d+[-)]?")


class Header(NamedTuple):
    """`row` counts from 0. In a table without a header, it is the first row of data."""

    known_names: int
    row: int
    is_data: bool


def find_header(rows: Sequence[Sequence[Any]], columns: Mapping[str, str]) -> Header:
    """The row that is most like a header: by known names, and then by width."""
    known = known_keys(columns)
    names = [{key(str(cell)) for cell in row if cell is not None} - {""} for row in rows]
    widest = max(map(len, names), default=0)

    def judged(at: int) -> Header:
        count = len(names[at] & known)
        is_data = count < len(REQUIRED) and bool(_position(rows[at], _TIME) or _position(rows[at], _AMOUNT))
        return Header(0 if is_data else count, at, is_data)

    # A line of an export's details, such as "Date: 1 May", can hold a known name too.
    wide = [judged(at) for at in range(len(rows)) if 2 * len(names[at]) > widest]
    first_data = next((each.row for each in wide if each.is_data), len(rows))
    # Words below the data are a footer, unless they are known names.
    fit = [each for each in wide if each.row <= first_data or each.known_names or _above_data(each, wide)]
    return max(
        fit, key=lambda each: (each.known_names, not each.is_data, len(names[each.row])), default=Header(0, 0, False)
    )


def header_names(file: str, cells: Sequence[Any], header: Header, columns: Mapping[str, str]) -> list[str]:
    """Empty names for a table without a header, whose fields must be given by position."""
    if not header.is_data:
        return ["" if cell is None else str(cell).strip() for cell in cells]
    if not all(is_position(columns.get(field, "")) for field in REQUIRED):
        time = _position(cells, _TIME)
        amount = _position([None if at == time else cell for at, cell in enumerate(cells, 1)], _AMOUNT)
        raise BadFile(
            f"{file} has no header: row {header.row + 1} holds values, and no row above it names them. Give its "
            f"{len(cells)} columns by position, such as "
            f"--column event_time=#{time or 1} --column amount=#{amount or 2}."
        )
    return [""] * len(cells)


def _above_data(header: Header, wide: Sequence[Header]) -> bool:
    """An export's details can hold dates too, so more data must lie below a header than above it."""
    above = sum(each.is_data and each.row < header.row for each in wide)
    return sum(each.is_data for each in wide) >= 2 * above


def _position(cells: Sequence[Any], pattern: re.Pattern[str]) -> int | None:
    return next((at for at, cell in enumerate(cells, 1) if pattern.fullmatch(str(cell).strip()[:100])), None)
