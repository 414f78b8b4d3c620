"""Flattens a JSON record to one row of values by dotted path.

Kafka Connect's wrapper and Debezium's envelope are taken off, so that nothing about the change, such as its place in
the database's log, is taken for a fact about the payment. A number that is written in parts becomes one value.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import msgspec

from fraudstream_core.serde.logical_types import Conversion, conversion_for, decimal_number

Record = dict[str, Any]

# Create, snapshot read and update have a row. Delete, truncate and message have none.
_WITH_ROW, _WITHOUT_ROW = ("c", "r", "u"), ("d", "t", "m")
_ENVELOPE_FIELDS = {"op", "before", "after", "source", "transaction", "ts_ms", "ts_us", "ts_ns"}
_ENVELOPE_PATH = re.compile(r"(?:payload\.)?((?:source|transaction|before)\..+|ts_[mun]s|op)")
_WRAPPING, _NUMBER_PART = re.compile(r"^(payload\.)?(after\.)?"), re.compile(r"\.(units|value)$")
# What Debezium's ExtractNewRecordState adds to a row. All such names begin with two underscores.
_DEBEZIUM_FIELDS = {"__deleted", "__op", "__table", "__lsn", "__ts_ms", "__source_ts_ms", "__source_lsn"}
_CURRENCY = ("currency_code", "currencyCode", "currency")
_MONEY, _DECIMAL = {"units", "nanos", *_CURRENCY}, {"value", "scale", "precision"}
_WHOLE, _NUMERAL = re.compile(r"-?[0-9]{1,19}"), re.compile(r"[-+]?[0-9.,]*")


class BadRecord(ValueError):
    """The record's wrapper or envelope holds no readable row."""


class Flattener:
    """Flattens records. `named` has the mapping's paths, which may lead through a wrapper or to a number's part."""

    def __init__(self, named: Iterable[str | None]) -> None:
        self._named = set(filter(None, named))
        self._in_envelope = {name: found[1] for name in self._named if (found := _ENVELOPE_PATH.fullmatch(name))}
        in_row = [(name, _WRAPPING.sub("", name)) for name in sorted(self._named)]
        in_row += [(name, _NUMBER_PART.sub("", path)) for name, path in in_row]
        self._aliases = [(name, path) for name, path in dict.fromkeys(in_row) if path != name]

    def __call__(self, record: Record) -> Record | None:
        """Returns the record's values by dotted path, or None for a change that leaves no row, such as a delete."""
        if "payload" in record and _is_wrapper(record):
            if record["payload"] is None:
                return None
            record = _payload(record)
        if "op" in record and _is_envelope(record):
            if record["op"] in _WITHOUT_ROW:
                return None
            record = self._row(record)
        elif not record.keys().isdisjoint(_DEBEZIUM_FIELDS):
            if record.get("__deleted") in (True, "true") or record.get("__op") in _WITHOUT_ROW:
                return None
            record = {name: value for name, value in record.items() if name[:2] != "__" or name in self._named}
        flat = _flattened(record, "", {})
        for name, path in self._aliases:
            if name not in flat and path in flat:
                flat[name] = flat.pop(path)
        return flat

    def _row(self, envelope: Record) -> Record:
        if type(row := envelope.get("after")) is not dict:
            raise BadRecord("the change event has no row in `after`")
        if not self._in_envelope:
            return row
        outer, flat = _flattened(envelope, "", {}), _flattened(row, "", {})
        return {name: outer[path] for name, path in self._in_envelope.items() if path in outer} | flat


def is_wrapped(record: Record) -> bool:
    """Whether the record needs flattening even without a mapping: it is a change event, or its amount is in parts."""
    amount = record.get("amount")
    in_parts = type(amount) is dict and (_is_money(amount) or _is_decimal(amount))
    return in_parts or _is_wrapper(record) or _is_envelope(record) or not record.keys().isdisjoint(_DEBEZIUM_FIELDS)


def _is_wrapper(record: Record) -> bool:
    return record.keys() == {"schema", "payload"} and all(type(each) in (dict, type(None)) for each in record.values())


def _is_envelope(record: Record) -> bool:
    if record.get("op") not in _WITH_ROW + _WITHOUT_ROW:
        return False
    source = record.get("source")
    rows = type(record.get("after")), type(record.get("before"))
    # A payment may have fields of these names too, such as the balances before and after it.
    return (dict in rows and record.keys() <= _ENVELOPE_FIELDS) or (type(source) is dict and "connector" in source)


def _payload(wrapper: Record) -> Record:
    try:
        convert = _conversion(msgspec.json.encode(wrapper["schema"]))
        return dict(convert(wrapper["payload"]) if convert else wrapper["payload"])
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise BadRecord("its payload cannot be read by the Kafka Connect schema beside it") from error


@lru_cache(maxsize=16)
def _conversion(schema: bytes) -> Conversion | None:
    return conversion_for(msgspec.json.decode(schema), {})


def _flattened(record: Record, prefix: str, flat: Record) -> Record:
    for name, value in record.items():
        if type(value) is not dict:
            if type(value) is not list:
                flat[prefix + name] = value
        elif ("units" in value or "nanos" in value) and _is_money(value):
            flat[prefix + name] = _money(value)
            flat |= {f"{prefix}{name}.{part}": value[part] for part in _CURRENCY if type(value.get(part)) is str}
        elif "scale" in value and _is_decimal(value):
            flat[prefix + name] = decimal_number(value["value"], value["scale"])
        else:
            _flattened(value, f"{prefix}{name}.", flat)
    return flat


def _is_money(value: Record) -> bool:
    """Whether this is a `google.type.Money`. Its JSON omits a part that is 0, but `units` alone could be anything."""
    return value.keys() <= _MONEY and ("nanos" in value or ("units" in value and len(value) > 1))


def _money(value: Record) -> float | None:
    parts = [str(value.get("units", 0)), str(value.get("nanos") or 0)]
    if not all(map(_WHOLE.fullmatch, parts)):
        return None
    units, nanos = map(int, parts)
    return (units * 10**9 + nanos) / 10**9 if abs(nanos) < 10**9 and units * nanos >= 0 else None


def _is_decimal(value: Record) -> bool:
    """Whether this is Debezium's VariableScaleDecimal. Digits alone are valid base64 too, but are taken as digits."""
    text = value.get("value")
    fits = value.keys() <= _DECIMAL and type(value.get("scale")) is int
    return fits and type(text) is str and not _NUMERAL.fullmatch(text)
