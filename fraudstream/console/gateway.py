"""Serves `POST /v1/decisions`: sends a transaction to the transactions topic, and waits for its decision."""

import asyncio
import hashlib
import time
from collections.abc import Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from threading import Event
from typing import NamedTuple

import msgspec
import numpy as np
from sqlalchemy import bindparam, delete, select

from fraudstream.console.db.database import Database, upsert
from fraudstream.console.db.tables import answers
from fraudstream.console.errors import Conflict, RequestError, Unavailable
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.kafka.records import Record, Records
from fraudstream_core.kafka.transport import END, TIMEOUT_SECONDS, KafkaFailure
from fraudstream_core.pan.card_numbers import compile_searches
from fraudstream_core.serde.ingest import ingest_serde
from fraudstream_core.serde.own_records import own_transactions
from fraudstream_schemas.codecs.json import to_structs
from fraudstream_schemas.events import DeadLetter, Transaction
from fraudstream_schemas.time import DAY_MS, wall_clock_ms

_MAX_PENDING = 20_000
_ANSWER_RETENTION_MS = DAY_MS
# How many of a partition's last decisions are searched for a duplicate's original: few, then many.
_SEARCH_DEPTHS = (5_000, 1_000_000)
_GIVE_UP_SECONDS, _PURGE_INTERVAL_MS, _POLL_RECORDS = 300, 10_000, 10_000
_DECODE_ERRORS = (ValueError, RecursionError, msgspec.DecodeError)
_STORED_ANSWER = select(answers.c.digest, answers.c.body).where(answers.c.transaction_id == bindparam("id"))


class _WithId(msgspec.Struct, gc=False):
    transaction_id: str


class _Request(NamedTuple):
    """A valid transaction, as it was `given` and as it is `stored`, without card numbers."""

    given: Transaction
    stored: Transaction
    # The id on its decision. It differs from the stored id if it holds a card number.
    decision_id: str
    digest: bytes
    value: bytes
    key: str
    partition: int


@dataclass
class _Pending:
    """A sent transaction's state. It outlives its request, so that a retry gets a decision that came too late."""

    stored_id: str
    digest: bytes
    key: str = ""
    answer: Future[bytes | RequestError] = field(default_factory=Future)
    sent_at: float = field(default_factory=time.monotonic)
    partition_offset: tuple[int, int] | None = None
    # When we first saw that the aggregator had committed past it.
    committed_at: float | None = None
    searched: bool = False

    def resolve(self, answer: bytes | RequestError) -> None:
        with suppress(InvalidStateError):
            self.answer.set_result(answer)


