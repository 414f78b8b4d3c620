"""What a worker does with a poll's records: aggregate them, score them, or both."""

import logging
import time
from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise, repeat
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from confluent_kafka import Message, TopicPartition

from fraudstream.bus import headers
from fraudstream.bus.batches import NotABatch, read_batch
from fraudstream.bus.card_moves import Columns, Span
from fraudstream.bus.commits import Outbox
from fraudstream.bus.compiling import compile_aggregator, compile_scorer
from fraudstream.bus.control import ControlListener
from fraudstream.bus.dead_letters import dead_letter
from fraudstream.bus.entry import entry_to, skipped
from fraudstream.bus.fitting import alert_values, batch_values, letter_values
from fraudstream.bus.kafka import Kafka
from fraudstream.bus.leftovers import UNSCORED, Leftovers
from fraudstream.bus.loop import Handled, Place
from fraudstream.bus.message_columns import positions, sent_ms
from fraudstream.bus.partitions import Partitions
from fraudstream.bus.pulse import Pulse
from fraudstream.bus.stateless import Stateless
from fraudstream_aggregator.stage import Aggregator
from fraudstream_schemas.card_numbers import compile_searches
from fraudstream_schemas.columns import Array
from fraudstream_schemas.decoding import Refusal, Sifted
from fraudstream_schemas.encoding import encode, events, record_keys
from fraudstream_schemas.events import Alert, DeadLetter, Decision, Transaction
from fraudstream_scorer.stage import score

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.05


class _Outputs:
    """The steps that both jobs share."""

    def __init__(self, kafka: Kafka, listener: ControlListener, pulse: Pulse, scoring: bool) -> None:
        self._counts, self._framing, self._tokens = pulse.counts, entry_to(kafka).framing, entry_to(kafka).tokens
        self._kafka, self._topics, self._controls = kafka, kafka.topics, listener.controls
        self._feature_partitions = len(kafka.partitions(kafka.topics.features))
        self.scoring = scoring
        if scoring:
            compile_scorer(listener.controls.releases)
        if self.waiting_for_model:
            log.warning("No model yet, so the scorer waits. Make one live with `fraudstream train FILE --promote`.")

    @property
    def waiting_for_model(self) -> bool:
        return self.scoring and self._controls.releases.latest() is None

    def decide(self, rows: Sifted, outbox: Outbox) -> Sifted:
        if not self.scoring or not len(rows.batch):
            return rows
        scored = score(rows, self._controls)
        alerts, topics = scored.alerts(), self._topics
        batch = scored.rows.batch
        as_sent = events(Decision, batch, transaction_id=self._tokens.as_sent(batch["transaction_id"]).to_pylist())
        decisions = self._framing.write(topics.decisions, Decision, encode(as_sent))
        outbox.add(topics.decisions, decisions, record_keys(batch))
        values = alert_values(self._kafka, alerts, partial(self._framing.write, topics.alerts, Alert))
        outbox.add(topics.alerts, values, [alert.card_id or alert.transaction_id for alert in alerts])
        self._counts.update(decisions=len(batch), alerts=len(alerts))
        return scored.rows

    def refuse(self, letters: list[DeadLetter], outbox: Outbox) -> None:
        outbox.add(self._topics.dead_letters, letter_values(self._kafka, letters))
        self._counts["dead_letters"] += len(letters)

    def pass_on(self, batch: pa.RecordBatch, source: int, offset: int | None, control: int, outbox: Outbox) -> None:
        """An empty batch goes too: the retrainer follows `offset` to know how far the fast path has come."""
        marks = {
            headers.SOURCE: str(source),
            headers.CONTROL: str(control),
            headers.SCORED: str(int(self.scoring)),
        }
        *messages, last = batch_values(self._kafka, self._topics.features, batch)
        topic, partitions = self._topics.features, repeat(source % self._feature_partitions)
        outbox.add(topic, messages, None, partitions, marks)
        outbox.add(topic, [last], None, partitions, marks | ({headers.SOURCE_OFFSET: str(offset)} if offset else {}))


