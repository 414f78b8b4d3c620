"""Turns a file's cells into rows that meet the same limits as a record on Kafka."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_producer.file_format import FileFormat
from fraudstream_producer.layouts import lay_out
from fraudstream_producer.mapping import FieldMapping
from fraudstream_producer.reader.attributes import Attributes
from fraudstream_producer.reader.cells import (
    LOST_DIGITS,
    Cells,
    Faults,
    as_text,
    matches,
    present,
    read_labels,
    read_texts,
)
from fraudstream_producer.reader.numerals import DECIMAL_FLAGS, Numerals
from fraudstream_producer.reader.source import Block, Source
from fraudstream_producer.reader.times import Times, joined
from fraudstream_producer.stream import SetAside
from fraudstream_schemas.card_numbers import CardNumbers
from fraudstream_schemas.columns import ROWS, TEXT_FIELDS, TIME, filled, numbers, pack_attributes
from fraudstream_schemas.limits import MAX_AHEAD_MS, MAX_AMOUNT
from fraudstream_schemas.time import DAY_MS

LIMITS = {"amount": MAX_AMOUNT, "lat": 90, "lon": 180}
# A clock, or a count of seconds, which has other than the eight digits of a compact date.
_HAS_CLOCK = r":|^(\d{1,7}|\d{9,}|\d+[.,]\d+)([eE]\+?\d+)?$|^\d{8}[T ]\d"
_LABEL_FIELDS = ("is_fraud", "reported_at")
_FEW_CARDS = 5


class RowReader:
    def __init__(self, source: Source, form: FileFormat, now_ms: int, use_labels: bool) -> None:
        self._source, self._form, self._now_ms = source, form, now_ms
        self.layout = lay_out(source.name, source.headers, form.columns, form.ignore)
        self._fields = {name: at for name, at in self.layout.fields.items() if use_labels or name not in _LABEL_FIELDS}
        numeric = [*self._places(*LIMITS), *self.layout.attributes.values()]
        self._numerals = Numerals(source, form.decimal, numeric)
        self._times = Times(source, form, self._places("event_time", "reported_at"))
        self.attributes = Attributes(list(self.layout.attributes), self._numerals)
        self.set_aside = SetAside()
        self._has_clock = False

    def batches(self) -> Iterator[pa.RecordBatch]:
        """In the `ROWS` schema and the file's order. Where the file has no ids, they are null."""
        for block in map(self._without_empty_rows, self._source.blocks()):
            faults = Faults(self._source, block, self.set_aside, self._form.skip_bad_rows)
            if len(block.rows) and len(rows := self._convert(block, faults)):
                yield rows

    def notes(self) -> list[str]:
        notes = [f"{self._source.name}, {note}" for note in self.attributes.notes()]
        if "card_id" not in self._fields and "card_id" not in self._form.columns:
            notes.append(
                f"{self._source.name} has no card column, so its rows have no history. "
                "If it has one, name it with --column card_id=NAME."
            )
        if not self._has_clock and "time_of_day" not in self._form.columns:
            notes.append(
                f"{self._source.name} has dates but no times, so every row counts as at midnight. "
                "If a column has the times, name it with --column time_of_day=NAME."
            )
        return notes

    def _places(self, *fields: str) -> list[int]:
        return [self.layout.fields[field] for field in fields if field in self.layout.fields]

    def _without_empty_rows(self, block: Block) -> Block:
        empty = np.ones(len(block.rows), bool)
        for column in (block.columns[self._fields["amount"]], *block.columns):
            empty &= ~present(column if pa.types.is_primitive(column.type) else as_text(column))
            if not empty.any():
                return block
        return Block([column.filter(~empty) for column in block.columns], block.rows[~empty], block.torn)

    def _convert(self, block: Block, faults: Faults) -> pa.RecordBatch:
        def cells_at(place: int) -> Cells:
            return Cells(self._source.headers[place], place, block.columns[place], faults)

        cells = {field: cells_at(place) for field, place in self._fields.items()}
        columns = self._read_times(cells)
        for field, each in cells.items():
            if field in LIMITS:
                columns[field] = read_number(field, each, block, self._numerals, self._form)
            elif field in ("transaction_id", *TEXT_FIELDS):
                columns[field] = read_texts(each, is_id=field.endswith("_id"))
            elif field == "is_fraud":
                columns[field] = read_labels(each)
        if "card_id" in cells:
            _refuse_rounded(cells["card_id"], columns["card_id"])
        if "transaction_id" in cells:
            cells["transaction_id"].refuse(~present(columns["transaction_id"]), "is no id", "--column transaction_id=")
        signals = {name: self.attributes.read(name, cells_at(at), block) for name, at in self.layout.attributes.items()}
        if "is_fraud" in columns:
            self.attributes.compare(signals, numbers(columns["is_fraud"].fill_null(False)))
        rows = filled(ROWS, columns | {"attributes": pack_attributes(signals, len(block.rows))})
        return rows.filter(~faults.bad) if faults.bad.any() else rows

    def _read_times(self, cells: dict[str, Cells]) -> dict[str, pa.Array]:
        event = joined(cells["event_time"], cells["time_of_day"]) if "time_of_day" in cells else cells["event_time"]
        times, known = self._times.read(event)
        self._has_clock = self._has_clock or bool(matches(as_text(event.values[:1000]), _HAS_CLOCK).any())
        event.refuse(~known, "is not a time")
        # On Kafka these two are dead letters, and the stream goes on.
        event.refuse(times < 0, "is before 1970", always_skip=True)
        event.refuse(times > self._now_ms + MAX_AHEAD_MS, "is more than 24 hours in the future", always_skip=True)
        columns = {"event_time": pa.array(times, TIME)}
        if report := cells.get("reported_at"):
            reported, known = self._times.read(report)
            if (early := known & (reported < times)).any():
                # A date alone, on the day of the payment: the report came by that day's end.
                same_day = early & (times - reported < DAY_MS) & ~matches(report.texts, _HAS_CLOCK)
                reported = np.where(same_day, reported + DAY_MS - 1, reported)
                report.refuse(early & ~same_day, "is before the transaction", "--column reported_at=")
            columns["reported_at"] = pa.array(reported, TIME, mask=~known)
        return columns


def _refuse_rounded(cells: Cells, card_ids: pa.Array) -> None:
    """A spreadsheet keeps 15 digits and makes the rest zeros. Such a number would get no token."""
    cards = card_ids.unique()
    long = cards.filter(matches(cards, r"^[2-6]\d{15,18}$"))
    if matches(long, r"^\d{15}0+$").all() and np.count_nonzero(CardNumbers.of(long).lengths == 0) >= _FEW_CARDS:
        cells.refuse(numbers(pc.is_in(card_ids, long)), LOST_DIGITS)


def read_number(field: str, cells: Cells, block: Block, numerals: Numerals, form: FieldMapping) -> pa.Array:
    values, strays = numerals.read(cells, block, is_money=field == "amount")
    if strays.any():
        marked = strays & matches(cells.texts, r"^\D?[\d.,]+$")
        cells.refuse(marked, "is not a number with the column's decimal mark", DECIMAL_FLAGS)
        cells.refuse(strays, "is not a number")
    if field == "amount":
        cells.refuse(np.isnan(values), "is not a number")
        if form.minor_units:
            cells.refuse(values != np.floor(values), "is not a whole number of minor units", "--minor-units 0")
            values = values / 10**form.minor_units
    cells.refuse(np.abs(values) > LIMITS[field], f"is outside -{LIMITS[field]:,.0f} to {LIMITS[field]:,.0f}")
    return pa.array(values, mask=np.isnan(values))
