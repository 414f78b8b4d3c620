"""A stray quote joins rows into one cell, and the count of cells can still be right."""

import re

import numpy as np
import pyarrow.compute as pc

from fraudstream_producer.reader.cells import matches
from fraudstream_producer.reader.headers import DATE
from fraudstream_producer.reader.source import Block
from fraudstream_schemas.columns import numbers
from fraudstream_schemas.errors import BadFile


def open_quote(file: str, row: int) -> BadFile:
    """Never skipped as one bad row, since it has swallowed the rows below it."""
    return BadFile(
        f"{file}, row {row:,}: a quote in it is never closed, so the next row runs into it. "
        'Close the quote, or double one that belongs to the text, as in "27"" screen".'
    )


def refuse_swallowed_rows(file: str, block: Block, separator: str, fewest_cells: int) -> None:
    """A cell of several lines is taken for rows if it has a row's separators, and a date or two numbers."""
    edge = rf'["\s]*(^|$|[{re.escape(separator)}\r\n])["\s]*'
    number = r"[^\w\s]{0,2}\d[\d.,]*\W?"
    values = rf"(?s){DATE}|{edge}{number}({edge}.*)?{edge}{number}{edge}"
    swallowing = np.zeros(len(block.rows), bool)
    for column in block.columns:
        # A look at the bytes spares most columns the patterns.
        if np.frombuffer(column.buffers()[2] or b"", np.uint8).min(initial=255) <= ord("\r"):
            wide = numbers(pc.count_substring(column, separator).fill_null(0)) >= fewest_cells - 1
            swallowing |= wide & matches(column, r"[\r\n]") & matches(column, values)
    if swallowing.any():
        raise open_quote(file, int(block.rows[np.argmax(swallowing)]))
