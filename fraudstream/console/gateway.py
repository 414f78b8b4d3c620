"""Decides while the payment waits: sends it down the transactions topic, and watches for its decision."""

import asyncio
import hashlib
import time
from collections.abc import Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import chain
from threading import Event
from typing import NamedTuple

import msgspec
from sqlalchemy import bindparam, delete, select

from fraudstream.cli.terminal import now_ms
from fraudstream.console.db.database import Database, upsert
from fraudstream.console.db.tables import answers
from fraudstream.console.errors import Conflict, DeadlineExceeded, RequestError, Unavailable
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.kafka.records import Record, Records, TopicPartition
from fraudstream_core.kafka.transport import END, TIMEOUT_SECONDS, KafkaFailure
from fraudstream_core.pan.card_numbers import compile_searches
from fraudstream_core.serde.ingest import ingest_serde
from fraudstream_schemas.codecs.json import decode_transactions, to_structs
from fraudstream_schemas.events import DeadLetter, Transaction
from fraudstream_schemas.time import DAY_MS

MAX_WAITING = 20_000
KEPT_MS = DAY_MS
# How many of a partition's last decisions are searched for a repeat's first answer: few, then many.
LOOK_BACK = (5_000, 1_000_000)
_GIVE_UP_SECONDS, _PURGE_MS, _POLL_RECORDS = 300, 10_000, 10_000
_UNREADABLE = (ValueError, RecursionError, msgspec.DecodeError)
_STORED = select(answers.c.digest, answers.c.body).where(answers.c.transaction_id == bindparam("id"))


class _Named(msgspec.Struct, gc=False):
    transaction_id: str


class _Request(NamedTuple):
    """An id that holds a card number has one form on its decision, its `name`, and another wherever it is stored."""

    name: str
    stored_id: str
    given: Transaction
    stored_card: str | None
    digest: bytes
    value: bytes
    key: str
    partition: int


@dataclass
class _Waiting:
    """It outlives its request, so that a decision which comes too late is there for the retry."""

    stored_id: str
    digest: bytes
    key: str = ""
    answer: Future[bytes | RequestError] = field(default_factory=Future)
    sent_at: float = field(default_factory=time.monotonic)
    place: tuple[int, int] | None = None
    handled_at: float | None = None
    searched: bool = False

    def settle(self, answer: bytes | RequestError) -> None:
        with suppress(InvalidStateError):
            self.answer.set_result(answer)


