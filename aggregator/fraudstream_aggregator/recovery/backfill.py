"""Backfills card history that predates the transactions topic, through the history topic.

A partition's state is always its history followed by its log, so it can be rebuilt at any time. Each batch names
the offset at which the log began when it was sent. Once retention has moved that, the two no longer join.
"""

import logging
from collections.abc import Iterator
from itertools import chain, repeat

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_aggregator.recovery.clock_check import ClockCheck
from fraudstream_aggregator.recovery.log import RecoveryLog
from fraudstream_aggregator.state.redis_store import PartitionStore
from fraudstream_core.hashing import fingerprints
from fraudstream_core.kafka import headers
from fraudstream_core.kafka.records import OutputBatch, Records
from fraudstream_core.kafka.topics import candidate_partitions
from fraudstream_core.kafka.transport import TIMEOUT_SECONDS, Transport
from fraudstream_core.pan.key_check import checked_tokens
from fraudstream_core.redis_client import connect_redis
from fraudstream_core.serde.ingest import ingest_serde
from fraudstream_core.worker.outputs import batch_values
from fraudstream_schemas.codecs.arrow import InvalidBatch, read_batch
from fraudstream_schemas.columns import TRANSACTIONS, times_ms, to_numpy
from fraudstream_schemas.errors import BadFile
from fraudstream_schemas.time import DAY_MS, to_date

log = logging.getLogger(__name__)

# The most that a broker allows by default.
_TRANSACTION_TIMEOUT_MS = 900_000
# A row with none of these is in no window.
_KEY_COLUMNS = ("card_id", "merchant_id", "device_id", "texts")


class Backfill:
    """Sends history in one transaction, without the rows that the log holds too."""

    def __init__(self, kafka: Transport) -> None:
        self._kafka, self._redis = kafka, connect_redis(kafka.settings)
        self._tokens = checked_tokens(kafka)
        self._tokens.check_key()
        self._log_starts = kafka.offsets(kafka.topics.transactions, end=False)
        self._history_partitions = len(kafka.partitions(kafka.history_topic))
        ids, times = [np.empty(0, np.int64)], []
        for batch in filter(len, chain(_yet_to_be_rekeyed(kafka), _transactions(kafka, kafka.topics.transactions))):
            ids.append(fingerprints(batch["transaction_id"]))
            times.append(int(np.median(times_ms(batch)[:101])))
        self._logged_ids, self._log_begins_ms = np.unique(np.concatenate(ids)), min(times, default=0)
        self._latest_ms = self.rows = 0
        options = {"transaction.timeout.ms": _TRANSACTION_TIMEOUT_MS}
        self._producer = kafka.open_producer(kafka.group("warmer"), options)
        self._producer.begin()

    def add(self, batch: pa.RecordBatch) -> None:
        batch = self._tokens.tokenise(batch)
        self._latest_ms = times_ms(batch).max(initial=self._latest_ms)
        ids = fingerprints(batch["transaction_id"])
        logged = self._logged_ids.searchsorted(ids, "left") < self._logged_ids.searchsorted(ids, "right")
        batch = batch.select(TRANSACTIONS.names).cast(TRANSACTIONS)
        has_a_key = np.any([to_numpy(batch[name].is_valid()) for name in _KEY_COLUMNS], axis=0)
        batch = batch.filter(~logged & has_a_key)
        cards = batch["card_id"].fill_null("").dictionary_encode()
        partitions = self._tokens.partitions_for(cards.dictionary.to_pylist(), len(self._log_starts))
        sources = np.array(partitions, np.int64)[to_numpy(cards.indices)]
        for source in np.unique(sources).tolist():
            header = {headers.SOURCE: str(source), headers.SOURCE_OFFSET: str(self._log_starts[source])}
            values = batch_values(self._kafka, self._kafka.history_topic, batch.filter(sources == source))
            partition = source % self._history_partitions
            self._producer.send(Records(self._kafka.history_topic, values, None, repeat(partition), header))
        self._producer.flush(TIMEOUT_SECONDS)
        self.rows += len(batch)

    def finish(self) -> None:
        """Commits, and drops the state in Redis, which makes the workers build it again with the history."""
        if self._latest_ms < self._log_begins_ms - DAY_MS:
            self.close()
            raise BadFile(
                f"The history ends on {to_date(self._latest_ms)}, but {self._kafka.topics.transactions} begins on "
                f"{to_date(self._log_begins_ms)}. The windows would miss the days between, so nothing was changed."
            )
        self._producer.commit()
        for partition in self._log_starts if self.rows else ():
            PartitionStore(self._redis, self._kafka.settings.bus.namespace, partition, "").claim(discard=True)

    def close(self) -> None:
        """Aborts what has not been committed. Left open, it would hold up readers of the topic for 15 minutes."""
        self._producer.close()


def history_before(kafka: Transport, source: int, log_start: int, await_open: bool = False) -> Iterator[pa.RecordBatch]:
    """Yields the backfilled batches of a transactions partition, if they were sent for this `log_start`.

    An open transaction of `warm` can last for minutes, and needs no wait: its commit makes the workers start again.
    `await_open` is for when workers write to the topic too, since a transaction of theirs can hide that commit.
    """
    partitions, stale = candidate_partitions(source, len(kafka.partitions(kafka.history_topic))), False
    for message in chain(*(kafka.read_all(kafka.history_topic, {each: 0}, await_open) for each in partitions)):
        header = headers.numbers(message)
        if header.get(headers.SOURCE) != source:
            continue
        if stale := header.get(headers.SOURCE_OFFSET) != log_start:
            continue
        try:
            yield checked_tokens(kafka).tokenise(read_batch(message.value))
        except InvalidBatch as error:
            log.error("Offset %s of %s is ignored: %s", message.offset, kafka.history_topic, error)
    if stale:
        log.warning("The history of partition %d no longer joins its log. Run `fraudstream warm` again.", source)


def card_transactions(kafka: Transport, card_id: str) -> Iterator[pa.RecordBatch]:
    """A card's records of the log that the workers accepted. Those of several partitions are merged as workers do."""
    recovery, batches, origins = RecoveryLog.if_exists(kafka), [], []
    clock_check = ClockCheck(recovery) if recovery else None
    for batch in kafka.read_batches(kafka.topics.transactions):
        rows = ingest_serde(kafka).transactions(batch)
        if clock_check:
            rows = clock_check.reject_future(rows, batch, OutputBatch())
        rows = rows.dropping(~to_numpy(pc.equal(rows.batch["card_id"], card_id).fill_null(False)))
        batches.append(rows.batch)
        origins.append(np.stack([batch.partitions, batch.timestamps_ms])[:, rows.positions])
    if batches:
        partitions, stamps = np.hstack(origins)
        for partition in np.unique(partitions):
            stamps[partitions == partition] = np.maximum.accumulate(stamps[partitions == partition])
        yield pa.concat_batches(batches).take(np.lexsort((partitions, stamps)))


def _yet_to_be_rekeyed(kafka: Transport) -> Iterator[pa.RecordBatch]:
    """The records that will be copied to the log. As history, they would come as repeats and get no decision."""
    if source := kafka.settings.rekey_from:
        yield from _transactions(kafka, source, kafka.offsets(source, end=False) | kafka.committed("rekeyer", source))


def _transactions(kafka: Transport, topic: str, starts: dict[int, int] | None = None) -> Iterator[pa.RecordBatch]:
    """A topic's readable records, with those of open transactions once they are committed."""
    return (ingest_serde(kafka).transactions(each).batch for each in kafka.read_batches(topic, starts, await_open=True))
