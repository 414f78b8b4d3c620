"""Small files for the reader's tests."""

from pathlib import Path

from fraudstream_producer.files.config import FileFormat
from fraudstream_producer.files.reader import read_file
from tests.support.rows import NOW_MS


def read(content, name="file.csv", use_labels=True, **form):
    """Saves the text or bytes in the test's own folder, and reads them."""
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_file(Path(name), NOW_MS, use_labels, FileFormat(**form))


def rows_of(stream):
    return stream.whole().to_pylist()


def values_of(stream, field):
    return stream.whole()[field].to_pylist()


def with_column(header, *cells, separator=","):
    """A clean file of one row for each cell, in which the named column holds the cells."""
    rows = [
        {"transaction_id": f"t{row}", "event_time": f"2024-01-01T00:00:{row:02}Z", "amount": "5", "card_id": "c"}
        | {header: f'"{cell}"'}
        for row, cell in enumerate(cells)
    ]
    if header == "Time":
        rows = [{name: cell for name, cell in row.items() if name != "event_time"} for row in rows]
    return "".join(separator.join(line) + "\n" for line in [rows[0], *(row.values() for row in rows)])