class DecisionGateway:
    """`decide` runs on the event loop, and `listen`, `keep` and `look_back` each in a thread of its own."""

    def __init__(self, kafka: Kafka, database: Database) -> None:
        self._kafka, self._database, self._topics = kafka, database, kafka.topics
        self._producer = kafka.open_producer(
            options={"linger.ms": 0, "delivery.report.only.error": False, "message.timeout.ms": 1_000 * TIMEOUT_SECONDS}
        )
        self._waiting: dict[str, _Waiting] = {}
        self._serde, self._partitions = ingest_serde(kafka), len(kafka.partitions(kafka.topics.transactions))
        compile_searches()
        self._drained_at = 0.0
        self._named = msgspec.json.Decoder(_Named).decode

    async def decide(self, body: bytes, deadline_ms: int) -> bytes:
        """The decision, as the decisions topic has it, in JSON."""
        try:
            async with asyncio.timeout(deadline_ms / 1000):
                request, waiting = await asyncio.to_thread(self._received, body)
                waiting = waiting or self._waiting.get(request.name) or self._send(request)
                if waiting.digest != request.digest and waiting.digest not in _unredacted_digests(request):
                    raise Conflict(f"The transaction {request.stored_id} was sent before, with other content")
                answer = await asyncio.shield(asyncio.wrap_future(waiting.answer))
        except TimeoutError:
            raise DeadlineExceeded(
                f"No decision within {deadline_ms:,} ms. It may still be made: send the same request again to get it."
            ) from None
        if isinstance(answer, RequestError):
            raise answer
        # A caller who knows only the stored id does not get the number in it.
        return answer if request.name == request.stored_id else _with_id(answer, request.given.transaction_id)

    def listen(self, stop: Event) -> None:
        with closing(self._kafka.open_reader({"auto.offset.reset": "latest"})) as reader:
            tps = self._kafka.topic_partitions(self._topics.decisions, self._topics.dead_letters)
            reader.assign(dict.fromkeys(tps, END))
            while not stop.is_set():
                reader.assign_new_partitions()
                batches = reader.poll(0.1, _POLL_RECORDS).values()
                if self._waiting:
                    self._see(chain(*batches))
                if sum(map(len, batches)) < _POLL_RECORDS // 2:
                    self._drained_at = time.monotonic()

    def keep(self, stop: Event) -> None:
        """Moves answers from memory to the database, behind the requests' backs."""
        stopping, purged_ms = False, 0
        while not stopping:
            stopping = stop.wait(0.1)
            self._producer.flush(0)
            too_old = time.monotonic() - _GIVE_UP_SECONDS
            over = {
                name: each
                for name, each in self._waiting.copy().items()
                if each.answer.done() or each.sent_at < too_old
            }
            rows = [
                {
                    "transaction_id": each.stored_id,
                    "digest": each.digest,
                    "body": body if name == each.stored_id else _with_id(body, each.stored_id),
                    "time_ms": now_ms(),
                }
                for name, each in over.items()
                if each.answer.done() and isinstance(body := each.answer.result(), bytes)
            ]
            if rows:
                with self._database.writing() as connection:
                    connection.execute(upsert(connection, answers).on_conflict_do_nothing(), rows)
            if now_ms() - purged_ms > _PURGE_MS:
                with self._database.writing() as connection:
                    connection.execute(delete(answers).where(answers.c.time_ms < now_ms() - KEPT_MS))
                purged_ms = now_ms()
            for name in over:
                del self._waiting[name]

    def look_back(self, stop: Event) -> None:
        """A repeat gets no second decision. So a record that was handled in silence has one further back."""
        while not stop.wait(0.1):
            now = time.monotonic()
            # The topic may gain partitions, which moves cards for the bank's producer too.
            self._partitions = self._kafka.partition_count(self._topics.transactions)
            silent = [
                (each, *each.place)
                for each in self._waiting.copy().values()
                if each.place and each.sent_at < now - 0.15 and not (each.searched or each.answer.done())
            ]
            if not silent:
                continue
            committed, due = self._kafka.committed("aggregator", self._topics.transactions), []
            for each, partition, offset in silent:
                if committed.get(partition, 0) > offset:
                    each.handled_at = each.handled_at or time.monotonic()
                    # Its dead letter, if it has one, must be seen first.
                    if self._drained_at > each.handled_at + 0.05:
                        due.append(each)
            for reach in LOOK_BACK:
                if keys := [each.key for each in due if not each.answer.done()]:
                    self._search(keys, reach, stop)
            for each in due:
                each.searched = True

    def _stored(self, stored_id: str) -> _Waiting | None:
        with self._database.reading() as connection:
            if not (row := connection.execute(_STORED, {"id": stored_id}).first()):
                return None
        waiting = _Waiting(stored_id, row.digest)
        waiting.settle(row.body)
        return waiting

    def _send(self, request: _Request) -> _Waiting:
        if len(self._waiting) >= MAX_WAITING:
            raise Unavailable(f"{MAX_WAITING:,} transactions already wait for a decision, so this one was not sent")
        waiting = self._waiting[request.name] = _Waiting(request.stored_id, request.digest, request.key)

        def delivered(error: str | None, partition: int, offset: int) -> None:
            if error:
                waiting.settle(Unavailable(f"Kafka did not take the transaction: {error}"))
            else:
                waiting.place = partition, offset

        try:
            self._producer.send(
                Records(self._topics.transactions, [request.value], [request.key], [request.partition]), delivered
            )
        except KafkaFailure as error:
            waiting.settle(Unavailable(f"Kafka did not take the transaction: {error}"))
        return waiting

    def _search(self, keys: list[str], reach: int, stop: Event) -> None:
        topic, ends = self._topics.decisions, self._kafka.offsets(self._topics.decisions)
        partitions = set(self._kafka.partitions_of(keys, len(ends)))
        starts = {TopicPartition(topic, each): max(0, ends[each] - reach) for each in partitions}
        with closing(self._kafka.open_reader({"fetch.wait.max.ms": 10})) as reader:
            reader.assign(starts)
            unread = set(starts)
            while unread and not stop.is_set():
                self._see(chain(*reader.poll(0.02).values()), searching=True)
                unread = {tp for tp in unread - reader.at_end if reader.positions[tp] < ends[tp.partition]}

    def _see(self, messages: Iterable[Record], searching: bool = False) -> None:
        letters = []
        for message in messages:
            with suppress(*_UNREADABLE):
                if message.topic == self._topics.dead_letters:
                    letters.append(msgspec.json.decode(message.value or b"", type=DeadLetter))
                    continue
                decision = self._serde.framing.read_record(message)
                waiting = self._waiting.get(self._named(decision).transaction_id)
                # An old decision is not the answer to a request that may yet turn out to differ from it.
                if waiting and (waiting.handled_at or not searching):
                    waiting.settle(decision)
        if letters:
            self._refuse(letters)

    def _refuse(self, letters: list[DeadLetter]) -> None:
        """A letter from the transactions topic is known by its place, since its ids may be masked."""
        self._producer.flush(0)
        placed = {each.place: each for each in self._waiting.copy().values()}
        stored = {each.stored_id: each for each in self._waiting.copy().values()}
        for letter in letters:
            waiting = (
                placed.get((letter.partition, letter.offset)) if letter.topic == self._topics.transactions else None
            )
            if letter.topic == self._topics.features:
                with suppress(*_UNREADABLE):
                    waiting = stored.get(self._named(letter.value or b"").transaction_id)
            if waiting:
                waiting.settle((Conflict if letter.cause == "id_reused" else RequestError)(letter.detail))

    def _checked(self, body: bytes) -> _Request:
        """If the aggregator would take it. The digest is of its content, however that is spelt."""
        rows = decode_transactions([body], now_ms())
        if rows.rejections:
            raise RequestError(rows.rejections[0].detail)
        batch = self._serde.tokens.rows(rows.batch)
        (stored,), (name,) = (
            to_structs(Transaction, batch),
            self._serde.tokens.decrypt_ids(batch["transaction_id"]).to_pylist(),
        )
        (given,) = [stored] if batch is rows.batch else to_structs(Transaction, rows.batch)
        (value,), (key,), (partition,) = self._serde.encode_transactions(batch, self._partitions)
        return _Request(name, stored.transaction_id, given, stored.card_id, _digest(stored), value, key, partition)

    def _received(self, body: bytes) -> tuple[_Request, _Waiting | None]:
        """Off the event loop, since the database, the registry or the card key may keep it waiting."""
        request = self._checked(body)
        return request, self._waiting.get(request.name) or self._stored(request.stored_id)


def _digest(transaction: Transaction) -> bytes:
    return hashlib.sha256(msgspec.json.encode(transaction, order="sorted")).digest()[:16]


def _unredacted_digests(request: _Request) -> set[bytes]:
    """A migrated answer keeps the digest of its payment as that was then sent on, with at most its card replaced."""
    return {_digest(request.given), _digest(msgspec.structs.replace(request.given, card_id=request.stored_card))}


def _with_id(decision: bytes, transaction_id: str) -> bytes:
    return msgspec.json.encode(msgspec.json.decode(decision) | {"transaction_id": transaction_id})
