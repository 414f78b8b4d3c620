"""Checks an uploaded file against the size limits, reads it, and collects every question that it raises."""

import csv
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa

from fraudstream.console.errors import TooLarge
from fraudstream.console.uploads.choices import Choices, Piece, file_format, merged, pieces
from fraudstream.console.uploads.columns import Column, applicable, describe, first_values, guessed_columns
from fraudstream.offline.input_check import require_inputs
from fraudstream_core.mapping.layouts import ALIASES
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_producer.files.config import FileFormat
from fraudstream_producer.files.formats import open_source
from fraudstream_producer.files.reader import read_file
from fraudstream_producer.stream import Stream
from fraudstream_schemas.errors import BadFile
from fraudstream_schemas.time import wall_clock_ms
from fraudstream_scorer.model.bundle import Bundle

MAX_UPLOAD_BYTES, MAX_UPLOAD_ROWS = 50 * 2**20, 500_000
_MAX_UNPACKED_BYTES = 10 * MAX_UPLOAD_BYTES
_MAX_QUESTIONS = 8
# `read_file` reports these with a better message.
_UNREADABLE = (UnicodeError, OSError, EOFError, pa.ArrowException, csv.Error, zipfile.BadZipFile)


@dataclass
class Reading:
    """How a file was understood. While there are `questions`, the rest supposes the first answer to each."""

    # The configured format with the user's choices.
    format: FileFormat
    questions: list[list[Piece]] = field(default_factory=list)
    columns: list[Column] = field(default_factory=list)
    stream: Stream | None = None

    @property
    def roles(self) -> list[str]:
        """What a column can be read as: a field, or an attribute that is mapped or that a question asks for."""
        asked = (role for question in self.questions for piece in question for role in piece.choices.get("columns", ()))
        return list(dict.fromkeys((*ALIASES, *self.format.columns, *asked)))


def read_upload(
    name: str, content: bytes, configured: FileFormat, choices: Choices, bundle: Bundle, tokens: CardTokens
) -> Reading:
    """Reads the upload for this model. The reader stops at a question, so this supposes an answer and reads again."""
    with _temporary_copy(content) as path:
        reading, supposed = Reading(file_format(configured, choices)), choices
        while len(reading.questions) < _MAX_QUESTIONS:
            try:
                _read(path, name, configured, supposed, tokens, reading)
                assert reading.stream
                require_inputs(reading.stream, bundle)
                break
            except BadFile as error:
                question = pieces(tokens.masked(str(error).replace(str(path), path.name).replace(path.name, name)))
            if question in reading.questions:
                break
            reading.questions.append(question)
            if not (answer := next((piece.choices for piece in question if piece.choices), None)):
                break
            supposed = merged(supposed, answer)
    return reading


def _read(
    path: Path, name: str, configured: FileFormat, choices: Choices, tokens: CardTokens, reading: Reading
) -> None:
    """Fills in the `reading` as far as it gets."""
    config, reading.stream = file_format(configured, choices), None
    with suppress(*_UNREADABLE):
        _require_small(path, config)
        source = open_source(path, config)
        config, values = file_format(applicable(configured, source), choices), first_values(source)
        guessed = guessed_columns(source, values, config)
        config = file_format(config, {"columns": guessed})
        reading.columns = describe(source, values, config, list(guessed), tokens)
    stream = read_file(path, wall_clock_ms(), config=config, tokens=tokens)
    if not len(stream):
        raise BadFile(f"{name} has no usable rows. {' '.join(stream.skipped.reasons[:1])}")
    reading.stream = replace(stream, name=name, notes=[note.replace(path.name, name) for note in stream.notes])


@contextmanager
def _temporary_copy(content: bytes) -> Iterator[Path]:
    with TemporaryDirectory() as folder:
        (path := Path(folder, "uploaded-file")).write_bytes(content)
        yield path


def _require_small(path: Path, config: FileFormat) -> None:
    """Raises `TooLarge` at the first block past a limit, since a small file can unpack to more than the disk holds."""
    rows = size = 0
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as workbook:
            _require_within(0, sum(part.file_size for part in workbook.infolist()))
    for block in open_source(path, config).blocks():
        rows += len(block.rows) + len(block.malformed)
        size += sum(each.nbytes for each in block.columns)
        _require_within(rows, size)


def _require_within(rows: int, size: int) -> None:
    if rows > MAX_UPLOAD_ROWS or size > _MAX_UNPACKED_BYTES:
        raise TooLarge(
            f"The limit is {MAX_UPLOAD_ROWS:,} rows, and {_MAX_UNPACKED_BYTES >> 20} MB once unpacked. "
            "Use `fraudstream score` for this file."
        )
