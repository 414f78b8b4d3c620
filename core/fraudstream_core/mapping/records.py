"""Maps a topic's JSON records from the bank's own layout to transactions and labels.

Each record is read as a file of that one row would be, and nothing is inferred from the others. So a model trained on
an export finds the same fields and attributes on the topic, whichever records share a batch.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.mapping.amounts import AMOUNT_FIELDS, RecordAmountParser
from fraudstream_core.mapping.cells import Cells, RowErrors, present, read_labels, read_texts
from fraudstream_core.mapping.composite import combine_cells, join_date_time
from fraudstream_core.mapping.config import CHOICES, LABEL_FIELDS, FieldMapping
from fraudstream_core.mapping.entries import read_entries, warn_once
from fraudstream_core.mapping.kinds import read_choice, read_reference
from fraudstream_core.mapping.layouts import Layout, has_columns, match_columns, name_key, with_parts
from fraudstream_core.mapping.numerals import LIMITS, NumberParser, read_number
from fraudstream_core.mapping.source import NO_BLOCK, NO_FILE, format_value
from fraudstream_core.mapping.texts import describe_cut, limit_texts
from fraudstream_core.mapping.times import RecordTimeParser
from fraudstream_core.serde.flattening import BadRecord, Flattener
from fraudstream_schemas.codecs.json import decode_objects
from fraudstream_schemas.columns import LABELS, TEXT_FIELDS, TIME, TRANSACTIONS, Array, batch_with_nulls
from fraudstream_schemas.errors import BadFile
from fraudstream_schemas.validation import Rejection, ValidatedBatch, reject_bad_reports, reject_bad_times

Paths = tuple[str, ...]


class _FieldValues:
    """Decodes a batch of records into `values` by field, and `others`, which become attributes."""

    def __init__(
        self,
        values: Sequence[bytes | None],
        flatten: Flattener,
        layout_of: Callable[[Paths], Layout],
        config: FieldMapping,
    ) -> None:
        records, self._positions, self._rejections = decode_objects(values)
        self.length, self.errors, self._config = len(records), RowErrors(len(records)), config
        self.values: dict[str, Array] = defaultdict(lambda: np.full(len(records), None, object))
        # The rows, the name and the values, and whether those may give numbers and texts.
        self.others: list[tuple[list[int], str, Sequence[Any], bool, bool]] = []
        # For each field, the rows that have it under each name.
        self.headers: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        by_paths: dict[Paths, dict[int, Any]] = defaultdict(dict)
        for row, record in enumerate(records):
            try:
                flat = flatten(record)
            except BadRecord as error:
                flat, self.errors.reasons[row] = None, str(error)
            if flat is None:
                # A delete gets no reason, so it is dropped without a dead letter.
                self.errors.bad[row] = True
            else:
                by_paths[tuple(flat)][row] = flat.values()
        for paths, group in by_paths.items():
            rows, columns = list(group), list(zip(*group.values(), strict=True))
            try:
                layout = layout_of(paths)
            except BadFile as error:
                self.errors.bad[rows] = True
                self.errors.reasons |= dict.fromkeys(rows, str(error))
                continue
            for field, index in layout.fields.items():
                self.values[field][rows] = columns[index]
                self.headers[field][paths[index]] += rows
            for field, indices in layout.parts.items():
                self._combine(field, rows, {paths[index]: columns[index] for index in indices})
            self.others += [(rows, name, columns[at], number, text) for at, name, number, text in layout.others]

    def _combine(self, field: str, rows: list[int], parts: dict[str, Sequence[Any]]) -> None:
        errors = RowErrors(len(rows))
        texts = (pa.array([_to_text(each, False) for each in part], pa.string()) for part in parts.values())
        cells = [Cells(path, 0, part, errors) for path, part in zip(parts, texts, strict=True)]
        self.values[field][rows] = combine_cells(field, cells, self._config).values.to_pylist()
        self.errors.bad[rows] |= errors.bad
        self.errors.reasons |= {rows[at]: why for at, why in errors.reasons.items()}

    def cells(self, field: str) -> Cells:
        values, as_number = self.values[field].tolist(), field in (*LIMITS, "credit")
        kinds = set(map(type, values)) - {type(None)}
        if as_number and kinds == {float}:
            column = pa.array(values, pa.float64())
        else:
            comma = as_number and self._config.decimal == "comma"
            column = pa.array(values if kinds <= {str} else [_to_text(value, comma) for value in values], pa.string())
        return Cells(self._config.columns.get(field) or field, 0, column, self.errors)

    def ids(self) -> pa.Array:
        ids = read_texts(cells := self.cells("transaction_id"), is_id=True)
        cells.reject(~present(ids), "is no id")
        return ids

    def times(self, cells: Cells) -> pa.Array:
        times, known = RecordTimeParser(NO_FILE, self._config, tuple).read(cells)
        cells.reject(~known, "is not a time")
        return pa.array(times, TIME)

    def validated(self, batch: pa.RecordBatch) -> ValidatedBatch:
        rejections = [Rejection(int(self._positions[at]), "malformed", why) for at, why in self.errors.reasons.items()]
        return ValidatedBatch(batch, self._positions, self._rejections + rejections).dropping(self.errors.bad)


class MappedRecords:
    def __init__(self, config: FieldMapping) -> None:
        self._config, self._parser = config, NumberParser(NO_FILE, config.decimal or "point", ())
        self._transaction_layout = lru_cache(1024)(self._match_transaction)
        self._label_layout = lru_cache(1024)(self._match_label)
        self._flatten_transaction = Flattener(config.named_paths())
        label_paths = with_parts([*config.label_columns.values(), *map(config.columns.get, LABEL_FIELDS)])
        self._flatten_label = Flattener(label_paths)

    def transactions(self, values: Sequence[bytes | None], received_ms: Array) -> ValidatedBatch:
        fields = _FieldValues(values, self._flatten_transaction, self._transaction_layout, self._config)
        time = fields.cells("event_time")
        if "time_of_day" in fields.values:
            clock = fields.cells("time_of_day")
            both = pc.if_else(clock.filled.is_valid(), join_date_time(time, clock).values, time.values)
            time = Cells(time.header, 0, both, time.errors)
        if "time_zone" in fields.values:
            time = replace(time, zones=fields.cells("time_zone"))
        columns = {"transaction_id": fields.ids(), "event_time": fields.times(time)}
        money = {field: fields.cells(field) for field in AMOUNT_FIELDS if field == "amount" or field in fields.values}
        columns["amount"] = pa.array(RecordAmountParser(self._config, self._parser).read(money, NO_BLOCK))
        for axis in (axis for axis in ("lat", "lon") if axis in fields.values):
            degrees = read_number(axis, fields.cells(axis), NO_BLOCK, self._parser, self._config)
            columns[axis] = pa.array(degrees, from_pandas=True)
        for field in (field for field in TEXT_FIELDS if field in fields.values):
            columns[field] = read_texts(fields.cells(field), is_id=field.endswith("_id"))
        for field in (field for field in CHOICES if field in fields.values):
            columns[field] = self._choices(field, fields)
        for field in (field for field in ("original_id", "bin") if field in fields.values):
            columns[field] = read_reference(field, fields.cells(field), self._config)
        if fields.others:
            columns |= self._attributes(fields)
        return reject_bad_times(fields.validated(batch_with_nulls(TRANSACTIONS, columns)), received_ms)

    def labels(self, values: Sequence[bytes | None]) -> ValidatedBatch:
        config = self._config.model_copy(update={"columns": {}})
        fields = _FieldValues(values, self._flatten_label, self._label_layout, config)
        if self._config.label_columns.get("is_fraud") == "":
            # A feed of frauds alone. Analysts' verdicts on the same topic still say which they are.
            fields.values["is_fraud"][np.equal(fields.values["is_fraud"], None)] = True  # type: ignore[call-overload]
        is_fraud = read_labels(cells := fields.cells("is_fraud"))
        columns = {"transaction_id": fields.ids(), "reported_at": fields.times(fields.cells("reported_at"))}
        cells.reject(~present(is_fraud), "is not a label")
        columns |= {"is_fraud": is_fraud, "source": read_texts(fields.cells("source"), False).fill_null("bank")}
        return reject_bad_reports(fields.validated(batch_with_nulls(LABELS, columns)))

    def _match_transaction(self, paths: Paths) -> Layout:
        found = set(map(name_key, paths))
        columns = {field: name if has_columns(name, found) else "" for field, name in self._config.columns.items()}
        return match_columns(NO_FILE.name, paths, columns, self._config.ignore, required=())

    def _match_label(self, paths: Paths) -> Layout:
        """Matches a label's fields by the bank's names, or else by ours, since analysts' verdicts share the topic."""
        found = set(map(name_key, paths))
        named = {field: field for field in LABEL_FIELDS}, self._config.columns, self._config.label_columns
        pairs = (pair for names in named for pair in names.items())
        columns = {field: name for field, name in pairs if field in LABEL_FIELDS and name and has_columns(name, found)}
        return match_columns(NO_FILE.name, paths, dict.fromkeys(LABEL_FIELDS, "") | columns, (), required=())

    def _choices(self, field: str, fields: _FieldValues) -> pa.Array:
        """Reads kinds or outcomes under each name that they came by, since `1` is the opposite under `declined`."""
        cells, choices = fields.cells(field), pa.nulls(fields.length, pa.string())
        for header, rows in fields.headers[field].items():
            own = pc.if_else(np.isin(np.arange(fields.length), rows), cells.values, None)
            choices = pc.coalesce(choices, read_choice(field, Cells(header, 0, own, fields.errors), self._config)[0])
        return choices

    def _attributes(self, fields: _FieldValues) -> dict[str, pa.Array]:
        groups, names, columns, as_number, as_text = zip(*fields.others, strict=True)
        which = np.repeat(np.arange(len(groups)), list(map(len, groups)))
        entries = np.concatenate(groups), pa.array(names, pa.string()).take(which), list(chain.from_iterable(columns))
        numbers, texts = read_entries(*entries, self._parser, only_text=~np.array(as_number)[which])
        texts = texts._replace(chosen=texts.chosen & np.array(as_text)[which])
        limited, _, cut = limit_texts(texts.packed(fields.length))
        if cut:
            warn_once(describe_cut(cut))
        return {"attributes": numbers.packed(fields.length), "texts": limited}


def _to_text(value: Any, comma: bool) -> str | None:
    if value is None:
        return None
    return format_value(value).replace(".", ",") if comma and type(value) is float else format_value(value)
