"""A transport in memory, with Kafka's rules for transactions and groups, for tests that need no broker."""

import secrets
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from threading import Condition
from typing import Any, Literal

from fraudstream_core.kafka import headers, transport
from fraudstream_core.kafka.records import Commit, InputBatch, Record, Records, TopicPartition
from fraudstream_core.kafka.topics import TopicPlan
from fraudstream_core.kafka.transport import (
    END,
    NO_OPTIONS,
    Fenced,
    KafkaFailure,
    Options,
    RebalanceListener,
    SettingsType,
)
from fraudstream_schemas.errors import Unreachable


@dataclass
class _Transaction:
    state: Literal["open", "committed", "aborted"] = "open"
    partitions: set[TopicPartition] = field(default_factory=set)
    offsets: dict[tuple[str, TopicPartition], Commit] = field(default_factory=dict)


# A record, or None for a transaction's marker, which takes an offset too.
_LogEntry = tuple[Record | None, _Transaction]


class MemoryTransport(transport.Transport[SettingsType]):
    """Has all of the installation's topics. Threads that share it see each other's records."""

    def __init__(self, settings: SettingsType, max_message_bytes: int = 2**20) -> None:
        super().__init__(settings)
        self.max_message_bytes, self.changed, self._id = max_message_bytes, Condition(), secrets.token_hex(8)
        self.logs = {plan.name: [list[_LogEntry]() for _ in range(plan.partitions)] for plan in self.plans.values()}
        self.groups = defaultdict[str, list["_Member"]](list)
        self.group_offsets: dict[tuple[str, TopicPartition], Commit] = {}
        self.producers: dict[str | None, _Producer] = {}

    def open_reader(self, options: Options = NO_OPTIONS) -> transport.Reader:
        return _Reader(self)

    def join_group(
        self, role: str, topic: str, listener: RebalanceListener, options: Options = NO_OPTIONS
    ) -> "_Member":
        return _Member(self, role, topic, listener)

    def open_producer(self, transactional_id: str | None = None, options: Options = NO_OPTIONS) -> transport.Producer:
        with self.changed:
            if transactional_id and (last := self.producers.get(transactional_id)):
                last.close()
            producer = self.producers[transactional_id] = _Producer(self, transactional_id)
        return producer

    def partitions(self, topic: str) -> list[int]:
        if topic not in self.logs:
            raise Unreachable(f"There is no topic {topic}")
        return list(range(len(self.logs[topic])))

    def partitions_of(self, keys: list[str], count: int) -> list[int]:
        return [zlib.crc32(key.encode()) % count for key in keys]

    def topic_id(self, topic: str) -> str:
        return f"{self._id}-{topic}"

    def missing_topics(self) -> list[TopicPlan]:
        return []

    def offsets(self, topic: str, end: bool = True, stable: bool = False) -> dict[int, int]:
        def last(log: list[_LogEntry]) -> int:
            return next((offset for offset, (_, each) in enumerate(log) if stable and each.state == "open"), len(log))

        return {partition: last(self.logs[topic][partition]) if end else 0 for partition in self.partitions(topic)}

    def commits(self, role: str, topic: str, await_open: bool = False) -> dict[int, Commit]:
        def settled() -> bool:
            return all(key[0] != role for each in self.producers.values() for key in each.transaction.offsets)

        with self.changed:
            self.changed.wait_for(lambda: not await_open or settled())
            found = {tp.partition: self.group_offsets.get((role, tp)) for tp in self.topic_partitions(topic)}
        return {partition: commit for partition, commit in found.items() if commit}

    def members(self, role: str) -> int:
        return len(self.groups[role])

    def _max_message_bytes(self) -> dict[str, int | None]:
        return dict.fromkeys(self.logs, self.max_message_bytes)


class _Reader(transport.Reader):
    def __init__(self, broker: MemoryTransport) -> None:
        super().__init__(broker)
        self._broker, self.paused = broker, set[TopicPartition]()

    def close(self) -> None:
        self.positions.clear()

    def assign(self, starts: Mapping[TopicPartition, int]) -> None:
        ends = {tp: self._broker.offsets(tp.topic, stable=True)[tp.partition] for tp in starts}
        self.positions |= {tp: ends[tp] if start == END else max(0, start) for tp, start in starts.items()}

    def _assign(self, starts: Mapping[TopicPartition, int]) -> None: ...

    def _unassign(self, tp: TopicPartition) -> None: ...

    def _fetch(self, seconds: float, limit: int) -> tuple[dict[str, InputBatch], dict[TopicPartition, int]]:
        records, ends = list[Record](), {}

        def arrived() -> bool:
            for tp in self.positions.keys() - self.paused:
                start, end = self.positions[tp], self._broker.offsets(tp.topic, stable=True)[tp.partition]
                entries = self._broker.logs[tp.topic][tp.partition][start:end]
                records.extend(record for record, each in entries if record and each.state == "committed")
                if len(records) <= limit and (start < end or tp not in self.at_end):
                    ends[tp] = end
            return bool(records or ends)

        with self._broker.changed:
            self._broker.changed.wait_for(arrived, seconds)
        del records[limit:]
        topics = {record.topic for record in records}
        return {name: InputBatch.of(name, [each for each in records if each.topic == name]) for name in topics}, ends


