"""The scorer on Kafka: it decides on rows with features, and writes decisions and alerts."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from fraudstream_aggregator.features.definitions import FeaturePolicy
from fraudstream_core.control.index import key_of
from fraudstream_core.control.listener import ControlListener
from fraudstream_core.control.records import try_decode_control
from fraudstream_core.kafka import headers
from fraudstream_core.kafka.records import InputBatch, OutputBatch, Record, Records
from fraudstream_core.kafka.transport import Transport
from fraudstream_core.metrics import RoleHealth
from fraudstream_core.pan.card_numbers import compile_searches
from fraudstream_core.serde.ingest import ingest_serde
from fraudstream_core.worker.dead_letters import dead_letter
from fraudstream_core.worker.outputs import FeatureWriter, alert_values, dead_letter_records
from fraudstream_core.worker.processor import PartitionAssignment, Processed, Processor, output_with_offsets
from fraudstream_schemas.codecs.arrow import InvalidBatch, read_batch
from fraudstream_schemas.codecs.json import encode, record_keys, to_structs
from fraudstream_schemas.codecs.json_rows import encode_rows
from fraudstream_schemas.columns import Array, with_column
from fraudstream_schemas.control import Release
from fraudstream_schemas.events import Alert, DeadLetter, Decision, Transaction
from fraudstream_schemas.validation import Rejection, ValidatedBatch
from fraudstream_scorer.controls import ScorerControls
from fraudstream_scorer.model.bundle import Bundle
from fraudstream_scorer.stage import score

log = logging.getLogger(__name__)


class DecisionWriter:
    """Scores rows, and adds their decisions and alerts to an output batch. A fused worker uses it directly."""

    def __init__(self, kafka: Transport, features: FeaturePolicy, health: RoleHealth) -> None:
        self._kafka, self._serde, self._health = kafka, ingest_serde(kafka), health
        self.controls = ScorerControls(features, self._serde.tokens.entity_secret)

    @property
    def ready(self) -> bool:
        return self.controls.releases.latest() is not None

    def start(self) -> None:
        """Compiles the kernels that loading the model has not run, before any partition waits for them."""
        compile_searches()
        if latest := self.controls.releases.latest():
            latest.model.contributions(latest.model.check_matrix)
        else:
            log.warning("No model yet, so the scorer waits. Make one live with `fraudstream train FILE --promote`.")

    def process(self, rows: ValidatedBatch, timestamps_ms: Array, output: OutputBatch) -> ValidatedBatch:
        """Returns the rows with their decisions. `timestamps_ms` are those of the input records."""
        if not len(rows.batch):
            return rows
        scored, topics, framing = score(rows, self.controls), self._kafka.topics, self._serde.framing
        batch, alerts = scored.rows.batch, scored.alerts()
        ids = self._serde.tokens.decrypt_ids(batch["transaction_id"])
        decisions = encode_rows(Decision, with_column(batch, "transaction_id", ids))
        output.add(Records(topics.decisions, framing.write(topics.decisions, Decision, decisions), record_keys(batch)))
        values = alert_values(self._kafka, alerts, partial(framing.write, topics.alerts, Alert))
        output.add(Records(topics.alerts, values, [alert.card_id or alert.transaction_id for alert in alerts]))
        output.on_commit.append(partial(self._health.observe_latency, timestamps_ms[scored.rows.positions]))
        self._health.count(decisions=len(batch), alerts=len(alerts))
        return scored.rows


@contextmanager
def open_scorer(kafka: Transport, features: FeaturePolicy, health: RoleHealth) -> Iterator[Processor]:
    decisions = DecisionWriter(kafka, features, health)
    with ControlListener(kafka, decisions.controls) as listener:
        yield ScorerProcessor(kafka, health, listener, decisions)


class ScorerProcessor(Processor):
    """Reads the batches of features that aggregators wrote without decisions, and writes each again with them."""

    role = "scorer"

    def __init__(
        self, kafka: Transport, health: RoleHealth, listener: ControlListener, decisions: DecisionWriter
    ) -> None:
        self.topic, self._kafka, self._health, self._listener = kafka.topics.features, kafka, health, listener
        self._decisions, self._features, self._serde = decisions, FeatureWriter(kafka, scored=True), ingest_serde(kafka)

    @property
    def ready(self) -> bool:
        return self._decisions.ready

    def start(self) -> None:
        self._decisions.start()

    def on_assign(self, partitions: list[int], assignments: Callable[[], list[PartitionAssignment]]) -> dict[int, int]:
        self._listener.catch_up()
        return super().on_assign(partitions, assignments)

    def process(self, batch: InputBatch) -> Processed:
        if not self.ready:
            return Processed(OutputBatch(), {each: offsets.start for each, offsets in batch.offset_ranges().items()})
        output, letters = output_with_offsets(batch), list[DeadLetter]()
        for record in batch:
            if headers.numbers(record).get(headers.SCORED) != 1:
                letters += self._score(record, output)
        output.add(dead_letter_records(self._kafka, letters))
        self._health.count(records=len(batch), dead_letters=len(letters))
        return Processed(output)

    def checkpoint(self, await_commit: Callable[[], None], idle: bool) -> None:
        self._listener.check()

    def _score(self, record: Record, output: OutputBatch) -> list[DeadLetter]:
        header = headers.numbers(record)
        try:
            batch = read_batch(record.value)
            if headers.SOURCE not in header or "partial_history" not in batch.schema.names:
                raise InvalidBatch("no aggregator wrote it")
        except InvalidBatch as error:
            return [dead_letter(self._serde, record, Rejection(0, "malformed", str(error)))]
        self._listener.wait_for_offset(control := header.get(headers.CONTROL, 0))
        batch = self._serde.tokens.tokenise(batch)
        rows = self._decisions.process(ValidatedBatch.whole(batch), np.full(len(batch), record.timestamp_ms), output)
        self._features.add(output, rows.batch, header[headers.SOURCE], header.get(headers.SOURCE_OFFSET), control)
        rejected = batch.take(np.array([each.position for each in rows.rejections], np.int64))
        values = encode(to_structs(Transaction, rejected))
        return list(map(partial(dead_letter, self._serde, record), rows.rejections, values))


def read_bundle(kafka: Transport, release: Release) -> Bundle:
    controls = ScorerControls(FeaturePolicy())
    for record in kafka.read_all(kafka.topics.control):
        wanted = key_of(record).rpartition("/")[0] in (release.blob, release.own_blob)
        if wanted and (chunk := try_decode_control(record)):
            controls.apply(chunk)
    return Bundle.unzipped(release.model, controls.releases.zipped_bundle(release))
