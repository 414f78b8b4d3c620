"""Reads one sheet of an Excel or OpenDocument workbook."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from fraudstream_core.mapping.layouts import REQUIRED
from fraudstream_core.mapping.source import Block, Source, chunks, to_column
from fraudstream_producer.files.config import FileFormat
from fraudstream_producer.files.headers import HEADER_SEARCH_ROWS, find_header, header_names
from fraudstream_schemas.errors import BadFile


def workbook_source(path: Path, config: FileFormat) -> Source:
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            names = workbook.sheet_names
            wanted = [name for name in names if config.sheet is None or name.split() == config.sheet.split()]
            if not wanted:
                raise BadFile(f"{path.name} has no sheet {config.sheet!r}. Give --sheet one of {_listed(names)}.")
            sheets = {name: workbook.get_sheet_by_name(name, load_merged_cells=False) for name in wanted}
    except CalamineError as error:
        raise BadFile(
            f"{path.name} is not a workbook that can be read ({error}). If it is a zip, unpack it."
        ) from error
    tops = {name: list(islice(_rows(sheet), HEADER_SEARCH_ROWS)) for name, sheet in sheets.items() if sheet.height}
    if not tops:
        raise BadFile(f"{path.name} is empty")
    found = {name: find_header(top, config.columns) for name, top in tops.items()}
    tables = [name for name, header in found.items() if header.known_names >= len(REQUIRED)] or list(found)
    if len(tables) > 1:
        raise BadFile(f"{path.name} has several sheets. Give --sheet one of {_listed(tables)}.")
    sheet, header = sheets[tables[0]], found[tables[0]]

    def blocks() -> Iterator[Block]:
        for chunk in chunks(islice(enumerate(_rows(sheet), 1), header.row + (not header.is_data), None)):
            rows, cells = zip(*chunk, strict=True)
            yield Block([to_column(column) for column in zip(*cells, strict=True)], np.array(rows))

    return Source(path.name, header_names(path.name, tops[tables[0]][header.row], header, config.columns), blocks)


def _rows(sheet: CalamineSheet) -> Iterator[list[Any]]:
    return ([None if cell == "" else cell for cell in row] for row in sheet.iter_rows())


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names))