class _Member(transport.GroupMember):
    """Partitions are dealt out in the order of joining. One changes hands once its owner has polled, or is expelled."""

    def __init__(self, broker: MemoryTransport, role: str, topic: str, listener: RebalanceListener) -> None:
        self.role, self._broker, self._topic, self._listener = role, broker, topic, listener
        self._group, self._reader = broker.groups[role], _Reader(broker)
        self.owned: list[int] | None = None
        self._group.append(self)

    def expel(self) -> None:
        """Does what the broker does to a member whose session has timed out."""
        self._group.remove(self)

    def poll(self, seconds: float, limit: int = 1) -> InputBatch:
        if self not in self._group:
            self._give_up(self._listener.on_lost)
            self._group.append(self)
        wanted = self._broker.partitions(self._topic)[self._group.index(self) :: len(self._group)]
        if self.owned not in (None, wanted):
            self._give_up(self._listener.on_revoke)
        if self.owned is None and not any(set(wanted).intersection(each.owned or ()) for each in self._group):
            self.owned = wanted
            for partition, offset in self._listener.on_assign(wanted).items():
                self.seek(partition, offset)
        return self._reader.poll(seconds, limit).get(self._topic, InputBatch.of(self._topic))

    def seek(self, partition: int, offset: int) -> None:
        self._reader.assign({TopicPartition(self._topic, partition): offset})

    def pause(self, partitions: Collection[int]) -> None:
        self._reader.paused.update(TopicPartition(self._topic, each) for each in partitions)

    def resume(self, partitions: Collection[int]) -> None:
        self._reader.paused.difference_update(TopicPartition(self._topic, each) for each in partitions)

    def positions(self) -> dict[int, int]:
        return {tp.partition: offset for tp, offset in self._reader.positions.items()}

    def lag(self) -> int:
        ends = self._broker.offsets(self._topic)
        return sum(ends[partition] - offset for partition, offset in self.positions().items())

    def commits(self, partitions: Collection[int]) -> dict[int, Commit]:
        commits = self._broker.commits(self.role, self._topic, await_open=True)
        return {partition: commits[partition] for partition in partitions if partition in commits}

    def group_metadata(self) -> Any:
        return self, self.owned

    def close(self) -> None:
        if self in self._group:
            self.expel()

    def _give_up(self, callback: Callable[[], None]) -> None:
        callback()
        self.owned, self._reader = None, _Reader(self._broker)


class _Producer(transport.Producer):
    def __init__(self, broker: MemoryTransport, transactional_id: str | None) -> None:
        self._broker, self._id, self.transaction = broker, transactional_id, _Transaction("committed")
        self._deliveries: list[Callable[[], None]] = []

    @property
    def unsent(self) -> int:
        return len(self._deliveries)

    def send(self, records: Records, on_delivery: transport.OnDelivery | None = None) -> None:
        records, topic, logs = records.as_objects(), records.topic, self._broker.logs[records.topic]
        kept = {name: text.encode() for name, text in (records.headers or {}).items() if name in headers.READ}
        absent: Iterable[Any] = repeat(None)
        timestamps = records.timestamps_ms or repeat(int(time.time() * 1000))
        rows = zip(records.values, records.keys or absent, records.partitions or absent, timestamps, strict=False)
        with self._broker.changed:
            self._check()
            for value, key, partition, timestamp_ms in rows:
                if len(value or b"") > self._broker.max_message_bytes:
                    raise transport.RecordTooLarge(f"A record is too large for {topic}")
                partition = self._broker.partitions_of([key or ""], len(logs))[0] if partition is None else partition
                offset, key_bytes = len(logs[partition]), None if key is None else key.encode()
                record = Record(topic, partition, offset, timestamp_ms, key_bytes, value, kept)
                logs[partition].append((record, self.transaction))
                self.transaction.partitions.add(TopicPartition(topic, partition))
                self._deliveries += [partial(on_delivery, None, partition, offset)] if on_delivery else []
            self._broker.changed.notify_all()

    def flush(self, seconds: float) -> str | None:
        while self._deliveries:
            self._deliveries.pop(0)()
        return None

    def begin(self) -> None:
        self._check(in_transaction=False)
        self.transaction = _Transaction()

    def send_offsets(self, offsets: Mapping[TopicPartition, Commit], group_metadata: Any) -> None:
        member, owned = group_metadata
        with self._broker.changed:
            self._check()
            if member not in self._broker.groups[member.role] or member.owned is not owned:
                raise KafkaFailure("The consumer's assignment is outdated")
            self.transaction.offsets |= {(member.role, tp): commit for tp, commit in offsets.items()}

    def commit(self) -> None:
        with self._broker.changed:
            self._check()
            self._broker.group_offsets |= self.transaction.offsets
            self._end("committed")

    def close(self, seconds: float = 0) -> None:
        with self._broker.changed:
            if self.transaction.state == "open":
                self._end("aborted")

    def _end(self, state: Literal["committed", "aborted"]) -> None:
        self.transaction.state, self.transaction.offsets = state, {}
        for topic, partition in self.transaction.partitions:
            self._broker.logs[topic][partition].append((None, self.transaction))
        self._broker.changed.notify_all()

    def _check(self, in_transaction: bool = True) -> None:
        if self._id and self._broker.producers[self._id] is not self:
            raise Fenced("Another producer has taken this transactional id")
        if self._id and (self.transaction.state == "open") != in_transaction:
            raise KafkaFailure("The call does not fit the transaction's state")
