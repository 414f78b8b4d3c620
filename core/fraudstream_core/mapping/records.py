"""A topic's records in the bank's own layout. Each is read as a file of that one row would be, and nothing is guessed.

So a model trained on an export finds the same fields and attributes on the bus, whatever shares a record's batch.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.mapping.amounts import AMOUNT_FIELDS, StatedAmounts
from fraudstream_core.mapping.attributes import Attributes
from fraudstream_core.mapping.cells import Cells, Faults, present, read_labels, read_texts
from fraudstream_core.mapping.composite import combined, joined
from fraudstream_core.mapping.config import LABEL_FIELDS, FieldMapping
from fraudstream_core.mapping.layouts import Layout, has_columns, key, lay_out, with_parts
from fraudstream_core.mapping.numerals import LIMITS, Numerals, read_number
from fraudstream_core.mapping.source import Block, Source, spell
from fraudstream_core.mapping.times import StatedTimes
from fraudstream_core.serde.flattening import BadRecord, Flattener
from fraudstream_schemas.codecs.json import decode_objects
from fraudstream_schemas.columns import ATTRIBUTES, LABELS, TEXT_FIELDS, TIME, TRANSACTIONS, Array, batch_with_nulls
from fraudstream_schemas.errors import BadFile
from fraudstream_schemas.validation import Rejection, ValidatedBatch, reject_impossible_reports, reject_impossible_times

# Where a file is ambiguous its other rows are asked. A record has none.
_NO_FILE, _NO_BLOCK = Source("the record", [], lambda: iter(())), Block([], np.empty(0, np.int64))

Paths = tuple[str, ...]


class _Refusals(Faults):
    def __init__(self, length: int) -> None:
        self.bad, self.details = np.zeros(length, bool), dict[int, str]()

    def refuse(self, faulty: Array, why: Callable[[int], str], flag: str | None, always_skip: bool) -> None:
        self.details |= {at: why(at) for at in np.flatnonzero(faulty & ~self.bad).tolist()}
        self.bad |= faulty

    def about(self, at: int, text: str) -> str:
        return text


class _Fields:
    """A batch's values by field, and its other values as entries with a row and a name."""

    def __init__(
        self,
        values: Sequence[bytes | None],
        flatten: Flattener,
        layout_of: Callable[[Paths], Layout],
        form: FieldMapping,
    ) -> None:
        records, self._positions, self._refusals = decode_objects(values)
        self.length, self.faults, self._form = len(records), _Refusals(len(records)), form
        self.values: dict[str, Array] = defaultdict(lambda: np.full(len(records), None, object))
        self.others: list[tuple[list[int], str, Sequence[Any]]] = []
        shapes: dict[Paths, dict[int, Any]] = defaultdict(dict)
        for row, record in enumerate(records):
            try:
                flat = flatten(record)
            except BadRecord as error:
                flat, self.faults.details[row] = None, str(error)
            if flat is None:
                # A delete has no details, so it is left out and not refused.
                self.faults.bad[row] = True
            else:
                shapes[tuple(flat)][row] = flat.values()
        for paths, group in shapes.items():
            rows, columns = list(group), list(zip(*group.values(), strict=True))
            try:
                layout = layout_of(paths)
            except BadFile as error:
                self.faults.bad[rows] = True
                self.faults.details |= dict.fromkeys(rows, str(error))
                continue
            for field, place in layout.fields.items():
                self.values[field][rows] = columns[place]
            for field, places in layout.parts.items():
                self._combine(field, rows, {paths[place]: columns[place] for place in places})
            self.others += [(rows, name, columns[place]) for name, place in layout.attributes.items()]

    def _combine(self, field: str, rows: list[int], parts: dict[str, Sequence[Any]]) -> None:
        faults = _Refusals(len(rows))
        texts = {path: pa.array([_text(each, False) for each in part], pa.string()) for path, part in parts.items()}
        cells = [Cells(path, 0, part, faults) for path, part in texts.items()]
        self.values[field][rows] = combined(field, cells, self._form).values.to_pylist()
        self.faults.bad[rows] |= faults.bad
        self.faults.details |= {rows[at]: why for at, why in faults.details.items()}

    def cells(self, field: str) -> Cells:
        values, as_number = self.values[field].tolist(), field in (*LIMITS, "credit")
        kinds = set(map(type, values)) - {type(None)}
        if as_number and kinds == {float}:
            column = pa.array(values, pa.float64())
        else:
            comma = as_number and self._form.decimal == "comma"
            column = pa.array(values if kinds <= {str} else [_text(value, comma) for value in values], pa.string())
        return Cells(self._form.columns.get(field) or field, 0, column, self.faults)

    def ids(self) -> pa.Array:
        ids = read_texts(cells := self.cells("transaction_id"), is_id=True)
        cells.refuse(~present(ids), "is no id")
        return ids

    def times(self, cells: Cells) -> pa.Array:
        times, known = StatedTimes(_NO_FILE, self._form, tuple).read(cells)
        cells.refuse(~known, "is not a time")
        return pa.array(times, TIME)

    def sifted(self, batch: pa.RecordBatch) -> ValidatedBatch:
        rejections = [
            Rejection(int(self._positions[row]), "malformed", why) for row, why in self.faults.details.items()
        ]
        return ValidatedBatch(batch, self._positions, self._refusals + rejections).dropping(self.faults.bad)


