"""Copies a topic that is not keyed by card onto the transactions topic, each record exactly once."""

from typing import Any

import numpy as np

from fraudstream_core.control.listener import ControlListener
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.kafka.commits import OutputBatch
from fraudstream_core.metrics import RoleHealth
from fraudstream_core.serde.ingest import ingest_serde, skipped
from fraudstream_core.worker.dead_letters import dead_letter
from fraudstream_core.worker.loop import Processed
from fraudstream_core.worker.sizing import letter_values
from fraudstream_core.worker.stateless import StatelessProcessor
from fraudstream_schemas.columns import times_ms
from fraudstream_schemas.validation import ValidatedBatch


class RepartitionProcessor(StatelessProcessor):
    role = "rekeyer"

    def __init__(self, kafka: Kafka, health: RoleHealth, _listener: ControlListener) -> None:
        self.topic, self._topics = kafka.settings.rekey_from or "", kafka.topics
        self._kafka, self._entry, self._health = kafka, ingest_serde(kafka), health

    def handle(self, messages: list[Any]) -> Processed:
        rows, output, topic = self._entry.transactions(messages), OutputBatch(), self._topics.transactions
        # A card's payments come from several partitions, in no order between them.
        order = np.argsort(times_ms(rows.batch), kind="stable")
        rows = ValidatedBatch(rows.batch.take(order), rows.positions[order], rows.rejections)
        partitions, limit = self._kafka.partition_count(topic), self._kafka.size_limits.value_bytes(topic)
        records = self._entry.records(rows.batch, partitions)
        if max(map(len, records[0]), default=0) > limit:
            too_large = np.array(list(map(len, records[0]))) > limit
            rows = rows.rejecting(too_large, "too_large", f"{topic} takes records of at most {limit:,} bytes")
            records = self._entry.records(rows.batch, partitions)
        output.add(topic, *records)
        letters = [dead_letter(self._entry, messages[each.position], each) for each in sorted(rows.rejections)]
        output.add(self._topics.dead_letters, letter_values(self._kafka, letters))
        self._health.counts.update(records=len(messages), dead_letters=len(letters))
        self._health.counts["skipped_records"] += int(skipped(rows, len(messages)).sum())
        return self._done_with(messages, output)
