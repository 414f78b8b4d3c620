"""Reads an uploaded file, once it is known to be within the limits."""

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

from fraudstream.console.db.database import now_ms
from fraudstream.console.errors import RequestError, TooLarge
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_producer.files.config import FileFormat
from fraudstream_producer.files.formats import open_source
from fraudstream_producer.files.reader import read_file
from fraudstream_producer.stream import Stream
from fraudstream_schemas.errors import BadFile

MAX_UPLOAD_BYTES, MAX_UPLOAD_ROWS = 50 * 2**20, 500_000
_MAX_UNPACKED_BYTES = 10 * MAX_UPLOAD_BYTES


def file_format_with(form: FileFormat, chosen: Mapping[str, str]) -> FileFormat:
    given: dict[str, object] = {name: value for name, value in chosen.items() if value}
    if "columns" in given:
        pairs = (pair.partition("=") for pair in chosen["columns"].split(","))
        given["columns"] = form.columns | {field.strip(): name.strip() for field, _, name in pairs}
    if "credit_marks" in given:
        given["credit_marks"] = [mark.strip() for mark in chosen["credit_marks"].split(",")]
    try:
        return FileFormat.model_validate(form.model_dump() | given)
    except ValidationError as error:
        fault = error.errors()[0]
        raise RequestError(f"{fault['loc'][0]}: {fault['msg'].removeprefix('Value error, ')}") from error


def read_upload(name: str, content: BinaryIO, form: FileFormat, tokens: CardTokens) -> Stream:
    """The user's name for the file appears in messages, and never in a path."""
    with TemporaryDirectory() as folder:
        with (path := Path(folder, "uploaded-file")).open("wb") as copy:
            shutil.copyfileobj(content, copy)
        try:
            _require_small(path, form)
            stream = read_file(path, now_ms(), config=form, tokens=tokens)
        except BadFile as error:
            raise BadFile(tokens.masked(str(error).replace(str(path), path.name).replace(path.name, name))) from None
    stream.notes[:] = [note.replace(path.name, name) for note in stream.notes]
    if not len(stream):
        raise BadFile(f"{name} has no usable rows. {' '.join(stream.skipped.reasons[:1])}")
    return replace(stream, name=name)


def _require_small(path: Path, form: FileFormat) -> None:
    """A small file can unpack into more than the disk holds, so this stops at the first block past a limit."""
    rows = size = 0
    # `read_file` has the words for a file that cannot be read.
    with suppress(UnicodeError, OSError, EOFError, pa.ArrowException, csv.Error, zipfile.BadZipFile):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as workbook:
                _require_within(0, sum(part.file_size for part in workbook.infolist()))
        for block in open_source(path, form).blocks():
            rows, size = rows + len(block.rows) + len(block.torn), size + sum(each.nbytes for each in block.columns)
            _require_within(rows, size)


def _require_within(rows: int, size: int) -> None:
    if rows > MAX_UPLOAD_ROWS or size > _MAX_UNPACKED_BYTES:
        raise TooLarge(
            f"The limit is {MAX_UPLOAD_ROWS:,} rows, and {_MAX_UNPACKED_BYTES >> 20} MB once unpacked. "
            "Use `fraudstream score` for this file."
        )