class MappedRecords:
    def __init__(self, form: FieldMapping) -> None:
        self._form, self._numerals = form, Numerals(_NO_FILE, form.decimal or "point", ())
        self._transaction_layout = lru_cache(1024)(self._lay_out_transaction)
        self._label_layout = lru_cache(1024)(self._lay_out_label)
        self._flatten_transaction = Flattener([*with_parts(form.columns.values()), *form.ignore])
        self._flatten_label = Flattener(
            with_parts([*form.label_columns.values(), *map(form.columns.get, LABEL_FIELDS)])
        )

    def transactions(self, values: Sequence[bytes | None], received_ms: Array) -> ValidatedBatch:
        fields = _Fields(values, self._flatten_transaction, self._transaction_layout, self._form)
        time = fields.cells("event_time")
        if "time_of_day" in fields.values:
            clock = fields.cells("time_of_day")
            both = pc.if_else(clock.filled.is_valid(), joined(time, clock).values, time.values)
            time = Cells(time.header, 0, both, time.faults)
        if "time_zone" in fields.values:
            time = replace(time, zones=fields.cells("time_zone"))
        columns = {"transaction_id": fields.ids(), "event_time": fields.times(time)}
        money = {field: fields.cells(field) for field in AMOUNT_FIELDS if field == "amount" or field in fields.values}
        columns["amount"] = pa.array(StatedAmounts(self._form, self._numerals).read(money, _NO_BLOCK))
        for axis in (axis for axis in ("lat", "lon") if axis in fields.values):
            degrees = read_number(axis, fields.cells(axis), _NO_BLOCK, self._numerals, self._form)
            columns[axis] = pa.array(degrees, from_pandas=True)
        for field in (field for field in TEXT_FIELDS if field in fields.values):
            columns[field] = read_texts(fields.cells(field), is_id=field.endswith("_id"))
        if fields.others:
            columns["attributes"] = self._attributes(fields)
        return reject_impossible_times(fields.sifted(batch_with_nulls(TRANSACTIONS, columns)), received_ms)

    def labels(self, values: Sequence[bytes | None]) -> ValidatedBatch:
        form = self._form.model_copy(update={"columns": {}})
        fields = _Fields(values, self._flatten_label, self._label_layout, form)
        if self._form.label_columns.get("is_fraud") == "":
            # A feed of frauds alone. Analysts' verdicts on the same topic still say which they are.
            fields.values["is_fraud"][np.equal(fields.values["is_fraud"], None)] = True  # type: ignore[call-overload]
        verdicts = read_labels(cells := fields.cells("is_fraud"))
        columns = {"transaction_id": fields.ids(), "reported_at": fields.times(fields.cells("reported_at"))}
        cells.refuse(~present(verdicts), "is not a label")
        columns |= {"is_fraud": verdicts, "source": read_texts(fields.cells("source"), False).fill_null("bank")}
        return reject_impossible_reports(fields.sifted(batch_with_nulls(LABELS, columns)))

    def _lay_out_transaction(self, paths: Paths) -> Layout:
        found = set(map(key, paths))
        columns = {field: name if has_columns(name, found) else "" for field, name in self._form.columns.items()}
        return lay_out(_NO_FILE.name, paths, columns, self._form.ignore, required=())

    def _lay_out_label(self, paths: Paths) -> Layout:
        """Our own names serve where the bank's are absent, since analysts' verdicts share the topic."""
        found = set(map(key, paths))
        named = {field: field for field in LABEL_FIELDS}, self._form.columns, self._form.label_columns
        columns = {
            field: name
            for names in named
            for field, name in names.items()
            if field in LABEL_FIELDS and name and has_columns(name, found)
        }
        return lay_out(_NO_FILE.name, paths, dict.fromkeys(LABEL_FIELDS, "") | columns, (), required=())

    def _attributes(self, fields: _Fields) -> pa.Array:
        rows = np.concatenate([rows for rows, _, _ in fields.others])
        owners = np.repeat(np.arange(len(fields.others)), [len(rows) for rows, _, _ in fields.others])
        cells = [cell for _, _, column in fields.others for cell in column]
        values = np.array([cell if type(cell) in (float, bool) else np.nan for cell in cells], np.float64)
        if spelt := {at: str(cell) for at, cell in enumerate(cells) if type(cell) in (str, int)}:
            texts = Cells("", 0, pa.array(spelt.values(), pa.string()), fields.faults)
            values[list(spelt)] = Attributes([""], self._numerals).read("", texts, _NO_BLOCK)
        kept = np.flatnonzero(np.isfinite(values))
        kept = kept[np.argsort(rows[kept], kind="stable")]
        ends = np.searchsorted(rows[kept], np.arange(fields.length + 1)).astype(np.int32)
        names = pa.array([name for _, name, _ in fields.others], pa.string()).take(owners[kept])
        return pa.MapArray.from_arrays(ends, names, values[kept], type=ATTRIBUTES)


def _text(value: Any, comma: bool) -> str | None:
    if value is None:
        return None
    return spell(value).replace(".", ",") if comma and type(value) is float else spell(value)
