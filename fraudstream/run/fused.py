"""A fused worker runs the aggregator and the scorer in one Kafka transaction.

It may take the place of an aggregator that ran apart and left batches unscored. That one's commits have the metadata
`UNSCORED`. The fused worker commits instead the offsets of the features topic before which those batches lie, and
runs a scorer beside itself until they are passed.
"""

import logging
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Event

from fraudstream_aggregator.service import UNSCORED, Downstream
from fraudstream_aggregator.settings import AggregatorSettings
from fraudstream_core.kafka.topics import candidate_partitions
from fraudstream_core.kafka.transport import Transport
from fraudstream_core.metrics import RoleHealth
from fraudstream_core.worker.processor import PartitionAssignment
from fraudstream_schemas.errors import Unreachable
from fraudstream_scorer.service import DecisionWriter

log = logging.getLogger(__name__)


class UnscoredBacklog:
    def __init__(self, kafka: Transport) -> None:
        self._kafka = kafka
        # For a partition of the transactions topic, the backlog's end in each partition of the features topic.
        self._ends: dict[int, dict[int, int]] = {}

    def on_assign(self, assignments: list[PartitionAssignment]) -> None:
        topic = self._kafka.topics.features
        ends = self._kafka.offsets(topic) if any(each.metadata for each in assignments) else {}
        self._ends = {each.partition: found for each in assignments if (found := _backlog_ends(each, ends))}

    def commit_metadata(self, partition: int) -> str:
        return " ".join(f"{each}:{offset}" for each, offset in self._ends.get(partition, {}).items())

    def run(self, scorer: Callable[[Event], None], stop: Event) -> None:
        """Runs the scorer whenever there is a backlog."""
        while not stop.wait(0.2):
            if self._ends:
                self._score(scorer, stop)

    def _score(self, scorer: Callable[[Event], None], stop: Event) -> None:
        log.info("Scoring the features that were left when the aggregator ran apart")
        finished = Event()
        with ThreadPoolExecutor(1, "backlog") as pool:
            scoring = pool.submit(scorer, finished)
            try:
                while self._ends and not scoring.done() and not stop.wait(1):
                    # The workers report an outage, and this asks again.
                    with suppress(Unreachable):
                        self._drop_scored()
            finally:
                finished.set()
        scoring.result()

    def _drop_scored(self) -> None:
        ends, scored = self._ends, self._kafka.committed("scorer", self._kafka.topics.features)
        for partition, offsets in list(ends.items()):
            if all(scored.get(each, 0) >= offset for each, offset in offsets.items()):
                del ends[partition]


class FusedScorer(DecisionWriter, Downstream):
    """The scorer as the aggregator's downstream stage. `ready`, `start` and `process` are the `DecisionWriter`'s."""

    scores = True

    def __init__(self, kafka: Transport[AggregatorSettings], health: RoleHealth, backlog: UnscoredBacklog) -> None:
        super().__init__(kafka, kafka.settings.features, health)
        self.control_handlers, self._backlog = (self.controls,), backlog

    def on_assign(self, assignments: list[PartitionAssignment]) -> None:
        self._backlog.on_assign(assignments)

    def commit_metadata(self, partition: int) -> str:
        return self._backlog.commit_metadata(partition)


def _backlog_ends(assignment: PartitionAssignment, ends: dict[int, int]) -> dict[int, int]:
    # Version 0.1.0 committed a single offset.
    if assignment.metadata == UNSCORED or assignment.metadata.isdecimal():
        return {each: ends[each] for each in candidate_partitions(assignment.partition, len(ends))}
    return {int(each): int(offset) for each, offset in re.findall(r"(\d+):(\d+)", assignment.metadata)}