class _Batch(NamedTuple):
    """A poll's records in order of partition. `bounds` are where each partition's begin."""

    messages: list[Any]
    rows: Sifted
    offsets: Array
    bounds: Array
    # Which records have had their outputs.
    repeated: Array
    spans: list[Span]

    def columns(self) -> Columns:
        kept = self.rows.positions
        return Columns(self.rows.batch["card_id"], self.offsets[kept], sent_ms(self.messages)[kept])


class Aggregating:
    """Reads transactions. Given `leftovers` to look after, it is fused with the scorer, in one Kafka transaction."""

    role = "aggregator"

    def __init__(self, kafka: Kafka, pulse: Pulse, leftovers: Leftovers | None, listener: ControlListener) -> None:
        self.topic, self._kafka, self._listener = kafka.topics.transactions, kafka, listener
        self._pulse, self._leftovers, self._busy = pulse, leftovers, False
        self._aggregator = Aggregator(kafka.settings.features, listener.controls.merchants)
        self._partitions = Partitions(kafka, self._aggregator)
        self._outputs = _Outputs(kafka, listener, pulse, scoring=leftovers is not None)
        self._entry = entry_to(kafka)
        compile_aggregator(self._aggregator)
        compile_searches()

    def take(self, partitions: list[int], places: Callable[[], list[Place]]) -> dict[int, int]:
        places = cache(places)
        starts = self._partitions.take(partitions, places)
        if self._leftovers:
            self._leftovers.adopt(places())
        return starts

    def tend(self, await_commit: Callable[[], None], idle: bool) -> None:
        self._partitions.tend(await_commit, self._busy and not idle)
        self._pulse.levels["cache_bytes"] = self._partitions.bytes_used
        self._pulse.levels["split_cards"] = len(self._partitions.homes.split)

    def advance(self, positions: dict[int, int]) -> None:
        """Only commit markers and aborted records lie between what has been handled and these offsets."""
        for number, offset in positions.items():
            partition = self._partitions.owned[number]
            partition.position = max(partition.position, offset)

    def release(self, cleanly: bool) -> None:
        self._partitions.release(cleanly)

    def handle(self, messages: list[Any]) -> Handled:
        self._busy = len(messages) >= self._kafka.settings.worker.batch_records // 4
        messages.sort(key=Message.partition)  # type: ignore[arg-type]
        held = self._hold_back(messages) if self._outputs.waiting_for_model else {}
        outbox = Outbox()
        if not messages:
            return Handled(outbox, held)
        if control := headers.highest(messages).get(headers.CONTROL, 0):
            self._listener.reach(control)
        batch, retry, moves = self._read(messages, outbox), {}, self._partitions.moves
        if moves and (retry := moves.prepare(batch.spans, batch.columns(), outbox)):
            if not (messages := _before(retry, messages)):
                time.sleep(_RETRY_SECONDS)
                return Handled(outbox, held, retry)
            batch = self._read(messages, outbox)

        _, rows, offsets, bounds, repeated, spans = batch
        self._pulse.counts["skipped_records"] += int((skipped(rows, len(messages)) & ~repeated).sum())
        homes, repeats = self._partitions.homes, self._aggregator.repeats
        card_ids, row_offsets = rows.batch["card_id"], offsets[rows.positions]
        rows = self._aggregator.aggregate(
            rows,
            row_offsets,
            moves.merging(spans, card_ids, row_offsets) if moves else [(span.cards, span.rows) for span in spans],
            repeated[rows.positions],
            lambda: homes.split | moves.out_of_order if moves and moves.out_of_order else homes.split,
        )
        rows = self._outputs.decide(rows, outbox)
        rebuilt, repeats = int(repeated.sum()), self._aggregator.repeats - repeats
        self._pulse.counts.update(records=len(messages) - rebuilt, rebuilt_records=rebuilt, repeats=repeats)

        kept, partitions = _spans(rows, bounds), [self._partitions.owned[span.partition] for span in spans]
        for partition, last, span in zip(partitions, offsets[bounds[1:] - 1].tolist(), kept, strict=True):
            partition.position = last + 1
            if partition.position > partition.committed:
                note = self._leftovers.note(partition.number) if self._leftovers else UNSCORED
                outbox.offsets.append(TopicPartition(self.topic, partition.number, last + 1, note))
                self._outputs.pass_on(rows.batch[span.start : span.stop], partition.number, last + 1, control, outbox)
        refusals = [refusal for refusal in sorted(rows.refusals) if not repeated[refusal.position]]
        self._outputs.refuse([dead_letter(self._entry, messages[each.position], each) for each in refusals], outbox)
        return Handled(outbox, held, retry)

    def _read(self, messages: list[Any], outbox: Outbox) -> _Batch:
        numbers, offsets = positions(messages)
        bounds = np.r_[0, np.flatnonzero(np.diff(numbers)) + 1, len(messages)]
        partitions = [self._partitions.owned[number] for number in numbers[bounds[:-1]].tolist()]
        repeated = offsets < np.repeat([partition.committed for partition in partitions], np.diff(bounds))
        rows = self._partitions.clock_check.sift(self._entry.transactions(messages), numbers, offsets, outbox)
        spans = [
            Span(partition.number, partition.cards, partition.committed, span)
            for partition, span in zip(partitions, _spans(rows, bounds), strict=True)
        ]
        return _Batch(messages, rows, offsets, bounds, repeated, spans)

    def _hold_back(self, messages: list[Any]) -> dict[int, int]:
        """Removes each partition's records from the first that needs a decision. Rebuilding needs no model."""
        held: dict[int, int] = {}
        for message in messages:
            if message.offset() >= self._partitions.owned[message.partition()].committed:
                held.setdefault(message.partition(), message.offset())
        messages[:] = _before(held, messages)
        return held


