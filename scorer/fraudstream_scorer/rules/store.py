"""Reads and changes the rules and lists on the control topic."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Self

import pyarrow as pa

from fraudstream_core.control.index import key_of
from fraudstream_core.control.records import try_decode_control
from fraudstream_core.kafka.commits import transaction
from fraudstream_core.kafka.records import OutputBatch
from fraudstream_core.kafka.transport import Transport
from fraudstream_schemas.codecs.arrow import from_arrow, to_arrow
from fraudstream_schemas.columns import one_batch
from fraudstream_schemas.control import (
    Approvals,
    Chunk,
    ControlRecord,
    Lists,
    Release,
    Rule,
    Rules,
    join_chunks,
    to_chunks,
)
from fraudstream_scorer.rules.lists import ENTRIES


@dataclass
class RuleSet:
    version: int = 0
    rules: dict[str, Rule] = field(default_factory=dict)
    entries: pa.Table = field(default_factory=ENTRIES.empty_table)
    approvals: Approvals = field(default_factory=Approvals)
    # The live release, whose entities a rule can name.
    live: Release | None = None
    # Every version of the rules that the topic still holds.
    rule_records: list[Rules] = field(default_factory=list)

    @classmethod
    def read(cls, kafka: Transport) -> Self:
        rule_set, chunks, lists = cls(), dict[int, Chunk](), list[Chunk]()
        for message in kafka.read_all(kafka.topics.control):
            if not (key := key_of(message)).startswith(("rules/", "lists", "release/", Approvals.KEY)):
                continue
            if not message.value:
                rule_set.rule_records = [record for record in rule_set.rule_records if record.key != key]
            record = try_decode_control(message)
            if isinstance(record, Chunk):
                chunks[record.index] = record
            elif isinstance(record, Lists):
                rule_set.version, lists, chunks = record.version, list(chunks.values()), {}
            elif isinstance(record, Release):
                rule_set.live = record
            elif isinstance(record, Approvals):
                rule_set.approvals = record
            elif isinstance(record, Rules):
                rule_set.version, rule_set.rules = record.version, {rule.name: rule for rule in record.rules}
                rule_set.rule_records.append(record)
        if lists:
            rule_set.entries = pa.table(from_arrow(join_chunks(lists)))
        return rule_set


def rules_transaction(kafka: Transport) -> AbstractContextManager[OutputBatch]:
    """Opens the transaction of a change. Read the `RuleSet` within it, and add the change to its output batch.

    Every editor takes the same transactional id before it reads. That fences any editor that read earlier, so no
    change is built on a version that another has replaced.
    """
    return transaction(kafka, "rules")


def list_records(version: int, entries: pa.Table) -> list[ControlRecord]:
    record = Lists(version)
    return [*to_chunks(record.blob, to_arrow(one_batch(entries), compression="lz4")), record]
