"""Batches that an aggregator left unscored, when a fused worker takes its place.

Each commit of a partition carries a note. An aggregator that runs apart notes `UNSCORED`. A fused worker that finds
this notes the offsets of the features topic before which they all lie, and runs a scorer until those are passed.
"""

import logging
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Event

from confluent_kafka import KafkaException

from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.kafka.headers import partitions_for
from fraudstream_core.worker.loop import PartitionAssignment
from fraudstream_schemas.errors import Unreachable

log = logging.getLogger(__name__)

UNSCORED = "unscored"


def fused(kafka: Kafka) -> bool:
    """Whether the aggregators that committed last made the decisions too."""
    commits = kafka.commits("aggregator", kafka.topics.transactions)
    return bool(commits) and all(place.metadata != UNSCORED for place in commits)


class UnscoredBacklog:
    def __init__(self, kafka: Kafka) -> None:
        self._kafka = kafka
        # For a partition of the transactions topic, an offset by partition of the features topic.
        self._until: dict[int, dict[int, int]] = {}

    def adopt(self, places: list[PartitionAssignment]) -> None:
        ends = self._kafka.offsets(self._kafka.topics.features) if any(place.note for place in places) else {}
        self._until = {place.partition: until for place in places if (until := _until(place, ends))}

    def note(self, partition: int) -> str:
        return " ".join(f"{each}:{offset}" for each, offset in self._until.get(partition, {}).items())

    def run(self, scorer: Callable[[Event], None], stop: Event) -> None:
        while not stop.wait(0.2):
            if self._until:
                self._score(scorer, stop)

    def _score(self, scorer: Callable[[Event], None], stop: Event) -> None:
        log.info("Scoring the features that were left when the aggregator ran apart")
        finished = Event()
        with ThreadPoolExecutor(1, "leftovers") as pool:
            scoring = pool.submit(scorer, finished)
            try:
                while self._until and not scoring.done() and not stop.wait(1):
                    # The workers report an outage, and this asks again.
                    with suppress(KafkaException, Unreachable):
                        self._drop_scored()
            finally:
                finished.set()
        scoring.result()

    def _drop_scored(self) -> None:
        until, scored = self._until, self._kafka.committed("scorer", self._kafka.topics.features)
        for partition, offsets in list(until.items()):
            if all(scored.get(each, 0) >= offset for each, offset in offsets.items()):
                del until[partition]


def _until(place: PartitionAssignment, ends: dict[int, int]) -> dict[int, int]:
    # The first release noted one offset.
    if place.note == UNSCORED or place.note.isdecimal():
        return {each: ends[each] for each in partitions_for(place.partition, len(ends))}
    return {int(each): int(offset) for each, offset in re.findall(r"(\d+):(\d+)", place.note)}
