"""Turns a file's cells into rows that meet the same limits as a record on Kafka."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.mapping.amounts import AmountParser
from fraudstream_core.mapping.cells import LOST_DIGITS, Cells, RowErrors, as_text, present, read_labels, read_texts
from fraudstream_core.mapping.composite import combine_cells, date_columns, join_date_time
from fraudstream_core.mapping.config import CHOICES
from fraudstream_core.mapping.kinds import read_reference
from fraudstream_core.mapping.layouts import describe_columns, match_columns, name_key
from fraudstream_core.mapping.numerals import LIMITS, NumberParser, read_number
from fraudstream_core.mapping.source import Block, Source
from fraudstream_core.mapping.texts import describe_cut, limit_texts
from fraudstream_core.mapping.times import TimeParser
from fraudstream_core.pan.card_numbers import CardNumbers
from fraudstream_producer.files.ambiguities import AmbiguityChecks
from fraudstream_producer.files.attributes import AttributeColumn
from fraudstream_producer.files.config import FileFormat
from fraudstream_producer.files.recognised import ChoiceColumn, chargeback_column
from fraudstream_producer.stream import SkippedRows
from fraudstream_schemas.columns import (
    ROWS,
    TEXT_FIELDS,
    TIME,
    Array,
    batch_with_nulls,
    matches,
    pack_attributes,
    pack_texts,
    to_numpy,
)
from fraudstream_schemas.errors import BadFile
from fraudstream_schemas.limits import MAX_AHEAD_MS
from fraudstream_schemas.time import DAY_MS

# A clock, or a count of seconds, which has other than the eight digits of a compact date.
_HAS_CLOCK = r":|^(\d{1,7}|\d{9,}|\d+[.,]\d+)([eE]\+?\d+)?$|^\d{8}[T ]\d"
_LABEL_FIELDS = ("is_fraud", "reported_at")
_FEW_CARDS = 5


class _FileErrors(RowErrors):
    """Raises `BadFile` at a block's first bad row, or with `skipping` adds its bad rows to `skipped`."""

    def __init__(self, file: str, block: Block, skipped: SkippedRows, skipping: bool) -> None:
        super().__init__(len(block.rows))
        self._file, self._rows, self._skipped, self._skipping = file, block.rows, skipped, skipping
        if block.malformed:
            self._skip(len(block.malformed), (f"row {row:,}: {why}" for row, why in block.malformed), None, False)

    def reject(self, faulty: Array, why: Callable[[int], str], flag: str | None, always_skip: bool) -> None:
        if indices := np.flatnonzero(faulty & ~self.bad).tolist():
            self._skip(len(indices), (self.with_row(at, why(at)) for at in indices), flag, always_skip)
            self.bad |= faulty

    def with_row(self, at: int, text: str) -> str:
        return f"row {self._rows[at]:,}: {text}"

    def error(self, text: str) -> BadFile:
        return BadFile(f"{self._file}, {text}")

    def _skip(self, count: int, reasons: Iterable[str], flag: str | None, always_skip: bool) -> None:
        if not (self._skipping or always_skip):
            remedy = f"Settle it with {flag}, or" if flag else "Mend it, or"
            raise self.error(f"{next(iter(reasons))}. {remedy} set such rows aside with --skip-bad-rows.")
        self._skipped.add(count, reasons)


