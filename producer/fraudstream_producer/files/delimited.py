"""Text with commas, semicolons, tabs or bars between its cells."""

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
import pyarrow.csv

from fraudstream_core.mapping.layouts import Layout, lay_out
from fraudstream_core.mapping.source import MAX_LINE_LENGTH, Block, Source, chunks, lines_of
from fraudstream_producer.files.config import FileFormat
from fraudstream_producer.files.headers import DATE, HEADER_SEARCH_ROWS, find_header, header_names
from fraudstream_producer.files.quotes import open_quote, refuse_swallowed_rows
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
    form: FileFormat,
) -> Source:
    lines = list(islice(io.StringIO(head, newline=""), HEADER_SEARCH_ROWS))
    tables = {each: [next(_split([line], each)) for line in lines] for each in _SEPARATORS}
    found = {each: find_header(rows, form.columns) for each, rows in tables.items()}
    separator = max(found, key=lambda each: (found[each].known_names, _regularity(tables[each])))
    header, rows = found[separator], _split(lines[found[separator].row :], separator)
    top = next(rows)
    if not header.is_data and any(re.search(r"[\r\n].*\d", cell) and separator in cell for cell in top):
        raise open_quote(name, header.row + 1)
    skip = header.row + (0 if header.is_data else rows.line_num)
    headers, sample = header_names(name, top, header, form.columns), list(rows)
    if header.is_data:
        sample = [top, *sample]
        headers = [""] * Counter(len(row) for row in sample if any(row)).most_common(1)[0][0]
    # Some exports end every row with a separator, but not the header.
    if sample and sample[0][len(headers) :] == [""]:
        headers.append("")
    layout = lay_out(name, headers, form.columns, form.ignore, required=())
    fewest, time = _fewest_cells(layout, len(headers), sample), layout.fields.get("event_time", 0)
    is_dated = any(re.match(DATE, row[time]) for row in sample if len(row) > time)
    text = _Text(name, separator, skip, len(headers), fewest)
    # Arrow takes a quote after a space as part of the cell.
    spaced = f'{separator} "' in head and f"{separator} " in lines[header.row]

    def split() -> Iterator[Block]:
        rest = text.skip + 1 if spaced else (yield from text.arrow_blocks(open_bytes, form.encoding))
        if rest:
            yield from text.python_blocks(open_text, rest)

    def blocks() -> Iterator[Block]:
        for block in split():
            refuse_swallowed_rows(name, block, separator, fewest, is_dated)
            yield block

    return Source(name, headers, blocks, point_is_usual=separator == ",")


def _split(lines: Iterator[str] | list[str], separator: str, strict: bool = False) -> "Reader":
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _regularity(rows: list[list[str]]) -> int:
    """How many separators stand in rows of one width."""
    return max(((width - 1) * count for width, count in Counter(map(len, rows)).items()), default=0)


def _fewest_cells(layout: Layout, width: int, sample: list[list[str]]) -> int:
    """Some exports leave out a row's last cells where they are empty.

    A row that lacks a field which others have, or a number which half of them have, may have lost any cell, so that
    the rest are misplaced.
    """
    longest = max(map(len, sample), default=0)
    fields = {at for at in layout.places if at < longest}
    numeric = Counter(at for row in sample for at, cell in enumerate(row) if re.fullmatch(r"-?\d[\d.,]*", cell))
    usual = {at for at, count in numeric.items() if 2 * count >= len(sample)}
    vital = (at for at in fields | usual if at != layout.fields.get("credit"))
    return min(max([layout.fields.get("amount", 0), *vital]) + 1, width)


@dataclass(frozen=True)
class _Text:
    name: str
    separator: str
    skip: int
    width: int
    fewest_cells: int

    def arrow_blocks(
        self, open_bytes: Callable[[], pa.NativeFile], encoding: str
    ) -> Generator[Block, None, int | None]:
        """Much the faster way. It stops at a row that is short, long or oddly quoted, and returns the first unread."""
        skipped: dict[int, str | None] = {}

        def note(row: pyarrow.csv.InvalidRow) -> str:
            if not row.text.strip(f'{self.separator}" \t'):
                skipped[row.number] = None
            elif self.fewest_cells <= row.actual_columns < self.width or re.search(r"[\r\n]", row.text.rstrip()):
                return "error"
            else:
                skipped[row.number] = self._torn(row.actual_columns)
            return "skip"

        def torn_before(end: float) -> list[tuple[int, str]]:
            return [(row, why) for row in list(skipped) if row < end and (why := skipped.pop(row))]

        names, first = list(map(str, range(self.width))), self.skip + 1
        options = (
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=_BLOCK_BYTES, skip_rows=self.skip, column_names=names, encoding=encoding
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=note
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
                    yield Block(batch.columns, rows, torn_before(first))
        except pa.ArrowInvalid as error:
            if "invalid UTF8" in str(error):
                raise UnicodeError(str(error)) from error
            return first
        yield Block([pa.array([], pa.string())] * self.width, np.empty(0, int), torn_before(np.inf))
        return None

    def python_blocks(self, open_text: Callable[[], io.TextIOWrapper], first: int) -> Iterator[Block]:
        with open_text() as text:
            for chunk in chunks(each for each in self._rows(text) if each[0] >= first):
                whole = {row: cells for row, cells in chunk if len(cells) == self.width}
                torn = [(row, self._torn(len(cells))) for row, cells in chunk if row not in whole and any(cells)]
                columns = [[cells[at] or None for cells in whole.values()] for at in range(self.width)]
                yield Block([pa.array(each, pa.string()) for each in columns], np.array(list(whole), int), torn)

    def _rows(self, text: io.TextIOWrapper) -> Iterator[tuple[int, list[str]]]:
        """Each row's number and cells, with empty ones for those that the export left out."""
        lines: list[str] = []

        def noted() -> Iterator[str]:
            for line in islice(lines_of(self.name, text), self.skip, None):
                lines.append(line)
                yield line

        row, any_short = self.skip, False
        try:
            for row, cells in enumerate(_split(noted(), self.separator), self.skip + 1):
                # A last line without an end may have been cut off.
                ended = any_short or lines[-1][-1] in "\r\n"
                if self.fewest_cells <= len(cells) < self.width and ended and self._is_well_quoted(lines):
                    cells += [""] * (self.width - len(cells))
                    any_short = True
                if len(cells) != self.width and len(lines) > 1 and not self._is_one_note(lines):
                    raise open_quote(self.name, row)
                lines.clear()
                yield row, cells
        except csv.Error as error:
            if len(lines) > 1:
                raise open_quote(self.name, row + 1) from error
            limit = f"{csv.field_size_limit():,} characters"
            raise BadFile(f"{self.name}, row {row + 1:,}: a cell is longer than the limit of {limit}") from error

    def _is_one_note(self, lines: list[str]) -> bool:
        """Whether a row of several lines, such as a statement's footer, can hide no other row."""
        wide = (line for line in lines[1:] if line.count(self.separator) >= self.fewest_cells - 1)
        return self._is_well_quoted(lines) and not any(re.search(r"\d", line) for line in wide)

    def _is_well_quoted(self, lines: list[str]) -> bool:
        try:
            return not any('"' in line for line in lines) or bool(next(_split(lines, self.separator, strict=True)))
        except csv.Error:
            return False

    def _torn(self, cells: int) -> str:
        return f"it has {cells} cell{'s' * (cells != 1)}, and the header has {self.width}"