class DecisionGateway:
    """`decide` runs on the event loop. `listen`, `store_answers` and `resolve_duplicates` each need a thread."""

    def __init__(self, kafka: Kafka, database: Database) -> None:
        self._kafka, self._database, self._topics = kafka, database, kafka.topics
        self._producer = kafka.open_producer(
            options={"linger.ms": 0, "delivery.report.only.error": False, "message.timeout.ms": 1_000 * TIMEOUT_SECONDS}
        )
        self._pending: dict[str, _Pending] = {}
        self._serde, self._partitions = ingest_serde(kafka), len(kafka.partitions(kafka.topics.transactions))
        self._decode_id, self._caught_up_at = msgspec.json.Decoder(_WithId).decode, 0.0
        compile_searches()

    async def decide(self, body: bytes, deadline_ms: int) -> bytes:
        """Returns the transaction's decision as JSON. A retry gets the same decision, and is not sent again."""
        try:
            async with asyncio.timeout(deadline_ms / 1000):
                # The database, the schema registry and the card key can all block, so these leave the event loop.
                request, pending = await asyncio.to_thread(self._parse_and_look_up, body)
                pending = pending or self._pending.get(request.decision_id) or self._send(request)
                stored_id = request.stored.transaction_id
                if pending.digest != request.digest and pending.digest not in _unredacted_digests(request):
                    raise Conflict(f"The transaction {stored_id} was sent before, with other content")
                answer = await asyncio.shield(asyncio.wrap_future(pending.answer))
        except TimeoutError:
            advice = "It may still be made: send the same request again to get it."
            raise RequestError(f"No decision within {deadline_ms:,} ms. {advice}", status=504) from None
        if isinstance(answer, RequestError):
            raise answer
        # The caller gets back the id that they sent, so one who knows only the stored id learns no card number.
        return answer if request.decision_id == stored_id else _with_id(answer, request.given.transaction_id)

    def listen(self, stop: Event) -> None:
        """Resolves pending transactions from new decisions and dead letters."""
        with closing(self._kafka.open_reader({"auto.offset.reset": "latest"})) as reader:
            tps = self._kafka.topic_partitions(self._topics.decisions, self._topics.dead_letters)
            reader.assign(dict.fromkeys(tps, END))
            while not stop.is_set():
                reader.assign_new_partitions()
                batches = reader.poll(0.1, _POLL_RECORDS)
                if self._pending:
                    self._on_decisions(batches.get(self._topics.decisions, ()))
                    if letters := batches.get(self._topics.dead_letters):
                        self._on_dead_letters(letters)
                if sum(map(len, batches.values())) < _POLL_RECORDS // 2:
                    self._caught_up_at = time.monotonic()

    def store_answers(self, stop: Event) -> None:
        """Moves answers from memory to the database, where retries find them, and deletes expired ones."""
        stopping, purged_ms = False, 0
        while not stopping:
            stopping = stop.wait(0.1)
            self._producer.flush(0)
            too_old, now_ms, pending = time.monotonic() - _GIVE_UP_SECONDS, wall_clock_ms(), self._pending.copy()
            ended = {key: each for key, each in pending.items() if each.answer.done() or each.sent_at < too_old}
            rows = [
                {
                    "transaction_id": each.stored_id,
                    "digest": each.digest,
                    "body": body if key == each.stored_id else _with_id(body, each.stored_id),
                    "time_ms": now_ms,
                }
                for key, each in ended.items()
                if each.answer.done() and isinstance(body := each.answer.result(), bytes)
            ]
            if rows:
                with self._database.writing() as connection:
                    connection.execute(upsert(connection, answers).on_conflict_do_nothing(), rows)
            if now_ms - purged_ms > _PURGE_INTERVAL_MS:
                with self._database.writing() as connection:
                    connection.execute(delete(answers).where(answers.c.time_ms < now_ms - _ANSWER_RETENTION_MS))
                purged_ms = now_ms
            for key in ended:
                del self._pending[key]

    def resolve_duplicates(self, stop: Event) -> None:
        """Answers each duplicate transaction with its original's decision, since the workers decide only once.

        A duplicate is a transaction that the aggregator has committed past with no decision and no dead letter.
        """
        while not stop.wait(0.1):
            overdue = time.monotonic() - 0.15
            # Refreshed in this thread, so that a request never waits for the topic's metadata.
            self._partitions = self._kafka.partition_count(self._topics.transactions)
            unanswered = [
                (each, *each.partition_offset)
                for each in self._pending.copy().values()
                if each.partition_offset and each.sent_at < overdue and not (each.searched or each.answer.done())
            ]
            if not unanswered:
                continue
            committed, duplicates = self._kafka.committed("aggregator", self._topics.transactions), []
            for each, partition, offset in unanswered:
                if committed.get(partition, 0) > offset:
                    each.committed_at = each.committed_at or time.monotonic()
                    # `listen` must have had time to see its dead letter, if it has one.
                    if self._caught_up_at > each.committed_at + 0.05:
                        duplicates.append(each)
            for depth in _SEARCH_DEPTHS:
                if keys := [each.key for each in duplicates if not each.answer.done()]:
                    self._search_decisions(keys, depth, stop)
            for each in duplicates:
                each.searched = True

    def _parse_and_look_up(self, body: bytes) -> tuple[_Request, _Pending | None]:
        """Validates the transaction as the aggregator would, and finds an earlier request with its id."""
        rows, tokens = own_transactions([body], np.array([wall_clock_ms()])), self._serde.tokens
        if rows.rejections:
            raise RequestError(rows.rejections[0].detail)
        batch = tokens.tokenise(rows.batch)
        (stored,) = to_structs(Transaction, batch)
        (given,) = [stored] if batch is rows.batch else to_structs(Transaction, rows.batch)
        (decision_id,) = tokens.decrypt_ids(batch["transaction_id"]).to_pylist()
        (value,), (key,), (partition,) = self._serde.encode_transactions(batch, self._partitions)
        request = _Request(given, stored, decision_id, _digest(stored), value, key, partition)
        if pending := self._pending.get(decision_id):
            return request, pending
        with self._database.reading() as connection:
            if row := connection.execute(_STORED_ANSWER, {"id": stored.transaction_id}).first():
                pending = _Pending(stored.transaction_id, row.digest)
                pending.resolve(row.body)
        return request, pending

    def _send(self, request: _Request) -> _Pending:
        if len(self._pending) >= _MAX_PENDING:
            raise Unavailable(f"{_MAX_PENDING:,} transactions already wait for a decision, so this one was not sent")
        pending = _Pending(request.stored.transaction_id, request.digest, request.key)
        self._pending[request.decision_id] = pending

        def on_delivery(error: str | None, partition: int, offset: int) -> None:
            if error:
                pending.resolve(Unavailable(f"Kafka did not take the transaction: {error}"))
            else:
                pending.partition_offset = partition, offset

        records = Records(self._topics.transactions, [request.value], [request.key], [request.partition])
        try:
            self._producer.send(records, on_delivery)
        except KafkaFailure as error:
            pending.resolve(Unavailable(f"Kafka did not take the transaction: {error}"))
        return pending

    def _search_decisions(self, keys: list[str], depth: int, stop: Event) -> None:
        ends = self._kafka.offsets(self._topics.decisions)
        starts = {each: max(0, ends[each] - depth) for each in self._kafka.partitions_of(keys, len(ends))}
        with closing(self._kafka.read_batches(self._topics.decisions, starts)) as batches:
            for batch in takewhile(lambda _: not stop.is_set(), batches):
                self._on_decisions(batch, are_old=True)

    def _on_decisions(self, records: Iterable[Record], are_old: bool = False) -> None:
        for record in records:
            with suppress(*_DECODE_ERRORS):
                decision = self._serde.framing.read_record(record)
                pending = self._pending.get(self._decode_id(decision).transaction_id)
                # Until the aggregator has seen a transaction, it may yet reject it for reusing an old decision's id.
                if pending and (pending.committed_at or not are_old):
                    pending.resolve(decision)

    def _on_dead_letters(self, records: Iterable[Record]) -> None:
        """Fails rejected transactions. The aggregator's letters are matched by offset, as their ids may be masked."""
        self._producer.flush(0)
        by_offset = {each.partition_offset: each for each in self._pending.copy().values()}
        by_id = {each.stored_id: each for each in self._pending.copy().values()}
        for record in records:
            with suppress(*_DECODE_ERRORS):
                letter, pending = msgspec.json.decode(record.value or b"", type=DeadLetter), None
                if letter.topic == self._topics.transactions:
                    pending = by_offset.get((letter.partition, letter.offset))
                elif letter.topic == self._topics.features:
                    pending = by_id.get(self._decode_id(letter.value or b"").transaction_id)
                if pending:
                    pending.resolve((Conflict if letter.cause == "id_reused" else RequestError)(letter.detail))


def _digest(transaction: Transaction) -> bytes:
    """Hashes the fields by which the aggregator tells a repeat from a reused id, so that the two agree."""
    compared = msgspec.structs.replace(transaction, kind=None, outcome=None, original_id=None, bin=None, texts=None)
    return hashlib.sha256(msgspec.json.encode(compared, order="sorted")).digest()[:16]


def _unredacted_digests(request: _Request) -> set[bytes]:
    """Returns the digests that an answer stored before `card_migration` may have: with at most the card tokenised."""
    return {_digest(request.given), _digest(msgspec.structs.replace(request.given, card_id=request.stored.card_id))}


def _with_id(decision: bytes, transaction_id: str) -> bytes:
    return msgspec.json.encode(msgspec.json.decode(decision) | {"transaction_id": transaction_id})