class RowReader:
    def __init__(self, source: Source, config: FileFormat, now_ms: int, use_labels: bool) -> None:
        self._source, self._config, self._now_ms = source, config, now_ms
        columns = (
            date_columns(source, config) | (chargeback_column(source, config) if use_labels else {}) | config.columns
        )
        self.layout = match_columns(source.name, source.headers, columns, config.ignore)
        self._fields = {name: at for name, at in self.layout.fields.items() if use_labels or name not in _LABEL_FIELDS}
        ignored = set(map(name_key, config.ignore))
        taken = self.layout.indices | {at for at, name in enumerate(source.headers) if name_key(name) in ignored}
        self._others = [index for index in range(len(source.headers)) if index not in taken]
        numeric = [self._fields[field] for field in (*LIMITS, "credit") if field in self._fields]
        self._parser = NumberParser(source, config.decimal, [*numeric, *self.layout.attributes.values()])
        self._times, self._amounts = TimeParser(source, config, self._time_texts), AmountParser(config, self._parser)
        self._checks = AmbiguityChecks(config)
        self.attributes = [AttributeColumn(*each, self._parser) for each in self.layout.others]
        self.choices = {
            field: ChoiceColumn(field, source.headers[self._fields[field]], self.layout, config)
            for field in CHOICES
            if field in self._fields
        }
        self._cut_texts: dict[str, None] = {}
        self.skipped = SkippedRows()
        self._has_clock = False

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Yields the rows in the `ROWS` schema and the file's order. Where the file has no ids, they are null."""
        for block in map(self._without_empty_rows, self._source.blocks()):
            errors = _FileErrors(self._source.name, block, self.skipped, self._config.skip_bad_rows)
            if len(block.rows) and len(rows := self._convert(block, errors)):
                yield rows
        self._amounts.require_known_signs(self._checks.refunds)
        self._checks.require_positive_purchases()

    def notes(self) -> list[str]:
        warnings = [column.warning() for column in self.attributes] + [each.warning() for each in self.choices.values()]
        notes = [*self._source.notes, *(f"{self._source.name}, {warning}" for warning in warnings if warning)]
        if self._cut_texts:
            notes.append(f"{self._source.name}: {describe_cut(self._cut_texts)} --ignore NAME leaves a column out.")
        if "card_id" not in self._fields and "card_id" not in self._config.columns:
            notes.append(
                f"{self._source.name} has no card column, so its rows have no history. "
                "If it has one, name it with --column card_id=NAME."
            )
        if not self._has_clock and "time_of_day" not in self._config.columns:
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
            f"{name} has {problem}, so there is nothing to learn from. {describe_columns(headers)}. "
            "Say which holds the labels with --column is_fraud=NAME."
        )

    def _cells_at(self, index: int, block: Block, errors: RowErrors) -> Cells:
        return Cells(self._source.headers[index] or f"column {index + 1}", index, block.columns[index], errors)

    def _field_cells(self, field: str, block: Block, errors: RowErrors) -> Cells:
        if parts := self.layout.parts.get(field):
            return combine_cells(field, [self._cells_at(index, block, errors) for index in parts], self._config)
        return self._cells_at(self.layout.fields[field], block, errors)

    def _time_texts(self) -> Iterator[pa.Array]:
        for block in self._source.blocks():
            unreported = _FileErrors(self._source.name, block, SkippedRows(), skipping=True)
            for field in (field for field in ("event_time", "reported_at") if field in self.layout.fields):
                yield self._field_cells(field, block, unreported).texts

    def _without_empty_rows(self, block: Block) -> Block:
        empty = np.ones(len(block.rows), bool)
        for column in (block.columns[self._fields["amount"]], *block.columns):
            empty &= ~present(column if pa.types.is_primitive(column.type) else as_text(column))
            if not empty.any():
                return block
        return Block([column.filter(~empty) for column in block.columns], block.rows[~empty], block.malformed)

    def _convert(self, block: Block, errors: RowErrors) -> pa.RecordBatch:
        cells = {field: self._field_cells(field, block, errors) for field in self._fields}
        others = {index: self._cells_at(index, block, errors) for index in self._others}
        columns = self._read_times(cells, list(others.values()))
        amounts = self._amounts.read(cells, block)
        columns |= {field: column.read(cells[field]) for field, column in self.choices.items()}
        kinds = columns["kind"] if "kind" in self.choices and self.choices["kind"].is_certain else None
        self._checks.check_credits(amounts, cells, list(others.values()), kinds)
        columns["amount"] = pa.array(amounts)
        for field, each in cells.items():
            if field in ("lat", "lon"):
                columns[field] = pa.array(read_number(field, each, block, self._parser, self._config), from_pandas=True)
            elif field in ("transaction_id", *TEXT_FIELDS):
                columns[field] = read_texts(each, is_id=field.endswith("_id"))
            elif field in ("original_id", "bin"):
                columns[field] = read_reference(field, each, self._config)
            elif field == "is_fraud":
                columns[field] = read_labels(each)
        if "card_id" in cells:
            _reject_rounded_cards(cells["card_id"], columns["card_id"])
            self._checks.check_card(cells["card_id"], list(others.values()))
        if "transaction_id" in cells:
            cells["transaction_id"].reject(~present(columns["transaction_id"]), "is no id", "--column transaction_id=")
        is_fraud = to_numpy(columns["is_fraud"].fill_null(False)) if "is_fraud" in columns else None
        raw = {at: others.get(at) or self._cells_at(at, block, errors) for at, *_ in self.layout.others}
        numbers, texts = self._read_attributes(raw, block, is_fraud)
        if "credit" not in cells and "debit_credit" not in cells:
            pairs = [(raw[at], numbers[name]) for name, at in self.layout.attributes.items()]
            self._checks.check_credit_column(amounts, pairs)
        rows = batch_with_nulls(ROWS, columns | {"attributes": pack_attributes(numbers, len(amounts)), "texts": texts})
        return rows.filter(~errors.bad) if errors.bad.any() else rows

    def _read_attributes(
        self, raw: dict[int, Cells], block: Block, is_fraud: Array | None
    ) -> tuple[dict[str, Array], pa.Array]:
        numbers, texts = dict[str, Array](), dict[str, pa.Array]()
        for column in self.attributes:
            values, words = column.read(raw[column.index], block, is_fraud)
            numbers |= {column.name: values} if column.as_number else {}
            texts |= {column.name: words} if column.as_text else {}
        packed, _, cut = limit_texts(pack_texts(texts, len(block.rows)))
        self._cut_texts |= dict.fromkeys(cut)
        return numbers, packed

    def _read_times(self, cells: dict[str, Cells], others: list[Cells]) -> dict[str, pa.Array]:
        event = cells["event_time"]
        if clock := cells.get("time_of_day"):
            event = join_date_time(event, clock)
        event = replace(event, zones=cells.get("time_zone"))
        times, known = self._times.read(event)
        self._checks.check_zones(event, self._times.assumed_utc, others)
        self._has_clock = self._has_clock or bool(matches(as_text(event.values[:1000]), _HAS_CLOCK).any())
        event.reject(~known, "is not a time")
        # On Kafka these two are dead letters, and the stream goes on.
        event.reject(times < 0, "is before 1970", always_skip=True)
        event.reject(times > self._now_ms + MAX_AHEAD_MS, "is more than 24 hours in the future", always_skip=True)
        columns = {"event_time": pa.array(times, TIME)}
        if report := cells.get("reported_at"):
            reported, known = self._times.read(replace(report, zones=event.zones))
            if (early := known & (reported < times)).any():
                # A date alone, on the day of the payment: the report came by that day's end.
                same_day = early & (times - reported < DAY_MS) & ~matches(report.texts, _HAS_CLOCK)
                reported = np.where(same_day, reported + DAY_MS - 1, reported)
                report.reject(early & ~same_day, "is before the transaction", "--column reported_at=")
            columns["reported_at"] = pa.array(reported, TIME, mask=~known)
        return columns


def _reject_rounded_cards(cells: Cells, card_ids: pa.Array) -> None:
    """Rejects card numbers that a spreadsheet has cut to 15 digits and zeros, since they would get no token."""
    cards = card_ids.unique()
    long = cards.filter(matches(cards, r"^[2-6]\d{15,18}$"))
    if matches(long, r"^\d{15}0+$").all() and np.count_nonzero(CardNumbers.of(long).lengths == 0) >= _FEW_CARDS:
        cells.reject(to_numpy(pc.is_in(card_ids, long)), LOST_DIGITS)
