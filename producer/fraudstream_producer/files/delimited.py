"""Reads CSV: text with commas, semicolons, tabs or bars between its cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fraudstream_core.mapping.cells import raw_bytes
from fraudstream_core.mapping.layouts import Layout, match_columns
from fraudstream_core.mapping.source import MAX_LINE_LENGTH, Block, Source, bounded_lines, chunks
from fraudstream_producer.files.config import FileFormat
from fraudstream_producer.files.headers import DATE, HEADER_SEARCH_ROWS, find_header, header_names
from fraudstream_schemas.columns import matches, to_numpy
from fraudstream_schemas.errors import BadFile

if TYPE_CHECKING:
    from _csv import Reader

# Among equals the comma comes last, as it may be a decimal mark.
_SEPARATORS = ";\t|,"
_BLOCK_BYTES = MAX_LINE_LENGTH


def delimited_source(
    name: str,
    head: str,
    open_bytes: Callable[[], pa.NativeFile],
    open_text: Callable[[], io.TextIOWrapper],
    config: FileFormat,
) -> Source:
    """Finds the separator and the header in `head`, the start of the file, and returns the table."""
    lines = list(islice(io.StringIO(head, newline=""), HEADER_SEARCH_ROWS))
    tables = {each: [next(_split([line], each)) for line in lines] for each in _SEPARATORS}
    found = {each: find_header(rows, config.columns) for each, rows in tables.items()}
    separator = max(found, key=lambda each: (found[each].known_names, _regularity(tables[each])))
    header, rows = found[separator], _split(lines[found[separator].row :], separator)
    top = next(rows)
    if not header.is_data and any(re.search(r"[\r\n].*\d", cell) and separator in cell for cell in top):
        raise _open_quote_error(name, header.row + 1)
    skip = header.row + (0 if header.is_data else rows.line_num)
    headers, sample = header_names(name, top, header, config.columns), list(rows)
    if header.is_data:
        sample = [top, *sample]
        headers = [""] * Counter(len(row) for row in sample if any(row)).most_common(1)[0][0]
    # Some exports end every row with a separator, but not the header.
    if sample and sample[0][len(headers) :] == [""]:
        headers.append("")
    layout = match_columns(name, headers, config.columns, config.ignore, required=())
    fewest, time = _fewest_cells(layout, len(headers), sample), layout.fields.get("event_time", 0)
    is_dated = any(re.match(DATE, row[time]) for row in sample if len(row) > time)
    text = _Splitter(name, separator, skip, len(headers), fewest)
    # Arrow takes a quote after a space as part of the cell.
    spaced = f'{separator} "' in head and f"{separator} " in lines[header.row]

    def split() -> Iterator[Block]:
        rest = text.skip + 1 if spaced else (yield from text.arrow_blocks(open_bytes, config.encoding))
        if rest:
            yield from text.python_blocks(open_text, rest)

    def blocks() -> Iterator[Block]:
        for block in split():
            _reject_swallowed_rows(name, block, separator, fewest, is_dated)
            yield block

    return Source(name, headers, blocks, point_is_usual=separator == ",")


def _split(lines: Iterator[str] | list[str], separator: str, strict: bool = False) -> "Reader":
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _regularity(rows: list[list[str]]) -> int:
    """Counts the separators in the rows of the commonest width, which is highest for the true separator."""
    return max(((width - 1) * count for width, count in Counter(map(len, rows)).items()), default=0)


def _fewest_cells(layout: Layout, width: int, sample: list[list[str]]) -> int:
    """Returns how many cells a row must have, since some exports leave out a row's last cells where they are empty.

    A row that lacks a field which others have, or a number which half of them have, may have lost any cell, so that the
    rest are misplaced.
    """
    longest = max(map(len, sample), default=0)
    fields = {at for at in layout.indices if at < longest}
    numeric = Counter(at for row in sample for at, cell in enumerate(row) if re.fullmatch(r"-?\d[\d.,]*", cell))
    usual = {at for at, count in numeric.items() if 2 * count >= len(sample)}
    required = (at for at in fields | usual if at != layout.fields.get("credit"))
    return min(max([layout.fields.get("amount", 0), *required]) + 1, width)


@dataclass(frozen=True)
class _Splitter:
    """Splits the rows below the header into cells: with Arrow while it can, and then with Python's `csv`."""

    name: str
    separator: str
    skip: int
    width: int
    fewest_cells: int

    def arrow_blocks(
        self, open_bytes: Callable[[], pa.NativeFile], encoding: str
    ) -> Generator[Block, None, int | None]:
        """Yields blocks until a row is short, long or oddly quoted, and then returns the first unread row's number."""
        skipped: dict[int, str | None] = {}

        def on_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
            if not row.text.strip(f'{self.separator}" \t'):
                skipped[row.number] = None
            elif self.fewest_cells <= row.actual_columns < self.width or re.search(r"[\r\n]", row.text.rstrip()):
                return "error"
            else:
                skipped[row.number] = self._wrong_width(row.actual_columns)
            return "skip"

        def malformed_before(end: float) -> list[tuple[int, str]]:
            return [(row, why) for row in list(skipped) if row < end and (why := skipped.pop(row))]

        names, first = list(map(str, range(self.width))), self.skip + 1
        options = (
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=_BLOCK_BYTES, skip_rows=self.skip, column_names=names, encoding=encoding
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_invalid_row,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
            ),
        )
        try:
            with open_bytes() as stream:
                for batch in pyarrow.csv.open_csv(stream, *options):
                    rows = np.arange(first, first + len(batch) + len(skipped))
                    rows = rows[~np.isin(rows, list(skipped))][: len(batch)]
                    first = int(rows[-1]) + 1 if len(rows) else first
                    yield Block(batch.columns, rows, malformed_before(first))
        except pa.ArrowInvalid as error:
            if "invalid UTF8" in str(error):
                raise UnicodeError(str(error)) from error
            return first
        yield Block([pa.array([], pa.string())] * self.width, np.empty(0, int), malformed_before(np.inf))
        return None

    def python_blocks(self, open_text: Callable[[], io.TextIOWrapper], first: int) -> Iterator[Block]:
        with open_text() as text:
            for chunk in chunks(each for each in self._rows(text) if each[0] >= first):
                whole = {row: cells for row, cells in chunk if len(cells) == self.width}
                broken = ((row, cells) for row, cells in chunk if row not in whole and any(cells))
                malformed = [(row, self._wrong_width(len(cells))) for row, cells in broken]
                columns = [[cells[at] or None for cells in whole.values()] for at in range(self.width)]
                yield Block([pa.array(each, pa.string()) for each in columns], np.array(list(whole), int), malformed)

    def _rows(self, text: io.TextIOWrapper) -> Iterator[tuple[int, list[str]]]:
        """Yields each row's number and cells, with empty ones for those that the export left out."""
        lines: list[str] = []

        def recorded() -> Iterator[str]:
            for line in islice(bounded_lines(self.name, text), self.skip, None):
                lines.append(line)
                yield line

        row, any_short = self.skip, False
        try:
            for row, cells in enumerate(_split(recorded(), self.separator), self.skip + 1):
                # A last line without an end may have been cut off.
                ended = any_short or lines[-1][-1] in "\r\n"
                if self.fewest_cells <= len(cells) < self.width and ended and self._is_well_quoted(lines):
                    cells += [""] * (self.width - len(cells))
                    any_short = True
                if len(cells) != self.width and len(lines) > 1 and not self._is_footnote(lines):
                    raise _open_quote_error(self.name, row)
                lines.clear()
                yield row, cells
        except csv.Error as error:
            if len(lines) > 1:
                raise _open_quote_error(self.name, row + 1) from error
            limit = f"{csv.field_size_limit():,} characters"
            raise BadFile(f"{self.name}, row {row + 1:,}: a cell is longer than the limit of {limit}") from error

    def _is_footnote(self, lines: list[str]) -> bool:
        """Whether a row of several lines, such as a statement's footer, can hide no other row."""
        wide = (line for line in lines[1:] if line.count(self.separator) >= self.fewest_cells - 1)
        return self._is_well_quoted(lines) and not any(re.search(r"\d", line) for line in wide)

    def _is_well_quoted(self, lines: list[str]) -> bool:
        try:
            return not any('"' in line for line in lines) or bool(next(_split(lines, self.separator, strict=True)))
        except csv.Error:
            return False

    def _wrong_width(self, cells: int) -> str:
        return f"it has {cells} cell{'s' * (cells != 1)}, and the header has {self.width}"


