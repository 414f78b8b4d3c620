"""Avro records as plain values."""

import io
import json
from collections.abc import Iterable
from typing import Any

import fastavro

from fraudstream_core.serde.logical_types import conversion_for


class AvroReader:
    """Reads the records of one schema. Each of its references comes after those that it refers to."""

    def __init__(self, schema: str, references: Iterable[str]) -> None:
        named: dict[str, Any] = {}
        for reference in references:
            fastavro.parse_schema(json.loads(reference), named)
        self._schema = fastavro.parse_schema(json.loads(schema), named)
        self._convert = conversion_for(self._schema, named)

    def __call__(self, value: bytes, start: int) -> Any:
        record = fastavro.schemaless_reader(io.BytesIO(value[start:]), self._schema)
        return self._convert(record) if self._convert else record
