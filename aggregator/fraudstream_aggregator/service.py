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

from fraudstream.run.fused import UNSCORED, UnscoredBacklog
from fraudstream_aggregator.recovery.card_moves import Columns, Span
from fraudstream_aggregator.recovery.partitions import Partitions
from fraudstream_aggregator.stage import Aggregator
from fraudstream_aggregator.state.cache import CardCache
from fraudstream_core.control.listener import ControlListener
from fraudstream_core.kafka import headers
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.kafka.commits import OutputBatch
from fraudstream_core.kafka.message_columns import positions, sent_ms
from fraudstream_core.metrics import RoleHealth
from fraudstream_core.pan.card_numbers import compile_searches
from fraudstream_core.serde.ingest import ingest_serde, skipped
from fraudstream_core.worker.dead_letters import dead_letter
from fraudstream_core.worker.loop import PartitionAssignment, Processed
from fraudstream_core.worker.sizing import alert_values, batch_values, letter_values
from fraudstream_core.worker.stateless import StatelessProcessor
from fraudstream_schemas.codecs.arrow import InvalidBatch, read_batch
from fraudstream_schemas.codecs.json import decode_transactions, encode, record_keys, to_structs
from fraudstream_schemas.columns import Array
from fraudstream_schemas.events import Alert, DeadLetter, Decision, Transaction
from fraudstream_schemas.validation import Rejection, ValidatedBatch
from fraudstream_scorer.service import compile_scorer
from fraudstream_scorer.stage import score

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.05


class _Outputs:
    """The steps that both jobs share."""

    def __init__(self, kafka: Kafka, listener: ControlListener, health: RoleHealth, scoring: bool) -> None:
        self._counts, self._framing, self._tokens = (
            health.counts,
            ingest_serde(kafka).framing,
            ingest_serde(kafka).tokens,
        )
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

    def decide(self, rows: ValidatedBatch, output: OutputBatch) -> ValidatedBatch:
        if not self.scoring or not len(rows.batch):
            return rows
        scored = score(rows, self._controls)
        alerts, topics = scored.alerts(), self._topics
        batch = scored.rows.batch
        as_sent = to_structs(Decision, batch, transaction_id=self._tokens.as_sent(batch["transaction_id"]).to_pylist())
        decisions = self._framing.write(topics.decisions, Decision, encode(as_sent))
        output.add(topics.decisions, decisions, record_keys(batch))
        values = alert_values(self._kafka, alerts, partial(self._framing.write, topics.alerts, Alert))
        output.add(topics.alerts, values, [alert.card_id or alert.transaction_id for alert in alerts])
        self._counts.update(decisions=len(batch), alerts=len(alerts))
        return scored.rows

    def refuse(self, letters: list[DeadLetter], output: OutputBatch) -> None:
        output.add(self._topics.dead_letters, letter_values(self._kafka, letters))
        self._counts["dead_letters"] += len(letters)

    def pass_on(
        self, batch: pa.RecordBatch, source: int, offset: int | None, control: int, output: OutputBatch
    ) -> None:
        """An empty batch goes too: the retrainer follows `offset` to know how far the fast path has come."""
        marks = {
            headers.SOURCE: str(source),
            headers.CONTROL: str(control),
            headers.SCORED: str(int(self.scoring)),
        }
        *messages, last = batch_values(self._kafka, self._topics.features, batch)
        topic, partitions = self._topics.features, repeat(source % self._feature_partitions)
        output.add(topic, messages, None, partitions, marks)
        output.add(topic, [last], None, partitions, marks | ({headers.SOURCE_OFFSET: str(offset)} if offset else {}))


class _Batch(NamedTuple):
    """A poll's records in order of partition. `bounds` are where each partition's begin."""

    messages: list[Any]
    rows: ValidatedBatch
    offsets: Array
    bounds: Array
    # Which records have had their outputs.
    repeated: Array
    spans: list[Span]

    def columns(self) -> Columns:
        kept = self.rows.positions
        return Columns(self.rows.batch["card_id"], self.offsets[kept], sent_ms(self.messages)[kept])


