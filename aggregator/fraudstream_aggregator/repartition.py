"""Copies a topic that is not keyed by card onto the transactions topic, each record exactly once."""

import numpy as np

from fraudstream_core.kafka.records import InputBatch, Records
from fraudstream_core.kafka.transport import Transport
from fraudstream_core.metrics import RoleHealth
from fraudstream_core.serde.ingest import ingest_serde, skipped
from fraudstream_core.worker.dead_letters import dead_letters
from fraudstream_core.worker.outputs import dead_letter_records
from fraudstream_core.worker.processor import Processed, Processor, output_with_offsets
from fraudstream_schemas.columns import times_ms
from fraudstream_schemas.validation import ValidatedBatch


class RepartitionProcessor(Processor):
    role = "rekeyer"

    def __init__(self, kafka: Transport, health: RoleHealth) -> None:
        self.topic = kafka.settings.rekey_from or ""
        self._kafka, self._serde, self._health = kafka, ingest_serde(kafka), health

    def process(self, batch: InputBatch) -> Processed:
        rows, output, topic = (
            self._serde.transactions(batch),
            output_with_offsets(batch),
            self._kafka.topics.transactions,
        )
        # A card's payments come from several partitions, in no order between them.
        order = np.argsort(times_ms(rows.batch), kind="stable")
        rows = ValidatedBatch(rows.batch.take(order), rows.positions[order], rows.rejections)
        partitions, limit = self._kafka.partition_count(topic), self._kafka.size_limits.value_bytes(topic)
        records = self._serde.encode_transactions(rows.batch, partitions)
        if max(map(len, records[0]), default=0) > limit:
            too_large = np.array(list(map(len, records[0]))) > limit
            rows = rows.rejecting(too_large, "too_large", f"{topic} takes records of at most {limit:,} bytes")
            records = self._serde.encode_transactions(rows.batch, partitions)
        output.add(Records(topic, *records))
        output.add(dead_letter_records(self._kafka, dead_letters(self._serde, batch, rows.rejections)))
        self._health.count(records=len(batch), dead_letters=len(rows.rejections))
        self._health.count(skipped_records=int(skipped(rows, len(batch)).sum()))
        return Processed(output)
