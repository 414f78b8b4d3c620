"""How the bank's records come in, and how ours go onto the same topics: framing, then the mapping, then tokens."""

from collections.abc import Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
from confluent_kafka import Message

from fraudstream.bus.card_key import tokens_on
from fraudstream.bus.framing import MAGIC_BYTES, Framing
from fraudstream.bus.kafka import Kafka
from fraudstream_producer.mapped import MappedRecords
from fraudstream_producer.mapping import FieldMapping
from fraudstream_schemas.columns import Array, numbers
from fraudstream_schemas.decoding import Refusal, Sifted, decode_labels, decode_transactions
from fraudstream_schemas.encoding import encode, events, record_keys
from fraudstream_schemas.events import Label, Transaction

# Begins a transaction of ours on a topic where the mapping would misread it.
_OURS = b'{"fraudstream":1,'
_NO_REGISTRY = "it looks framed for a Schema Registry, and schema_registry.url is not set"


class Entry:
    def __init__(self, kafka: Kafka) -> None:
        settings, self._kafka = kafka.settings, kafka
        self.tokens, self.framing = tokens_on(kafka), Framing(settings.schema_registry)
        mapping, self._mapped = settings.mapping, MappedRecords(settings.mapping)
        self._maps_labels = mapping != FieldMapping()
        # Once re-keyed, the transactions topic is ours, and only its source is the bank's.
        source = settings.rekey_from or kafka.topics.transactions
        self._mapped_topic = source if mapping != FieldMapping(label_columns=mapping.label_columns) else None

    def transactions(self, messages: list[Message]) -> Sifted:
        """Of messages from one topic."""
        stamps = np.fromiter(map(itemgetter(1), map(Message.timestamp, messages)), np.int64, len(messages))
        return self.read_transactions(messages[0].topic() or "", list(map(Message.value, messages)), stamps)

    def read_transactions(self, topic: str, values: Sequence[bytes | None], received_ms: Array) -> Sifted:
        plain, faults = self.framing.read_all(values, nulls=True)
        if topic != self._mapped_topic:
            rows = decode_transactions(plain, received_ms)
        else:
            ours = np.array([(value or b"").startswith(_OURS) for value in plain], bool)
            rows = Sifted.merged(
                (places, read([plain[place] for place in places.tolist()], received_ms[places]))
                for chosen, read in ((ours, decode_transactions), (~ours, self._mapped.transactions))
                if len(places := np.flatnonzero(chosen))
            )
        return _explained(rows.holding(self.tokens.rows(rows.batch)), plain, faults)

    def read_labels(self, values: Sequence[bytes | None]) -> Sifted:
        plain, faults = self.framing.read_all(values, nulls=False)
        return _explained(self._mapped.labels(plain) if self._maps_labels else decode_labels(plain), plain, faults)

    def records(self, batch: pa.RecordBatch, partitions: int) -> tuple[list[bytes], list[str], list[int]]:
        """The value, key and partition with which each transaction goes to the transactions topic."""
        topic, values = self._kafka.topics.transactions, encode(events(Transaction, batch))
        if topic == self._mapped_topic:
            values = [_OURS + value[1:] for value in values]
        elif not self._kafka.settings.rekey_from:
            values = self.framing.write(topic, Transaction, values)
        keys = pa.array(record_keys(batch), pa.string()).dictionary_encode()
        distinct = np.array(keys.dictionary.to_pylist(), object)
        homes, places = np.array(self.tokens.homes(distinct.tolist(), partitions)), numbers(keys.indices)
        return values, distinct[places].tolist(), homes[places].tolist()

    def label_records(self, values: list[bytes]) -> list[bytes]:
        """A topic of the bank's own design gets plain JSON, so that we register no schema over the bank's."""
        return values if self._maps_labels else self.framing.write(self._kafka.topics.labels, Label, values)


@lru_cache(maxsize=4)
def entry_to(kafka: Kafka) -> Entry:
    """Shared by a process's roles and sessions, so that each schema is fetched once."""
    return Entry(kafka)


def _explained(rows: Sifted, plain: Sequence[Any], faults: dict[int, str]) -> Sifted:
    """A record that could not be unframed was read as an empty one, whose fault would say little."""

    def detail(refusal: Refusal) -> str:
        framed = (plain[refusal.position] or b"").startswith(MAGIC_BYTES)
        return _NO_REGISTRY if framed else faults.get(refusal.position, refusal.detail)

    return Sifted(rows.batch, rows.positions, [each._replace(detail=detail(each)) for each in rows.refusals])