class AggregatorProcessor:
    """Reads transactions. Given `leftovers` to look after, it is fused with the scorer, in one Kafka transaction."""

    role = "aggregator"

    def __init__(
        self, kafka: Kafka, health: RoleHealth, leftovers: UnscoredBacklog | None, listener: ControlListener
    ) -> None:
        self.topic, self._kafka, self._listener = kafka.topics.transactions, kafka, listener
        self._health, self._leftovers, self._busy = health, leftovers, False
        self._aggregator = Aggregator(kafka.settings.features, listener.controls.merchants)
        self._partitions = Partitions(kafka, self._aggregator)
        self._outputs = _Outputs(kafka, listener, health, scoring=leftovers is not None)
        self._entry = ingest_serde(kafka)
        compile_aggregator(self._aggregator)
        compile_searches()

    def take(self, partitions: list[int], places: Callable[[], list[PartitionAssignment]]) -> dict[int, int]:
        places = cache(places)
        starts = self._partitions.take(partitions, places)
        if self._leftovers:
            self._leftovers.adopt(places())
        return starts

    def tend(self, await_commit: Callable[[], None], idle: bool) -> None:
        self._partitions.tend(await_commit, self._busy and not idle)
        self._health.levels["cache_bytes"] = self._partitions.bytes_used
        self._health.levels["split_cards"] = len(self._partitions.homes.split)

    def advance(self, positions: dict[int, int]) -> None:
        """Only commit markers and aborted records lie between what has been handled and these offsets."""
        for number, offset in positions.items():
            partition = self._partitions.owned[number]
            partition.position = max(partition.position, offset)

    def release(self, cleanly: bool) -> None:
        self._partitions.release(cleanly)

    def handle(self, messages: list[Any]) -> Processed:
        self._busy = len(messages) >= self._kafka.settings.worker.batch_records // 4
        messages.sort(key=Message.partition)  # type: ignore[arg-type]
        held = self._hold_back(messages) if self._outputs.waiting_for_model else {}
        output = OutputBatch()
        if not messages:
            return Processed(output, held)
        if control := headers.highest(messages).get(headers.CONTROL, 0):
            self._listener.reach(control)
        batch, retry, moves = self._read(messages, output), {}, self._partitions.moves
        if moves and (retry := moves.prepare(batch.spans, batch.columns(), output)):
            if not (messages := _before(retry, messages)):
                time.sleep(_RETRY_SECONDS)
                return Processed(output, held, retry)
            batch = self._read(messages, output)

        _, rows, offsets, bounds, repeated, spans = batch
        self._health.counts["skipped_records"] += int((skipped(rows, len(messages)) & ~repeated).sum())
        homes, repeats = self._partitions.homes, self._aggregator.repeats
        card_ids, row_offsets = rows.batch["card_id"], offsets[rows.positions]
        rows = self._aggregator.aggregate(
            rows,
            row_offsets,
            moves.merging(spans, card_ids, row_offsets) if moves else [(span.cards, span.rows) for span in spans],
            repeated[rows.positions],
            lambda: homes.split | moves.out_of_order if moves and moves.out_of_order else homes.split,
        )
        rows = self._outputs.decide(rows, output)
        rebuilt, repeats = int(repeated.sum()), self._aggregator.repeats - repeats
        self._health.counts.update(records=len(messages) - rebuilt, rebuilt_records=rebuilt, repeats=repeats)

        kept, partitions = _spans(rows, bounds), [self._partitions.owned[span.partition] for span in spans]
        for partition, last, span in zip(partitions, offsets[bounds[1:] - 1].tolist(), kept, strict=True):
            partition.position = last + 1
            if partition.position > partition.committed:
                note = self._leftovers.note(partition.number) if self._leftovers else UNSCORED
                output.offsets.append(TopicPartition(self.topic, partition.number, last + 1, note))
                self._outputs.pass_on(rows.batch[span.start : span.stop], partition.number, last + 1, control, output)
        rejections = [rejection for rejection in sorted(rows.rejections) if not repeated[rejection.position]]
        self._outputs.refuse([dead_letter(self._entry, messages[each.position], each) for each in rejections], output)
        return Processed(output, held, retry)

    def _read(self, messages: list[Any], output: OutputBatch) -> _Batch:
        numbers, offsets = positions(messages)
        bounds = np.r_[0, np.flatnonzero(np.diff(numbers)) + 1, len(messages)]
        partitions = [self._partitions.owned[number] for number in numbers[bounds[:-1]].tolist()]
        repeated = offsets < np.repeat([partition.committed for partition in partitions], np.diff(bounds))
        rows = self._partitions.clock_check.sift(self._entry.transactions(messages), numbers, offsets, output)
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