def _open_quote_error(file: str, row: int) -> BadFile:
    """Returns the error for an unclosed quote. It cannot be skipped as one bad row, since it swallows others."""
    return BadFile(
        f"{file}, row {row:,}: a quote in it is never closed, so the next row runs into it. "
        'Close the quote, or double one that belongs to the text, as in "27"" screen".'
    )


def _reject_swallowed_rows(file: str, block: Block, separator: str, fewest_cells: int, is_dated: bool) -> None:
    """Raises if a stray quote has joined rows into one cell, which can leave the count of cells right.

    A cell of several lines is taken for rows if it has a row's separators, and a row's kinds of value: a date where the
    file's times are dates, and else numbers.
    """
    edge = rf'["\s]*(^|$|[{re.escape(separator)}\r\n])["\s]*'
    number = r"([A-Z]{3} ?|[^\w\s]{0,2})\d[\d.,]*(\W?| ?[A-Z]{2,3})"
    beside_a_number = rf'{DATE}|\d:\d\d|\d[.,]\d\d|"'
    two_numbers = rf"(?s){edge}{number}({edge}.*)?{edge}{number}{edge}"
    swallowing = np.zeros(len(block.rows), bool)
    for index, column in enumerate(block.columns):
        if raw_bytes(column).min(initial=255) <= ord("\r"):
            # After a line break, the cells of a row that come before this one would follow.
            parts = column, pc.replace_substring_regex(column, r"^[^\r\n]*", "", max_replacements=1)
            whole, below = (to_numpy(pc.count_substring(each, separator).fill_null(0)) for each in parts)
            wide = (whole >= fewest_cells - 1) & (below >= min(index, fewest_cells - 1))
            if (ambiguous := wide & matches(column, r"[\r\n]")).any():
                swallowing |= ambiguous & matches(column, f"{edge}({DATE})")
                if not is_dated:
                    one = matches(column, f"{edge}{number}{edge}") & matches(column, beside_a_number)
                    swallowing |= ambiguous & (one | matches(column, two_numbers))
    if swallowing.any():
        raise _open_quote_error(file, int(block.rows[np.argmax(swallowing)]))
