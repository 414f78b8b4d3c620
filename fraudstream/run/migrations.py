"""Takes card numbers out of the rules, lists and Redis state that an earlier version stored, and changes the key."""

import logging
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import takewhile
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_aggregator.settings import AggregatorSettings
from fraudstream_aggregator.state.redis_store import Keys, delete_state
from fraudstream_aggregator.state.tokenise import tokenise_state
from fraudstream_core.control.records import control_records, tombstones, try_decode_control
from fraudstream_core.kafka.transport import Transport
from fraudstream_core.pan.card_key import LostKey, fingerprint_of
from fraudstream_core.pan.key_check import FOR_ENTITIES, checked_tokens, entity_key_fingerprint, key_fingerprints
from fraudstream_core.pan.masking import STARS
from fraudstream_core.pan.tokens import NOT_TOKENISING, CardTokens
from fraudstream_core.redis_client import connect_redis
from fraudstream_schemas.codecs.arrow import InvalidBatch, read_batch
from fraudstream_schemas.columns import one_batch, with_column
from fraudstream_schemas.control import Chunk, KeyFingerprint, Rule, Rules
from fraudstream_schemas.errors import BadSetting
from fraudstream_scorer.rules.card_numbers import redacted_condition, tests_leading_digits, tokenised_condition
from fraudstream_scorer.rules.store import RuleSet, list_records, rules_transaction
from fraudstream_scorer.rules.syntax import BadRule

log = logging.getLogger(__name__)

# Decisions wait for the migration, so the features topic is read backwards for no longer than this.
_READING_SECONDS, _OFFSETS_AT_ONCE = 30, 2_000


def migrate_rules(kafka: Transport) -> None:
    """Replaces card numbers in rules and lists with tokens, and has compaction delete the versions that held them."""
    tokens, rule_set = checked_tokens(kafka), RuleSet.read(kafka)
    _warn_of_unmatchable(rule_set, tokens)
    if _safe_entries(rule_set, tokens) is not None or _unsafe_rules(rule_set, tokens):
        _republish(kafka, tokens)
    if rule_set.version and _spare_chunks(kafka):
        with rules_transaction(kafka) as output:
            spare = _spare_chunks(kafka)
            output.add(tombstones(kafka, spare))


def _spare_chunks(kafka: Transport) -> list[str]:
    """The keys of the pieces that only a longer, earlier version of the lists had. Compaction would keep them."""
    indices, count = dict[bytes, int](), 0
    for record in kafka.read_all(kafka.topics.control):
        if (key := record.key or b"").startswith(b"lists/"):
            indices.pop(key, None)
            if isinstance(chunk := try_decode_control(record), Chunk):
                indices[key], count = chunk.index, chunk.count
    return [key.decode() for key, index in indices.items() if index >= count]


def _republish(kafka: Transport, tokens: CardTokens) -> None:
    with rules_transaction(kafka) as output:
        rule_set = RuleSet.read(kafka)
        if unsafe := _unsafe_rules(rule_set, tokens):
            rule_set.version += 1
            rules = tuple(_safe_rule(rule, tokens) for rule in rule_set.rules.values())
            output.add(control_records(kafka, [Rules(rule_set.version, rules)]))
            output.add(tombstones(kafka, unsafe))
            for rule in (rule for rule in rules if rule.shadow != rule_set.rules[rule.name].shadow):
                log.warning("The rule %s tests a card's secret or number, so it is now a shadow rule", rule.name)
        if (entries := _safe_entries(rule_set, tokens)) is not None:
            output.add(control_records(kafka, list_records(rule_set.version + 1, entries)))
    log.info("The rules and lists no longer hold card numbers or security codes")


def _warn_of_unmatchable(rule_set: RuleSet, tokens: CardTokens) -> None:
    if not tokens.enabled:
        return
    for rule in rule_set.rules.values():
        if tests_leading_digits(rule.condition) and tokens.makes_tokens():
            log.warning("The rule %s tests a card number's first digits, which its token does not have", rule.name)
        if STARS in rule.condition and "_id" in rule.condition:
            log.warning("The rule %s names a masked number, which no id holds. Give the whole number.", rule.name)
    ids = rule_set.entries.filter(pc.ends_with(rule_set.entries["field"], "_id"))
    if count := len(ids.filter(pc.match_substring(ids["value"], STARS))):
        log.warning("%d list entries name a masked number, which no id holds. Add them with the whole number.", count)
    cards = tokens.cards(ids.filter(pc.equal(ids["field"], "card_id"))["value"].combine_chunks())
    mistyped = pc.match_substring_regex(cards, r"^[2-6]([ -]?[0-9]){13,16}$").true_count
    # They are not removed, since one may be an id of another kind, whose card would then be let through.
    if 0 < mistyped < pc.starts_with(cards, "tok_").true_count:
        log.warning(
            "%d list entries look like card numbers with a wrong check digit. Correct or remove them.", mistyped
        )