class ScorerProcessor(StatelessProcessor):
    """Reads the batches of features that aggregators wrote without decisions."""

    role = "scorer"

    def __init__(self, kafka: Kafka, health: RoleHealth, listener: ControlListener) -> None:
        self.topic, self._kafka, self._listener = kafka.topics.features, kafka, listener
        self._outputs, self._health = _Outputs(kafka, listener, health, scoring=True), health
        self._lacking: set[str] = set()
        self._entry = ingest_serde(kafka)
        compile_searches()

    def handle(self, messages: list[Any]) -> Processed:
        output = OutputBatch()
        if self._outputs.waiting_for_model:
            return Processed(output, {message.partition(): message.offset() for message in reversed(messages)})
        for message in messages:
            if (marks := headers.highest([message])).get(headers.SCORED) != 1:
                self._score(message, marks, output)
        self._health.counts["records"] += len(messages)
        return self._done_with(messages, output)

    def _score(self, message: Any, marks: dict[str, int], output: OutputBatch) -> None:
        try:
            batch = read_batch(message.value())
            if headers.SOURCE not in marks or "partial_history" not in batch.schema.names:
                raise InvalidBatch("no aggregator wrote it")
        except InvalidBatch as error:
            self._outputs.refuse([dead_letter(self._entry, message, Rejection(0, "malformed", str(error)))], output)
            return
        if control := marks.get(headers.CONTROL, 0):
            self._listener.reach(control)
        batch = self._flagged_if_lacking(self._entry.tokens.rows(batch))
        rows = self._outputs.decide(ValidatedBatch.whole(batch), output)
        self._outputs.pass_on(rows.batch, marks[headers.SOURCE], marks.get(headers.SOURCE_OFFSET), control, output)
        refused = batch.take(np.array([rejection.position for rejection in rows.rejections], np.int64))
        letters = map(
            partial(dead_letter, self._entry, message), rows.rejections, encode(to_structs(Transaction, refused))
        )
        self._outputs.refuse(list(letters), output)

    def _flagged_if_lacking(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """An aggregator with older settings leaves out features that the model takes as missing."""
        latest = self._listener.controls.releases.latest()
        if not latest or not (lacking := set(latest.model.inputs.features).difference(batch.schema.names)):
            return batch
        if lacking != self._lacking:
            log.warning("An aggregator does not compute %s, so decisions are flagged partial_history", sorted(lacking))
        self._lacking, place = lacking, batch.schema.get_field_index("partial_history")
        return batch.set_column(place, "partial_history", pa.repeat(True, len(batch)))


def _spans(rows: ValidatedBatch, bounds: Array) -> list[range]:
    """The rows that are left of each run of messages."""
    return [range(*span) for span in pairwise(rows.positions.searchsorted(bounds).tolist())]


def _before(offsets: dict[int, int], messages: list[Any]) -> list[Any]:
    return [each for each in messages if each.offset() < offsets.get(each.partition(), np.inf)]


_PAYMENT = b'{"transaction_id":"t","event_time":"1970-01-01T00:00:00Z","amount":1,"card_id":"c","attributes":{"a":1}}'


def compile_aggregator(aggregator: Aggregator) -> None:
    cards = CardCache(aggregator.plan)
    aggregator.aggregate(decode_transactions([_PAYMENT], 0), np.zeros(1, np.int64), [(cards, range(1))])
    states = cards.checkpoint(0, 1).states(0, 1)
    CardCache(aggregator.plan, lambda _: states).slots(pa.array(["c"]))
