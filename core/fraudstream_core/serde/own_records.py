"""Decodes transactions that have fraudstream's own field names.

Most records follow the contract to the letter, and take its fast decoder. The others are read again more loosely: they
may have text among their `attributes`, or a bank's own spelling in a field such as `kind`, which is never an error.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Annotated, Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.mapping.cells import Cells, RowErrors, present
from fraudstream_core.mapping.config import CHOICES, FieldMapping
from fraudstream_core.mapping.entries import Entries, read_entries, warn_once
from fraudstream_core.mapping.kinds import read_choice, read_reference
from fraudstream_core.mapping.numerals import NumberParser
from fraudstream_core.mapping.source import NO_FILE, format_value
from fraudstream_core.mapping.texts import LONG_NUMBER, TEXT_LIMITS, describe_cut, limit_texts
from fraudstream_schemas.codecs.json import decode_each, decode_transactions
from fraudstream_schemas.columns import TRANSACTIONS, Array, attribute_entries, batch_with_nulls, to_numpy, with_column
from fraudstream_schemas.events import Text, Transaction
from fraudstream_schemas.limits import MAX_ATTRIBUTES, MAX_RECORD_BYTES, MAX_TEXT_LENGTH
from fraudstream_schemas.validation import ValidatedBatch, reject_bad_times

_LOOSE_FIELDS = ("kind", "outcome", "original_id", "bin", "texts")
_STRICT_FIELDS = [field for field in TRANSACTIONS if field.name not in ("attributes", *_LOOSE_FIELDS)]
_AnyAttributes = Annotated[dict[Text, float | int | bool | str | None], msgspec.Meta(max_length=MAX_ATTRIBUTES)]
_NO_MAPPING = FieldMapping()


def _loose_decoder(loose_type: Any) -> msgspec.json.Decoder[Any]:
    fields = [("attributes", _AnyAttributes | None, None), *((name, loose_type, None) for name in _LOOSE_FIELDS)]
    return msgspec.json.Decoder(msgspec.defstruct("Transaction", fields, bases=(Transaction,)))


_STRICT, _LOOSE, _UNREAD = msgspec.json.Decoder(Transaction), _loose_decoder(Any), _loose_decoder(msgspec.Raw)


def own_transactions(values: Sequence[bytes | None], received_ms: Array) -> ValidatedBatch:
    # If the first record needs the second reading, most will.
    if len(values) > 1 and len(first := values[0] or b"") <= MAX_RECORD_BYTES and _is_loose(first):
        return _decode_loosely(values, received_ms)
    rows = decode_transactions(values, received_ms)
    if (texts := rows.batch["texts"]).null_count < len(texts):
        rows = rows.with_batch(with_column(rows.batch, "texts", _cut_to_limits(texts)))
    if not len(again := _needing_more(rows)):
        return rows
    loose = _decode_loosely([values[at] for at in again.tolist()], received_ms[again])
    rows = replace(rows, rejections=[each for each in rows.rejections if each.cause != "malformed"])
    return ValidatedBatch.merged(
        [(np.arange(len(values)), rows.dropping(np.isin(rows.positions, again))), (again, loose)]
    )


def _is_loose(value: bytes) -> bool:
    """Whether the record departs from the contract in a field where it may."""
    try:
        _STRICT.decode(value)
    except msgspec.ValidationError as error:
        return any(f"$.{name}" in str(error) for name in ("attributes", *_LOOSE_FIELDS))
    except (ValueError, RecursionError, msgspec.DecodeError):
        pass
    return False


def _needing_more(rows: ValidatedBatch) -> Array:
    """Returns the positions of the malformed records, and of those with a number that may have lost digits."""
    positions = np.array([each.position for each in rows.rejections if each.cause == "malformed"], np.int64)
    attributes = rows.batch["attributes"]
    if attributes.null_count == len(attributes) or not (np.abs(to_numpy(attributes.items)) >= LONG_NUMBER).any():
        return positions
    entry_rows, _, numbers = attribute_entries(attributes)
    return np.union1d(positions, rows.positions[entry_rows[np.abs(numbers) >= LONG_NUMBER]])


def _decode_one(value: bytes) -> Any:
    try:
        return _LOOSE.decode(value)
    except (ValueError, msgspec.DecodeError):
        # Bytes that are not UTF-8, say, are no error in a field that need not be read.
        return _UNREAD.decode(value)


def _decode_loosely(values: Sequence[bytes | None], received_ms: Array) -> ValidatedBatch:
    events, positions, rejections = decode_each(values, _decode_one)
    given = dict(zip(TRANSACTIONS.names, zip(*map(msgspec.structs.astuple, events), strict=True), strict=False))
    if not given:
        return ValidatedBatch(pa.RecordBatch.from_pylist([], TRANSACTIONS), positions, rejections)
    columns = {field.name: pa.array(given[field.name], field.type, from_pandas=False) for field in _STRICT_FIELDS}
    stated = [each if type(each) is dict else {} for each in given["texts"]]
    for field in (field for field in _LOOSE_FIELDS[:-1] if given[field].count(None) < len(events)):
        cells = Cells(field, 0, _as_texts(given[field]), RowErrors(len(events)))
        if field not in CHOICES:
            is_exact = [type(each) is str and 0 < len(each) <= MAX_TEXT_LENGTH for each in given[field]]
            columns[field] = pc.if_else(is_exact, cells.values, read_reference(field, cells, _NO_MAPPING))
            continue
        columns[field], unknown = read_choice(field, cells, _NO_MAPPING)
        for row in np.flatnonzero(unknown).tolist():
            stated[row] = {field: given[field][row]} | stated[row]
        if unknown.any():
            warn_once(f"Some records have an unknown {field}, which is kept as text. Explain it in mapping.values.")

    attributes = [each or {} for each in given["attributes"]]
    entry_rows, names, cells_given = _flattened(attributes)
    numbers, texts = read_entries(entry_rows, names, cells_given, NumberParser(NO_FILE, "point", ()))
    if None in cells_given:
        numbers.chosen[[cell is None for cell in cells_given]] = True
    if any(stated):
        texts = _with_stated(texts, stated, attributes)
    columns["attributes"] = numbers.packed(len(events))
    columns["texts"], excessive = _cut_to_limits(packed := texts.packed(len(events))), np.zeros(len(events), bool)
    for row in limit_texts(packed)[1].tolist() if columns["texts"] is not packed else ():
        excessive[row] = str in map(type, attributes[row].values())
    rows = ValidatedBatch(batch_with_nulls(TRANSACTIONS, columns), positions, rejections)
    return reject_bad_times(rows.rejecting(excessive, "too_large", f"the limit is {TEXT_LIMITS}"), received_ms)


def _with_stated(texts: Entries, stated: list[dict[str, Any]], attributes: list[dict[str, Any]]) -> Entries:
    """Adds the entries of the records' `texts` as they are. Each replaces an attribute's text of the same name."""
    replaced = np.array([name in own for own, each in zip(stated, attributes, strict=True) for name in each], bool)
    rows, names, cells = _flattened(stated)
    values = _as_texts(cells)
    return Entries(
        np.concatenate([texts.rows, rows]),
        pa.concat_arrays([texts.names, pc.utf8_slice_codeunits(names, 0, MAX_TEXT_LENGTH)]),
        pa.concat_arrays([texts.values, values]),
        np.concatenate([texts.chosen & ~replaced, present(values)]),
    )


def _flattened(maps: list[dict[str, Any]]) -> tuple[Array, pa.Array, list[Any]]:
    rows = np.repeat(np.arange(len(maps)), list(map(len, maps)))
    return (
        rows,
        pa.array(list(chain.from_iterable(maps)), pa.string()),
        list(chain.from_iterable(map(dict.values, maps))),
    )


def _as_texts(values: Sequence[Any]) -> pa.Array:
    return pa.array(
        [format_value(each) if type(each) in (str, int, float, bool) else None for each in values], pa.string()
    )


def _cut_to_limits(texts: pa.Array) -> pa.Array:
    texts, _, names = limit_texts(texts)
    if names:
        warn_once(describe_cut(names))
    return texts
