"""The events that moved cards brought to a partition, kept on the history topic so that a rebuild merges them again."""

import heapq
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import groupby, repeat
from operator import itemgetter

import numpy as np
import pyarrow as pa

from fraudstream_aggregator.state.cache import CardCache
from fraudstream_aggregator.state.histories import KEY, WIDTH
from fraudstream_aggregator.state.index import NO_CARD
from fraudstream_aggregator.state.redis_store import STATE_FORMAT
from fraudstream_core.kafka import headers
from fraudstream_core.kafka.records import OutputBatch, Records
from fraudstream_core.kafka.topics import candidate_partitions
from fraudstream_core.kafka.transport import Transport
from fraudstream_schemas.columns import Array
from fraudstream_schemas.errors import require_format

_ROW_BYTES = 8 * WIDTH


class Changelog:
    """Holds tables of histories, in which a card's key is the offset of the record that needed its events."""

    def __init__(self, kafka: Transport, topic_id: str, partition: int, replayed: range) -> None:
        self._kafka, self._key = kafka, f"moved/{topic_id}/{partition}"
        count = len(kafka.partitions(kafka.history_topic))
        self._partition, self._tables = partition % count, deque[Array]()
        self._readers = [self._read(each, replayed) for each in candidate_partitions(partition, count) if replayed]
        self._stored = iter(heapq.merge(*self._readers, key=lambda table: table[0, KEY]))
        self._read_past(-1)

    def close(self) -> None:
        for reader in self._readers:
            reader.close()

    def add(self, table: Array, output: OutputBatch) -> None:
        self._tables.append(table)
        topic = self._kafka.history_topic
        header = {headers.MOVED: str(table[0, KEY]), headers.FORMAT: str(STATE_FORMAT)}
        rows = self._kafka.size_limits.value_bytes(topic) // _ROW_BYTES
        values = [table[start : start + rows].tobytes() for start in range(0, len(table), rows)]
        output.add(Records(topic, values, repeat(self._key), repeat(self._partition), header))

    def merge(self, cards: CardCache, span: range, offsets: Array, card_ids: pa.Array) -> Iterator[range]:
        """Yields the span in parts. Before each, it merges the histories that the part's moved cards have brought."""
        start, read = span.start, offsets[span.start : span.stop]
        last = int(read.max(initial=-1))
        self._read_past(last)
        while self._tables and self._tables[0][0, KEY] <= last:
            table = self._tables.popleft()
            due = table[:, KEY] <= last
            if not due.all():
                self._tables.appendleft(table[~due])
            keys = np.intersect1d(table[due, KEY], read)
            rows = span.start + read.searchsorted(keys)
            if len(rows) and rows[0] > start:
                yield range(start, start := int(rows[0]))
            slots = cards.slots(card_ids.take(rows))
            # A stored card can be ahead of its marker, and then has these events already.
            if (behind := (slots != NO_CARD) & (cards.last_offsets(slots.clip(0)) < keys)).any():
                cards.merge(slots[behind], keys[behind], table[np.isin(table[:, KEY], keys[behind])])
        yield range(start, span.stop)

    def _read_past(self, offset: int) -> None:
        while not self._tables or self._tables[-1][0, KEY] <= offset:
            if (table := next(self._stored, None)) is None:
                return
            self._tables.append(table)

    def _read(self, partition: int, replayed: range) -> Generator[Array]:
        with closing(self._kafka.read_all(self._kafka.history_topic, {partition: 0}, await_open=True)) as messages:
            ours = ((headers.numbers(each), each.value) for each in messages if each.key == self._key.encode())
            for header, pieces in groupby(ours, itemgetter(0)):
                require_format("A moved card's state", header.get(headers.FORMAT, 0), STATE_FORMAT)
                data = b"".join(value or b"" for _, value in pieces)
                table = np.frombuffer(data, np.int64, len(data) // _ROW_BYTES * WIDTH).reshape(-1, WIDTH)
                if len(table := table[(table[:, KEY] >= replayed.start) & (table[:, KEY] < replayed.stop)]):
                    yield table
