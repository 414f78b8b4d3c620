"""Decodes JSON records into columns, rejecting each bad record alone, and encodes columns as JSON events."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, repeat
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_schemas.columns import LABELS, TIME, TRANSACTIONS, Array
from fraudstream_schemas.events import Label, Transaction
from fraudstream_schemas.limits import MAX_NESTING, MAX_RECORD_BYTES
from fraudstream_schemas.validation import Rejection, ValidatedBatch, reject_bad_reports, reject_bad_times

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_ROWS_AT_ONCE = 1_000
_TRANSACTION, _LABEL = pa.struct(TRANSACTIONS), pa.struct(LABELS)
_TRANSACTION_DECODER = msgspec.json.Decoder(Transaction)
_LABEL_DECODER = msgspec.json.Decoder(Label)
_OBJECT_DECODER = msgspec.json.Decoder(dict[str, Any])
_ENCODER = msgspec.json.Encoder()


def decode_transactions(values: Sequence[bytes | None], received_ms: Array | int) -> ValidatedBatch:
    return reject_bad_times(_decode(values, _TRANSACTION_DECODER, _TRANSACTION), received_ms)


def decode_labels(values: Sequence[bytes | None]) -> ValidatedBatch:
    return reject_bad_reports(_decode(values, _LABEL_DECODER, _LABEL))


def decode_objects(values: Sequence[bytes | None]) -> tuple[list[dict[str, Any]], Array, list[Rejection]]:
    """Decodes JSON objects of any layout. Returns them, their positions, and the rejections of the other values."""
    return decode_each(values, _OBJECT_DECODER.decode)


def to_structs(kind: type[Any], batch: pa.RecordBatch, **given: Iterable[Any]) -> Iterator[Any]:
    """Yields an event of the class `kind` for each row, only for `encode`: its times are already text."""
    fields = (given[name] if name in given else _json_values(batch[name]) for name in kind.__struct_fields__)
    return map(kind, *fields)


def encode(items: Iterable[Any]) -> list[bytes]:
    return list(map(_ENCODER.encode, items))


def record_keys(batch: pa.RecordBatch) -> pa.Array:
    """Returns each row's Kafka key: its card id, or without one its transaction id."""
    cards = batch["card_id"]
    return pc.coalesce(cards, batch["transaction_id"]) if cards.null_count else cards


def iso_times(times: pa.Array) -> pa.Array:
    text = times.view(pa.timestamp("ms")).cast(pa.string())
    return pc.binary_replace_slice(pc.binary_replace_slice(text, 10, 11, "T"), 23, 23, "Z")


def _decode(values: Sequence[Any], decoder: msgspec.json.Decoder[Any], kind: pa.StructType) -> ValidatedBatch:
    try:
        # A short record cannot pass a limit, so the usual batch needs no look at each one.
        if max(map(len, values), default=0) <= MAX_NESTING:
            return ValidatedBatch.whole(_to_columns(map(decoder.decode, values), kind))
    except (ValueError, TypeError, msgspec.DecodeError):
        pass
    events, positions, rejections = decode_each(values, decoder.decode)
    return ValidatedBatch(_to_columns(events, kind), positions, rejections)


def decode_each(values: Sequence[Any], decode: Callable[[bytes], Any]) -> tuple[list[Any], Array, list[Rejection]]:
    """Returns what `decode` makes of each value within the limits, their positions, and the others' rejections."""
    events, positions, rejections = [], [], []
    for position, value in enumerate(values):
        if limit := _exceeded_limit(value or b""):
            rejections.append(Rejection(position, "too_large", limit))
            continue
        try:
            events.append(decode(value or b""))
            positions.append(position)
        except (ValueError, msgspec.DecodeError) as error:
            rejections.append(Rejection(position, "malformed", str(error)))
    return events, np.array(positions, np.int64), rejections


def _exceeded_limit(value: bytes) -> str | None:
    if len(value) > MAX_RECORD_BYTES:
        return f"the record has {len(value):,} bytes, and the limit is {MAX_RECORD_BYTES:,}"
    if len(value) > MAX_NESTING and value.count(b"[") + value.count(b"{") > MAX_NESTING:
        characters = np.frombuffer(_STRING.sub(b"", value) + b" ", np.uint8)
        steps = np.isin(characters, list(b"[{")).astype(np.int32) - np.isin(characters, list(b"]}"))
        if steps.cumsum().max() > MAX_NESTING:
            return f"the record is nested more than {MAX_NESTING} deep"
    return None


def _to_columns(events: Iterable[Any], kind: pa.StructType) -> pa.RecordBatch:
    """Converts events to a batch. The struct's fields must be the event's, in the same order."""
    rows = map(msgspec.structs.astuple, events)
    # A few at a time, so that the Python objects are gone before they leave the processor's cache.
    parts, arrays = iter(lambda: list(islice(rows, _ROWS_AT_ONCE)), []), []
    if len(part := next(parts, [])) == _ROWS_AT_ONCE:
        # Arrow is quicker if told that a field is null throughout, as those that the first row lacks usually are.
        guess = pa.struct(
            each.with_type(pa.null()) if value is None else each for each, value in zip(kind, part[0], strict=True)
        )
        with suppress(pa.ArrowInvalid):
            while part:
                arrays.append(pa.array(part, guess, from_pandas=False))
                part = next(parts, [])
        arrays = [_with_types(pa.concat_arrays(arrays), kind)] if arrays else []
    arrays += [pa.array(each, kind, from_pandas=False) for each in chain([part], parts) if each or not arrays]
    return pa.RecordBatch.from_struct_array(arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays))


def _with_types(rows: pa.StructArray, kind: pa.StructType) -> pa.StructArray:
    pairs = zip(rows.flatten(), kind, strict=True)
    columns = [pa.nulls(len(rows), field.type) if column.type == pa.null() else column for column, field in pairs]
    return pa.StructArray.from_arrays(columns, fields=list(kind))


def _json_values(column: pa.Array) -> Iterable[Any]:
    if column.null_count == len(column):
        return repeat(None, len(column))
    if column.type == TIME:
        return iso_times(column).to_pylist()
    if pa.types.is_map(column.type):
        return [dict(entries) if entries else None for entries in column.to_pylist()]
    return column.to_pylist()