def _safe_rule(rule: Rule, tokens: CardTokens) -> Rule:
    """The rule with tokens. One on a dropped attribute becomes a shadow rule, as it might now match everything."""
    with suppress(BadRule):
        return msgspec.structs.replace(rule, condition=tokenised_condition(rule.condition, tokens.text))
    with suppress(BadRule):
        return msgspec.structs.replace(rule, condition=redacted_condition(rule.condition, tokens.text), shadow=True)
    return rule


def _unsafe_rules(rule_set: RuleSet, tokens: CardTokens) -> list[str]:
    return [each.key for each in rule_set.rule_records if any(_safe_rule(rule, tokens) != rule for rule in each.rules)]


def _safe_entries(rule_set: RuleSet, tokens: CardTokens) -> pa.Table | None:
    """The list entries with tokens and masked notes, or None if that changes nothing."""
    entries = one_batch(rule_set.entries)
    values, notes = entries["value"], entries["note"].dictionary_encode()
    for field in entries["field"].unique().to_pylist():
        chosen = pc.equal(entries["field"], field)
        values = pc.replace_with_mask(values, chosen, tokens.tokenise_column(field, values.filter(chosen)))
    notes = pa.array(map(tokens.masked, notes.dictionary.to_pylist()), pa.string()).take(notes.indices)
    safe = with_column(with_column(entries, "value", values), "note", notes)
    return None if safe.equals(entries) else pa.table(safe)


def adopt_key(kafka: Transport) -> dict[str, Any]:
    """Makes these settings' key the detector's. Old tokens leave Redis, so the workers rebuild it from the log."""
    if kafka.members("aggregator") or kafka.members("scorer") or kafka.members("retrainer"):
        raise BadSetting("Stop every role first: one that goes on with the old key would split its cards' histories")
    tokens, namespace = CardTokens(kafka.settings.cards, kafka.settings.home), kafka.settings.bus.namespace
    try:
        tokens.key.read()
    except LostKey:
        tokens.key.forget()
    if not tokens.fingerprint():
        tokens.key.make()
    own, published = [tokens.fingerprint() or ""], key_fingerprints(kafka)
    if not tokens.enabled and entity_key_fingerprint(published) and (key := tokens.key.read()):
        own.append(FOR_ENTITIES + fingerprint_of(key))
    if published[:1] != own[:1]:
        with closing(connect_redis(kafka.settings)) as redis:
            redis.unlink(Keys(namespace).tokenised)
            # Numbers are renamed at the next start, but another key's tokens cannot be.
            if published[:1] not in ([], [NOT_TOKENISING]):
                delete_state(redis, namespace)
    was, now = ((*each[:1], entity_key_fingerprint(each)) for each in (published, own))
    if was != now:
        with rules_transaction(kafka) as output:
            output.add(tombstones(kafka, [KeyFingerprint(each).key for each in published]))
            output.add(control_records(kafka, [KeyFingerprint(each) for each in own]))
    replaced = next((old for old, new in zip(was, now, strict=False) if old != new), None)
    return {"fingerprint": now[1] or own[0], "replaced": replaced}


def migrate_redis(kafka: Transport[AggregatorSettings]) -> None:
    settings, tokens, partitions = kafka.settings, checked_tokens(kafka), kafka.partitions(kafka.topics.transactions)
    with closing(connect_redis(settings)) as redis:
        limit = settings.features.max_card_events
        tokenise_state(redis, settings.bus.namespace, partitions, limit, tokens, _latest_batches(kafka))


def _latest_batches(kafka: Transport) -> Iterator[pa.RecordBatch]:
    """Yields batches of the features topic, starting near its end, for as long as there is time."""
    topic, deadline = kafka.topics.features, time.monotonic() + _READING_SECONDS
    firsts, ends = kafka.offsets(topic, end=False), kafka.offsets(topic)
    while unread := {partition: end for partition, end in ends.items() if end > firsts[partition]}:
        for partition, end in unread.items():
            ends[partition] = max(firsts[partition], end - _OFFSETS_AT_ONCE)
            with closing(kafka.read_all(topic, {partition: ends[partition]})) as records:
                for record in takewhile(lambda each: each.offset < end, records):  # noqa: B023
                    if time.monotonic() > deadline:
                        return
                    with suppress(InvalidBatch):
                        yield read_batch(record.value)
