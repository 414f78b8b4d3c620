"""Decodes the bank's records by unframing, mapping and tokenising them, and encodes ours for the same topics."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from fraudstream_core.kafka.records import InputBatch
from fraudstream_core.kafka.transport import Transport
from fraudstream_core.mapping.config import FieldMapping
from fraudstream_core.mapping.records import MappedRecords
from fraudstream_core.pan.key_check import checked_tokens
from fraudstream_core.serde.flattening import is_wrapped
from fraudstream_core.serde.framing import MAGIC_BYTES, Framing
from fraudstream_core.serde.own_records import own_transactions
from fraudstream_schemas.codecs.json import (
    decode_labels,
    decode_objects,
    encode,
    record_keys,
    to_structs,
)
from fraudstream_schemas.columns import Array, to_numpy
from fraudstream_schemas.events import Label, Transaction
from fraudstream_schemas.validation import Rejection, ValidatedBatch

# Begins a transaction of ours on a topic where the mapping would misread it.
_OURS = b'{"fraudstream":1,'
_NO_REGISTRY = "it looks framed for a Schema Registry, and schema_registry.url is not set"


class IngestSerde:
    def __init__(self, kafka: Transport) -> None:
        settings, self._kafka = kafka.settings, kafka
        self.tokens, self.framing = checked_tokens(kafka), Framing(settings.schema_registry)
        mapping, self._mapped = settings.mapping, MappedRecords(settings.mapping)
        self._maps_labels = mapping != FieldMapping()
        # Once re-keyed, the transactions topic is ours, and only its source is the bank's.
        source = settings.rekey_from or kafka.topics.transactions
        self.mapped_topic = source if mapping != FieldMapping(label_columns=mapping.label_columns) else None

    def transactions(self, batch: InputBatch) -> ValidatedBatch:
        """Decodes a batch of transactions. Deletes and tombstones give neither a row nor a rejection."""
        return self.read_transactions(batch.topic, self.framing.values(batch), batch.timestamps_ms)

    def labels(self, batch: InputBatch) -> ValidatedBatch:
        return self.read_labels(self.framing.values(batch))

    def read_transactions(self, topic: str, values: Sequence[bytes | None], received_ms: Array) -> ValidatedBatch:
        plain, errors = self.framing.read_all(values, nulls=True, topic=topic)

        def mapped(positions: Array) -> ValidatedBatch:
            return self._mapped.transactions(_at(plain, positions), received_ms[positions])

        if topic != self.mapped_topic:
            rows = _with_change_events(own_transactions(plain, received_ms), plain, mapped)
        else:
            is_ours = np.array([(value or b"").startswith(_OURS) for value in plain], bool)
            ours, theirs = np.flatnonzero(is_ours), np.flatnonzero(~is_ours)
            parts = [(ours, own_transactions(_at(plain, ours), received_ms[ours]))] if len(ours) else []
            rows = ValidatedBatch.merged(parts + ([(theirs, mapped(theirs))] if len(theirs) else []))
        return _with_framing_errors(rows.with_batch(self.tokens.tokenise(rows.batch)), plain, errors)

    def read_labels(self, values: Sequence[bytes | None]) -> ValidatedBatch:
        plain, errors = self.framing.read_all(values, nulls=False, topic=self._kafka.topics.labels)
        if self._maps_labels:
            return _with_framing_errors(self._mapped.labels(plain), plain, errors)
        rows = _with_change_events(decode_labels(plain), plain, lambda some: self._mapped.labels(_at(plain, some)))
        return _with_framing_errors(rows, plain, errors)

    def encode_transactions(self, batch: pa.RecordBatch, partitions: int) -> tuple[list[bytes], list[str], list[int]]:
        """The value, key and partition with which each transaction goes to the transactions topic."""
        topic, values = self._kafka.topics.transactions, encode(to_structs(Transaction, batch))
        if topic == self.mapped_topic:
            values = [_OURS + value[1:] for value in values]
        elif not self._kafka.settings.rekey_from:
            values = self.framing.write(topic, Transaction, values)
        keys = record_keys(batch).dictionary_encode()
        distinct = np.array(keys.dictionary.to_pylist(), object)
        routes, indices = np.array(self.tokens.partitions_for(distinct.tolist(), partitions)), to_numpy(keys.indices)
        return values, distinct[indices].tolist(), routes[indices].tolist()

    def frame_labels(self, values: list[bytes]) -> list[bytes]:
        """Frames JSON labels. With a field mapping they stay plain, so that our schema cannot replace the bank's."""
        return values if self._maps_labels else self.framing.write(self._kafka.topics.labels, Label, values)


@lru_cache(maxsize=4)
def ingest_serde(kafka: Transport) -> IngestSerde:
    """One instance for a process's roles and sessions, so that each schema is fetched once."""
    return IngestSerde(kafka)


def skipped(rows: ValidatedBatch, records: int) -> Array:
    """Which of so many records were deletes or tombstones, given the rows that were decoded from them."""
    mask = np.ones(records, bool)
    mask[rows.positions] = mask[[each.position for each in rows.rejections]] = False
    return mask


def _at(values: Sequence[bytes | None], positions: Array) -> list[bytes | None]:
    return [values[position] for position in positions.tolist()]


def _with_change_events(
    rows: ValidatedBatch, plain: Sequence[bytes | None], mapped: Callable[[Array], ValidatedBatch]
) -> ValidatedBatch:
    """Decodes the rejected records again if they are change events. Looking only there costs the others nothing."""
    if not rows.rejections:
        return rows
    refused = np.array([each.position for each in rows.rejections if each.cause == "malformed"], np.int64)
    records, found, _ = decode_objects(_at(plain, refused))
    if not len(wrapped := refused[found][np.array(list(map(is_wrapped, records)), bool)]):
        return rows
    again = set(wrapped.tolist())
    others = replace(rows, rejections=[each for each in rows.rejections if each.position not in again])
    return ValidatedBatch.merged([(np.arange(len(plain)), others), (wrapped, mapped(wrapped))])


def _with_framing_errors(rows: ValidatedBatch, plain: Sequence[Any], errors: dict[int, str]) -> ValidatedBatch:
    """Gives each record that could not be unframed its true cause, and drops the rejections of tombstones."""

    def detail(rejection: Rejection) -> str:
        framed = (plain[rejection.position] or b"").startswith(MAGIC_BYTES)
        return _NO_REGISTRY if framed else errors.get(rejection.position, rejection.detail)

    rejections = [each._replace(detail=detail(each)) for each in rows.rejections if plain[each.position] is not None]
    return replace(rows, rejections=rejections)
