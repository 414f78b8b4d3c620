"""Checks an uploaded file against the size limits, and reads it."""

import csv
import shutil
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

import pyarrow as pa
from pydantic import ValidationError

from fraudstream.console.errors import RequestError, TooLarge
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_producer.files.config import FileFormat
from fraudstream_producer.files.formats import open_source
from fraudstream_producer.files.reader import read_file
from fraudstream_producer.stream import Stream
from fraudstream_schemas.errors import BadFile
from fraudstream_schemas.time import wall_clock_ms

MAX_UPLOAD_BYTES, MAX_UPLOAD_ROWS = 50 * 2**20, 500_000
_MAX_UNPACKED_BYTES = 10 * MAX_UPLOAD_BYTES


def file_format_with(defaults: FileFormat, chosen: Mapping[str, str]) -> FileFormat:
    """Returns the configured file format, overridden by the options chosen in the upload form."""
    given: dict[str, object] = {name: value for name, value in chosen.items() if value}
    if "columns" in given:
        pairs = (pair.partition("=") for pair in chosen["columns"].split(","))
        given["columns"] = defaults.columns | {field.strip(): name.strip() for field, _, name in pairs}
    if "credit_marks" in given:
        given["credit_marks"] = [mark.strip() for mark in chosen["credit_marks"].split(",")]
    try:
        return FileFormat.model_validate(defaults.model_dump() | given)
    except ValidationError as error:
        first = error.errors()[0]
        raise RequestError(f"{first['loc'][0]}: {first['msg'].removeprefix('Value error, ')}") from error


def read_upload(name: str, content: BinaryIO, file_format: FileFormat, tokens: CardTokens) -> Stream:
    """Reads the upload from a temporary copy. Its `name` is used in messages, and never in a path."""
    with TemporaryDirectory() as folder:
        with (path := Path(folder, "uploaded-file")).open("wb") as copy:
            shutil.copyfileobj(content, copy)
        try:
            _require_small(path, file_format)
            stream = read_file(path, wall_clock_ms(), config=file_format, tokens=tokens)
        except BadFile as error:
            raise BadFile(tokens.masked(str(error).replace(str(path), path.name).replace(path.name, name))) from None
    stream.notes[:] = [note.replace(path.name, name) for note in stream.notes]
    if not len(stream):
        raise BadFile(f"{name} has no usable rows. {' '.join(stream.skipped.reasons[:1])}")
    return replace(stream, name=name)


def _require_small(path: Path, file_format: FileFormat) -> None:
    """Raises `TooLarge` at the first block past a limit, since a small file can unpack to more than the disk holds."""
    rows = size = 0
    # `read_file` reports an unreadable file with a better message.
    with suppress(UnicodeError, OSError, EOFError, pa.ArrowException, csv.Error, zipfile.BadZipFile):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as workbook:
                _require_within(0, sum(part.file_size for part in workbook.infolist()))
        for block in open_source(path, file_format).blocks():
            rows += len(block.rows) + len(block.malformed)
            size += sum(each.nbytes for each in block.columns)
            _require_within(rows, size)


def _require_within(rows: int, size: int) -> None:
    if rows > MAX_UPLOAD_ROWS or size > _MAX_UNPACKED_BYTES:
        raise TooLarge(
            f"The limit is {MAX_UPLOAD_ROWS:,} rows, and {_MAX_UNPACKED_BYTES >> 20} MB once unpacked. "
            "Use `fraudstream score` for this file."
        )
