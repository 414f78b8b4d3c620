"""Copies a topic that is not keyed by card onto the transactions topic, each record exactly once."""

from typing import Any

import numpy as np

from fraudstream.bus.commits import Outbox
from fraudstream.bus.control import ControlListener
from fraudstream.bus.dead_letters import dead_letter
from fraudstream.bus.entry import entry_to, skipped
from fraudstream.bus.fitting import letter_values
from fraudstream.bus.kafka import Kafka
from fraudstream.bus.loop import Handled
from fraudstream.bus.pulse import Pulse
from fraudstream.bus.stateless import Stateless
from fraudstream_schemas.columns import times_ms
from fraudstream_schemas.decoding import Sifted


class Rekeying(Stateless):
    role = "rekeyer"

    def __init__(self, kafka: Kafka, pulse: Pulse, _listener: ControlListener) -> None:
        self.topic, self._topics = kafka.settings.rekey_from or "", kafka.topics
        self._kafka, self._entry, self._pulse = kafka, entry_to(kafka), pulse

    def handle(self, messages: list[Any]) -> Handled:
        rows, outbox, topic = self._entry.transactions(messages), Outbox(), self._topics.transactions
        # A card's payments come from several partitions, in no order between them.
        order = np.argsort(times_ms(rows.batch), kind="stable")
        rows = Sifted(rows.batch.take(order), rows.positions[order], rows.refusals)
        partitions, limit = self._kafka.partition_count(topic), self._kafka.size_limits.value_bytes(topic)
        records = self._entry.records(rows.batch, partitions)
        if max(map(len, records[0]), default=0) > limit:
            too_large = np.array(list(map(len, records[0]))) > limit
            rows = rows.refusing(too_large, "too_large", f"{topic} takes records of at most {limit:,} bytes")
            records = self._entry.records(rows.batch, partitions)
        outbox.add(topic, *records)
        letters = [dead_letter(self._entry, messages[each.position], each) for each in sorted(rows.refusals)]
        outbox.add(self._topics.dead_letters, letter_values(self._kafka, letters))
        self._pulse.counts.update(records=len(messages), dead_letters=len(letters))
        self._pulse.counts["skipped_records"] += int(skipped(rows, len(messages)).sum())
        return self._done_with(messages, outbox)
