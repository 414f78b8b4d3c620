"""Turns a file's cells into rows that meet the same limits as a record on Kafka."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.mapping.amounts import Amounts
from fraudstream_core.mapping.attributes import Attributes
from fraudstream_core.mapping.cells import (
    LOST_DIGITS,
    Cells,
    Faults,
    as_text,
    matches,
    present,
    read_labels,
    read_texts,
)
from fraudstream_core.mapping.composite import combined, date_columns, joined
from fraudstream_core.mapping.layouts import key, lay_out, listed
from fraudstream_core.mapping.numerals import LIMITS, Numerals, read_number
from fraudstream_core.mapping.source import Block, SetAside, Source
from fraudstream_core.mapping.times import Times
from fraudstream_core.pan.card_numbers import CardNumbers
from fraudstream_producer.files.ambiguities import Doubts
from fraudstream_producer.files.config import FileFormat
from fraudstream_schemas.columns import ROWS, TEXT_FIELDS, TIME, batch_with_nulls, pack_attributes, to_numpy
from fraudstream_schemas.limits import MAX_AHEAD_MS
from fraudstream_schemas.time import DAY_MS

# A clock, or a count of seconds, which has other than the eight digits of a compact date.
_HAS_CLOCK = r":|^(\d{1,7}|\d{9,}|\d+[.,]\d+)([eE]\+?\d+)?$|^\d{8}[T ]\d"
_LABEL_FIELDS = ("is_fraud", "reported_at")
_FEW_CARDS = 5


class RowReader:
    def __init__(self, source: Source, form: FileFormat, now_ms: int, use_labels: bool) -> None:
        self._source, self._form, self._now_ms = source, form, now_ms
        self.layout = lay_out(source.name, source.headers, date_columns(source, form) | form.columns, form.ignore)
        self._fields = {name: at for name, at in self.layout.fields.items() if use_labels or name not in _LABEL_FIELDS}
        taken = self.layout.places | {
            at for at, name in enumerate(source.headers) if key(name) in map(key, form.ignore)
        }
        self._others = [place for place in range(len(source.headers)) if place not in taken]
        numeric = [self._fields[field] for field in (*LIMITS, "credit") if field in self._fields]
        self._numerals = Numerals(source, form.decimal, [*numeric, *self.layout.attributes.values()])
        self._times, self._amounts = Times(source, form, self._time_texts), Amounts(form, self._numerals)
        self._doubts = Doubts(form)
        self.attributes = Attributes(list(self.layout.attributes), self._numerals)
        self.set_aside = SetAside()
        self._has_clock = False

    def batches(self) -> Iterator[pa.RecordBatch]:
        """In the `ROWS` schema and the file's order. Where the file has no ids, they are null."""
        for block in map(self._without_empty_rows, self._source.blocks()):
            faults = Faults(self._source, block, self.set_aside, self._form.skip_bad_rows)
            if len(block.rows) and len(rows := self._convert(block, faults)):
                yield rows
        self._amounts.require_known_signs(self._doubts.refunds)
        self._doubts.require_positive_purchases()

    def notes(self) -> list[str]:
        notes = [*self._source.notes, *(f"{self._source.name}, {note}" for note in self.attributes.notes())]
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

    def why_unlabelled(self) -> str:
        name, headers = self._source.name, self._source.headers
        problem = "no is_fraud column"
        if "is_fraud" in self.layout.fields:
            problem = f"no labels in its column {headers[self.layout.fields['is_fraud']]!r}"
        return (
            f"{name} has {problem}, so there is nothing to learn from. {listed(headers)}. "
            "Say which holds the labels with --column is_fraud=NAME."
        )

    def _cells_at(self, place: int, block: Block, faults: Faults) -> Cells:
        return Cells(self._source.headers[place] or f"column {place + 1}", place, block.columns[place], faults)

    def _field_cells(self, field: str, block: Block, faults: Faults) -> Cells:
        if parts := self.layout.parts.get(field):
            return combined(field, [self._cells_at(place, block, faults) for place in parts], self._form)
        return self._cells_at(self.layout.fields[field], block, faults)

    def _time_texts(self) -> Iterator[pa.Array]:
        for block in self._source.blocks():
            unheard = Faults(self._source, block, SetAside(), skipping=True)
            for field in (field for field in ("event_time", "reported_at") if field in self.layout.fields):
                yield self._field_cells(field, block, unheard).texts

    def _without_empty_rows(self, block: Block) -> Block:
        empty = np.ones(len(block.rows), bool)
        for column in (block.columns[self._fields["amount"]], *block.columns):
            empty &= ~present(column if pa.types.is_primitive(column.type) else as_text(column))
            if not empty.any():
                return block
        return Block([column.filter(~empty) for column in block.columns], block.rows[~empty], block.torn)

    def _convert(self, block: Block, faults: Faults) -> pa.RecordBatch:
        cells = {field: self._field_cells(field, block, faults) for field in self._fields}
        others = {place: self._cells_at(place, block, faults) for place in self._others}
        columns = self._read_times(cells, list(others.values()))
        amounts = self._amounts.read(cells, block)
        self._doubts.check_credits(amounts, cells, list(others.values()))
        columns["amount"] = pa.array(amounts)
        for field, each in cells.items():
            if field in ("lat", "lon"):
                columns[field] = pa.array(read_number(field, each, block, self._numerals, self._form), from_pandas=True)
            elif field in ("transaction_id", *TEXT_FIELDS):
                columns[field] = read_texts(each, is_id=field.endswith("_id"))
            elif field == "is_fraud":
                columns[field] = read_labels(each)
        if "card_id" in cells:
            _refuse_rounded(cells["card_id"], columns["card_id"])
            self._doubts.check_card(cells["card_id"], list(others.values()))
        if "transaction_id" in cells:
            cells["transaction_id"].refuse(~present(columns["transaction_id"]), "is no id", "--column transaction_id=")
        spare = {
            name: others.get(at) or self._cells_at(at, block, faults) for name, at in self.layout.attributes.items()
        }
        signals = {name: self.attributes.read(name, each, block) for name, each in spare.items()}
        if "credit" not in cells and "debit_credit" not in cells:
            self._doubts.check_credit_column(amounts, list(zip(spare.values(), signals.values(), strict=True)))
        if "is_fraud" in columns:
            self.attributes.compare(signals, to_numpy(columns["is_fraud"].fill_null(False)))
        rows = batch_with_nulls(ROWS, columns | {"attributes": pack_attributes(signals, len(block.rows))})
        return rows.filter(~faults.bad) if faults.bad.any() else rows

    def _read_times(self, cells: dict[str, Cells], others: list[Cells]) -> dict[str, pa.Array]:
        event = joined(cells["event_time"], cells["time_of_day"]) if "time_of_day" in cells else cells["event_time"]
        event = replace(event, zones=cells.get("time_zone"))
        times, known = self._times.read(event)
        self._doubts.check_zones(event, self._times.assumed_utc, others)
        self._has_clock = self._has_clock or bool(matches(as_text(event.values[:1000]), _HAS_CLOCK).any())
        event.refuse(~known, "is not a time")
        # On Kafka these two are dead letters, and the stream goes on.
        event.refuse(times < 0, "is before 1970", always_skip=True)
        event.refuse(times > self._now_ms + MAX_AHEAD_MS, "is more than 24 hours in the future", always_skip=True)
        columns = {"event_time": pa.array(times, TIME)}
        if report := cells.get("reported_at"):
            reported, known = self._times.read(replace(report, zones=event.zones))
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
        cells.refuse(to_numpy(pc.is_in(card_ids, long)), LOST_DIGITS)
