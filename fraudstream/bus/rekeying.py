"""Copies a topic that is not keyed by card onto the transactions topic, each record exactly once."""

from typing import Any

import numpy as np

from fraudstream.bus.commits import Outbox
from fraudstream.bus.control import ControlListener
from fraudstream.bus.dead_letters import dead_letter
from fraudstream.bus.entry import entry_to, skipped
from fraudstream.bus.kafka import Kafka
from fraudstream.bus.loop import Handled
from fraudstream.bus.pulse import Pulse
from fraudstream.bus.stateless import Stateless
from fraudstream_schemas.columns import times_ms
from fraudstream_schemas.encoding import encode


class Rekeying(Stateless):
    role = "rekeyer"

    def __init__(self, kafka: Kafka, pulse: Pulse, _listener: ControlListener) -> None:
        self.topic, self._topics = kafka.settings.rekey_from or "", kafka.topics
        self._entry, self._pulse = entry_to(kafka), pulse
        self._partitions = len(kafka.partitions(kafka.topics.transactions))

    def handle(self, messages: list[Any]) -> Handled:
        rows, outbox = self._entry.transactions(messages), Outbox()
        # A card's payments come from several partitions, in no order between them.
        batch = rows.batch.take(np.argsort(times_ms(rows.batch), kind="stable"))
        outbox.add(self._topics.transactions, *self._entry.records(batch, self._partitions))
        letters = [dead_letter(self._entry, messages[each.position], each) for each in sorted(rows.refusals)]
        outbox.add(self._topics.dead_letters, encode(letters))
        self._pulse.counts.update(records=len(messages), dead_letters=len(letters))
        self._pulse.counts["skipped_records"] += int(skipped(rows, len(messages)).sum())
        return self._done_with(messages, outbox)