class Scoring(Stateless):
    """Reads the batches of features that aggregators wrote without decisions."""

    role = "scorer"

    def __init__(self, kafka: Kafka, pulse: Pulse, listener: ControlListener) -> None:
        self.topic, self._kafka, self._listener = kafka.topics.features, kafka, listener
        self._outputs, self._pulse = _Outputs(kafka, listener, pulse, scoring=True), pulse
        self._lacking: set[str] = set()
        self._entry = entry_to(kafka)
        compile_searches()

    def handle(self, messages: list[Any]) -> Handled:
        outbox = Outbox()
        if self._outputs.waiting_for_model:
            return Handled(outbox, {message.partition(): message.offset() for message in reversed(messages)})
        for message in messages:
            if (marks := headers.highest([message])).get(headers.SCORED) != 1:
                self._score(message, marks, outbox)
        self._pulse.counts["records"] += len(messages)
        return self._done_with(messages, outbox)

    def _score(self, message: Any, marks: dict[str, int], outbox: Outbox) -> None:
        try:
            batch = read_batch(message.value())
            if headers.SOURCE not in marks or "partial_history" not in batch.schema.names:
                raise NotABatch("no aggregator wrote it")
        except NotABatch as error:
            self._outputs.refuse([dead_letter(self._entry, message, Refusal(0, "malformed", str(error)))], outbox)
            return
        if control := marks.get(headers.CONTROL, 0):
            self._listener.reach(control)
        batch = self._flagged_if_lacking(self._entry.tokens.rows(batch))
        rows = self._outputs.decide(Sifted.whole(batch), outbox)
        self._outputs.pass_on(rows.batch, marks[headers.SOURCE], marks.get(headers.SOURCE_OFFSET), control, outbox)
        refused = batch.take(np.array([refusal.position for refusal in rows.refusals], np.int64))
        letters = map(partial(dead_letter, self._entry, message), rows.refusals, encode(events(Transaction, refused)))
        self._outputs.refuse(list(letters), outbox)

    def _flagged_if_lacking(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """An aggregator with older settings leaves out features that the model takes as missing."""
        latest = self._listener.controls.releases.latest()
        if not latest or not (lacking := set(latest.model.inputs.features).difference(batch.schema.names)):
            return batch
        if lacking != self._lacking:
            log.warning("An aggregator does not compute %s, so decisions are flagged partial_history", sorted(lacking))
        self._lacking, place = lacking, batch.schema.get_field_index("partial_history")
        return batch.set_column(place, "partial_history", pa.repeat(True, len(batch)))


def _spans(rows: Sifted, bounds: Array) -> list[range]:
    """The rows that are left of each run of messages."""
    return [range(*span) for span in pairwise(rows.positions.searchsorted(bounds).tolist())]


def _before(offsets: dict[int, int], messages: list[Any]) -> list[Any]:
    return [each for each in messages if each.offset() < offsets.get(each.partition(), np.inf)]
