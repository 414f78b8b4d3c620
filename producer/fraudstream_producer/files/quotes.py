"""A stray quote joins rows into one cell, and the count of cells can still be right."""

import re

import numpy as np
import pyarrow.compute as pc

from fraudstream_core.mapping.cells import matches
from fraudstream_core.mapping.source import Block
from fraudstream_producer.files.headers import DATE
from fraudstream_schemas.columns import to_numpy
from fraudstream_schemas.errors import BadFile


def open_quote(file: str, row: int) -> BadFile:
    """Never skipped as one bad row, since it has swallowed the rows below it."""
    return BadFile(
        f"{file}, row {row:,}: a quote in it is never closed, so the next row runs into it. "
        'Close the quote, or double one that belongs to the text, as in "27"" screen".'
    )


def refuse_swallowed_rows(file: str, block: Block, separator: str, fewest_cells: int, is_dated: bool) -> None:
    """A cell of several lines is taken for rows if it has a row's separators, and a row's kinds of value.

    Where the file's times are dates, a swallowed row has one. Elsewhere its time and its amount are numbers.
    """
    edge = rf'["\s]*(^|$|[{re.escape(separator)}\r\n])["\s]*'
    number = r"([A-Z]{3} ?|[^\w\s]{0,2})\d[\d.,]*(\W?| ?[A-Z]{2,3})"
    beside_a_number = rf'{DATE}|\d:\d\d|\d[.,]\d\d|"'
    two_numbers = rf"(?s){edge}{number}({edge}.*)?{edge}{number}{edge}"
    swallowing = np.zeros(len(block.rows), bool)
    for place, column in enumerate(block.columns):
        # A look at the bytes spares most columns the patterns.
        if np.frombuffer(column.buffers()[2] or b"", np.uint8).min(initial=255) <= ord("\r"):
            # After a line break, the cells of a row that come before this one would follow.
            parts = column, pc.replace_substring_regex(column, r"^[^\r\n]*", "", max_replacements=1)
            whole, below = (to_numpy(pc.count_substring(each, separator).fill_null(0)) for each in parts)
            wide = (whole >= fewest_cells - 1) & (below >= min(place, fewest_cells - 1))
            if (doubtful := wide & matches(column, r"[\r\n]")).any():
                swallowing |= doubtful & matches(column, f"{edge}({DATE})")
                if not is_dated:
                    one = matches(column, f"{edge}{number}{edge}") & matches(column, beside_a_number)
                    swallowing |= doubtful & (one | matches(column, two_numbers))
    if swallowing.any():
        raise open_quote(file, int(block.rows[np.argmax(swallowing)]))
