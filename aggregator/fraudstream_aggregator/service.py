"""The aggregator as a Kafka processor: it reads transactions, and writes them with their features."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import pairwise

import numpy as np
import pyarrow as pa

from fraudstream_aggregator.features.definitions import FeatureSet
from fraudstream_aggregator.features.entities import UNKEYED
from fraudstream_aggregator.features.requests import FeatureRequests
from fraudstream_aggregator.follower.live import LiveWindows
from fraudstream_aggregator.fraud_history.controls import FraudHistory
from fraudstream_aggregator.recovery.card_moves import PartitionSlice
from fraudstream_aggregator.recovery.partitions import Partitions
from fraudstream_aggregator.settings import AggregatorSettings
from fraudstream_aggregator.stage import Aggregator
from fraudstream_aggregator.state.cache import CardCache
from fraudstream_core.control.handler import ControlHandler
from fraudstream_core.control.listener import ControlListener
from fraudstream_core.kafka import headers
from fraudstream_core.kafka.records import Commit, InputBatch, OutputBatch, TopicPartition
from fraudstream_core.kafka.transport import Transport
from fraudstream_core.metrics import RoleHealth
from fraudstream_core.pan.card_numbers import compile_searches
from fraudstream_core.pan.key_check import checked_tokens
from fraudstream_core.serde.ingest import ingest_serde, skipped
from fraudstream_core.worker.dead_letters import dead_letters
from fraudstream_core.worker.outputs import FeatureWriter, dead_letter_records
from fraudstream_core.worker.processor import PartitionAssignment, Processed, Processor
from fraudstream_schemas.codecs.json import decode_transactions
from fraudstream_schemas.columns import Array
from fraudstream_schemas.errors import BadSetting
from fraudstream_schemas.validation import ValidatedBatch

log = logging.getLogger(__name__)

# The commit metadata of an aggregator whose batches still need a scorer.
UNSCORED = "unscored"
_RETRY_SECONDS = 0.05
_PAYMENT = b'{"transaction_id":"t","event_time":"1970-01-01T00:00:00Z","amount":1,"card_id":"c","attributes":{"a":1}}'


class Downstream:
    """A stage that runs after the aggregator in the same Kafka transaction. This base class is a no-op."""

    scores = False
    control_handlers: tuple[ControlHandler, ...] = ()

    @property
    def ready(self) -> bool:
        """Whether this stage can take rows. Until it can, the aggregator only rebuilds its state."""
        return True

    def start(self) -> None:
        """Does slow startup work, such as compiling kernels, before partitions are assigned."""

    def on_assign(self, assignments: list[PartitionAssignment]) -> None:
        """Called when the aggregator is assigned partitions."""

    def process(self, rows: ValidatedBatch, timestamps_ms: Array, output: OutputBatch) -> ValidatedBatch:
        """Returns the rows for the features topic. `timestamps_ms` are those of the input records."""
        return rows

    def commit_metadata(self, partition: int) -> str:
        return UNSCORED


@contextmanager
def open_aggregator(
    kafka: Transport[AggregatorSettings], health: RoleHealth, downstream: Downstream, windows: LiveWindows
) -> Iterator[Processor]:
    requests, controls = FeatureRequests(kafka.settings.feature_set), FraudHistory(windows.keys)
    with ControlListener(kafka, requests, controls, *downstream.control_handlers) as listener, windows:
        windows.listener, aggregator = listener, Aggregator(kafka.settings.features, controls)
        yield AggregatorProcessor(kafka, health, listener, requests, windows, aggregator, downstream)


class AggregatorProcessor(Processor):
    role = "aggregator"

    def __init__(
        self,
        kafka: Transport[AggregatorSettings],
        health: RoleHealth,
        listener: ControlListener,
        requests: FeatureRequests,
        windows: LiveWindows,
        aggregator: Aggregator,
        downstream: Downstream,
    ) -> None:
        self.topic, self._kafka, self._health, self._listener = kafka.topics.transactions, kafka, health, listener
        self._aggregator, self._downstream, self._busy = aggregator, downstream, False
        self._partitions, self._serde = Partitions(kafka, aggregator), ingest_serde(kafka)
        self._features = FeatureWriter(kafka, downstream.scores)
        self._requests, self._windows = requests, windows
        self._requested: FeatureSet | None = None

    @property
    def ready(self) -> bool:
        return self._downstream.ready

    def start(self) -> None:
        self._follow_requests()
        self._downstream.start()
        _compile_kernels(self._aggregator)
        self._windows.await_rebuild()

    def on_assign(self, partitions: list[int], assignments: Callable[[], list[PartitionAssignment]]) -> dict[int, int]:
        assignments = cache(assignments)
        starts = self._partitions.restore(partitions, assignments)
        self._downstream.on_assign(assignments())
        self._windows.assign({each.partition: each.committed for each in assignments()})
        self._listener.catch_up()
        return starts

    def process(self, batch: InputBatch) -> Processed:
        self._busy = len(batch) >= self._kafka.settings.worker.batch_records // 4
        output = OutputBatch()
        paused = {} if self.ready else {each: offsets.start for each, offsets in self._undecided(batch).items()}
        if not (batch := batch.before(paused).by_partition()):
            return Processed(output, paused)
        self._listener.wait_for_offset(control := headers.highest(batch, headers.CONTROL))
        self._follow_requests()
        # 1. Decode. A record may have to wait for its entity windows or, after partitions were added, for its card.
        retry = self._windows.wait_for(self._undecided(batch), bool(control)) if self._windows.in_use else {}
        if batch := batch.before(retry):
            (rows, spans), moves = self._decode(batch, output), self._partitions.moves
            if moves and (waiting := moves.prepare(spans, rows, batch, output)):
                retry |= waiting
                if batch := batch.before(waiting):
                    rows, spans = self._decode(batch, output)
        if not batch:
            time.sleep(_RETRY_SECONDS)
            return Processed(output, paused, retry)
        # 2. Compute the features. Records before the committed offset only rebuild the state, and give no output.
        replayed = np.concatenate([batch.offsets[span.records] < span.committed for span in spans])
        rows = self._downstream.process(self._aggregate(batch, rows, spans, replayed), batch.timestamps_ms, output)
        # 3. Add the features, the offsets and the dead letters to the output.
        for span in spans:
            position = self._partitions.owned[span.partition].position = int(batch.offsets[span.records][-1]) + 1
            if position > span.committed:
                metadata = self._downstream.commit_metadata(span.partition)
                output.offsets[TopicPartition(self.topic, span.partition)] = Commit(position, metadata)
                start, stop = rows.positions.searchsorted([span.records.start, span.records.stop]).tolist()
                self._features.add(output, rows.batch[start:stop], span.partition, position, control)
        letters = dead_letters(self._serde, batch, [each for each in rows.rejections if not replayed[each.position]])
        output.add(dead_letter_records(self._kafka, letters))
        self._health.count(dead_letters=len(letters))
        return Processed(output, paused, retry)

    def advance(self, positions: dict[int, int]) -> None:
        for number, offset in positions.items():
            partition = self._partitions.owned[number]
            partition.position = max(partition.position, offset)

    def checkpoint(self, await_commit: Callable[[], None], idle: bool) -> None:
        self._listener.check()
        self._follow_requests()
        self._windows.wait_for({})
        self._partitions.checkpoint(await_commit, self._busy and not idle)
        split_cards = len(self._partitions.partition_map.split)
        cache_bytes = self._partitions.bytes_used
        self._health.set_gauges(cache_bytes=cache_bytes, split_cards=split_cards, **self._windows.gauges())

    def on_revoke(self, cleanly: bool) -> None:
        self._partitions.release(cleanly)

    def _follow_requests(self) -> None:
        if (requested := self._requests.current) is not self._requested:
            self._requested, features = requested, _computable(self._kafka, requested)
            self._aggregator.use(features)
            self._windows.use(features)

    def _decode(self, batch: InputBatch, output: OutputBatch) -> tuple[ValidatedBatch, list[PartitionSlice]]:
        rows = self._windows.decoded(batch) or self._serde.transactions(batch)
        rows = self._partitions.clock_check.reject_future(rows, batch, output)
        bounds, spans = [0, *(np.flatnonzero(np.diff(batch.partitions)) + 1).tolist(), len(batch)], []
        row_bounds = np.searchsorted(rows.positions, bounds).tolist()
        for records, kept in zip(pairwise(bounds), pairwise(row_bounds), strict=True):
            partition = self._partitions.owned[int(batch.partitions[records[0]])]
            spans.append(
                PartitionSlice(partition.number, partition.cards, partition.committed, slice(*records), range(*kept))
            )
        return rows, spans

    def _aggregate(
        self, batch: InputBatch, rows: ValidatedBatch, spans: list[PartitionSlice], replayed: Array
    ) -> ValidatedBatch:
        moves, partition_map = self._partitions.moves, self._partitions.partition_map
        offsets, repeats, rebuilt = batch.offsets[rows.positions], self._aggregator.repeats, int(replayed.sum())
        self._health.count(skipped_records=int((skipped(rows, len(batch)) & ~replayed).sum()))

        def split_cards() -> set[str]:
            return partition_map.split | moves.out_of_order if moves and moves.out_of_order else partition_map.split

        card_ids = rows.batch["card_id"]
        parts = moves.merging(spans, card_ids, offsets) if moves else [(each.cards, each.rows) for each in spans]
        entities = self._windows.values(spans, offsets)
        rows = self._aggregator.aggregate(rows, offsets, parts, replayed[rows.positions], split_cards, entities)
        self._health.count(records=len(batch) - rebuilt, rebuilt_records=rebuilt)
        self._health.count(repeats=self._aggregator.repeats - repeats)
        return rows

    def _undecided(self, batch: InputBatch) -> dict[int, range]:
        """Returns the offsets that need an output, for each partition that has any here."""
        owned, ranges = self._partitions.owned, batch.offset_ranges().items()
        undecided = {each: range(max(found.start, owned[each].committed), found.stop) for each, found in ranges}
        return {partition: offsets for partition, offsets in undecided.items() if offsets}


def _computable(kafka: Transport, features: FeatureSet) -> FeatureSet:
    """Leaves out the features that need the card key if this worker lacks it, so that a new rule stops no decision."""
    keyed = {
        feature.name
        for feature in features.entity_features + features.label_features
        if any(features.entities[name] not in UNKEYED for name in features.entities_of(feature))
    }
    try:
        if keyed:
            checked_tokens(kafka).entity_secret()
    except BadSetting as error:
        log.error("This worker goes on without %s. %s", ", ".join(sorted(keyed)), error)
        return features.with_names(name for name in features.names if name not in keyed)
    return features


def _compile_kernels(aggregator: Aggregator) -> None:
    """Runs every kernel once. Compiling takes seconds, which a worker should spend before it is given partitions."""
    cards = CardCache(aggregator.plan)
    aggregator.aggregate(decode_transactions([_PAYMENT], 0), np.zeros(1, np.int64), [(cards, range(1))])
    states = cards.checkpoint(0, 1).states(0, 1)
    CardCache(aggregator.plan, lambda _: states).slots(pa.array(["c"]))
    compile_searches()
