"""Brings what Redis and the control topic hold in line with the card key."""

import logging
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream.bus.card_key import fingerprints, tokens_on
from fraudstream.bus.control import add_control
from fraudstream.bus.editing import Edition, editing, list_records
from fraudstream.bus.kafka import Kafka
from fraudstream.bus.redis import connect_redis
from fraudstream_schemas.control import KeyFingerprint, Rule, Rules
from fraudstream_schemas.errors import BadSetting
from fraudstream_schemas.tokens import NOT_TOKENISING, CardTokens
from fraudstream_scorer.rule_cards import tests_leading_digits, with_tokens
from fraudstream_scorer.rule_syntax import BadRule

log = logging.getLogger(__name__)

_PAGE = 2_000
# Two spellings of one card leave a field fewer than the marker counts, so that partition is rebuilt from its log.
_RENAME_FIELDS = """
for i = 1, #ARGV, 2 do
    local value = redis.call('HGET', KEYS[1], ARGV[i])
    if value then
        redis.call('HSETNX', KEYS[1], ARGV[i + 1], value)
        redis.call('HDEL', KEYS[1], ARGV[i])
    end
end
"""


def migrate_redis(kafka: Kafka) -> None:
    """Renames each card that is stored under its number. The windows stay, even where the log no longer has them."""
    tokens, namespace = tokens_on(kafka), kafka.settings.bus.namespace
    redis: Any
    with closing(connect_redis(kafka.settings)) as redis:
        done, split, view = f"{namespace}:tokenised", f"{{{namespace}:homes}}:split", f"{namespace}:card:"
        if not tokens.enabled or redis.exists(done):
            return
        states = [f"{{{namespace}:{each}}}:cards" for each in kafka.partitions(kafka.topics.transactions)]
        for key in (*states, f"{{{namespace}:homes}}"):
            for pairs in _renamed(tokens, (card for card, _ in redis.hscan_iter(key, count=_PAGE))):
                redis.eval(_RENAME_FIELDS, 1, key, *(name for pair in pairs for name in pair))
        for pairs in _renamed(tokens, redis.sscan_iter(split)):
            redis.sadd(split, *(token for _, token in pairs))
            redis.srem(split, *(number for number, _ in pairs))
        for pairs in _renamed(tokens, (key[len(view) :] for key in redis.scan_iter(f"{view}*", _PAGE))):
            for number, token in pairs:
                if figures := redis.get(view + number):
                    redis.set(view + token, figures, nx=True)
                redis.unlink(view + number)
        redis.set(done, 1)


def _renamed(tokens: CardTokens, cards: Iterator[bytes]) -> Iterator[list[tuple[str, str]]]:
    while page := [card.decode() for card in islice(cards, _PAGE)]:
        new = tokens.cards(pa.array(page)).to_pylist()
        if pairs := [pair for pair in zip(page, new, strict=True) if pair[0] != pair[1]]:
            yield pairs


def migrate_rules(kafka: Kafka) -> None:
    """A block list of numbers would match no token. The versions that held numbers are deleted by compaction."""
    tokens = tokens_on(kafka)
    if not tokens.enabled:
        return
    edition = Edition.read(kafka)
    for rule in edition.rules.values() if tokens.fingerprint() else ():
        if tests_leading_digits(rule.condition):
            log.warning("The rule %s tests a card number's first digits, which its token does not have", rule.name)
    if _safe_entries(edition, tokens) is None and not _unsafe_rules(edition, tokens):
        return
    with editing(kafka) as outbox:
        edition = Edition.read(kafka)
        if unsafe := _unsafe_rules(edition, tokens):
            edition.version += 1
            rules = tuple(_safe_rule(rule, tokens) for rule in edition.rules.values())
            add_control(outbox, kafka, [Rules(edition.version, rules)])
            outbox.add(kafka.topics.control, [None] * len(unsafe), unsafe)
        if (entries := _safe_entries(edition, tokens)) is not None:
            add_control(outbox, kafka, list_records(edition.version + 1, entries))
    log.info("The card numbers in the rules and lists are now tokens")


def _safe_rule(rule: Rule, tokens: CardTokens) -> Rule:
    try:
        return msgspec.structs.replace(rule, condition=with_tokens(rule.condition, tokens.card))
    except BadRule:
        return rule


def _unsafe_rules(edition: Edition, tokens: CardTokens) -> list[str]:
    return [each.key for each in edition.rule_records if any(_safe_rule(rule, tokens) != rule for rule in each.rules)]


def _safe_entries(edition: Edition, tokens: CardTokens) -> pa.Table | None:
    """None if they are safe as they are."""
    entries = edition.entries
    cards = pc.if_else(pc.equal(entries["field"], "card_id"), entries["value"], None).combine_chunks()
    if (safe := tokens.cards(cards)) is cards:
        return None
    notes = pa.array(map(tokens.masked, entries["note"].to_pylist()), pa.string())
    for name, column in (("value", pc.coalesce(safe, entries["value"])), ("note", notes)):
        entries = entries.set_column(entries.schema.get_field_index(name), name, column)
    return entries


def adopt_key(kafka: Kafka) -> dict[str, Any]:
    """Makes these settings' key the detector's. Old tokens leave Redis, so the workers rebuild it from the log."""
    if kafka.members("aggregator") or kafka.members("scorer") or kafka.members("retrainer"):
        raise BadSetting("Stop every role first: one that goes on with the old key would split its cards' histories")
    tokens, namespace = CardTokens(kafka.settings.cards, kafka.settings.home), kafka.settings.bus.namespace
    if not tokens.fingerprint():
        tokens.key.make()
    own, published = tokens.fingerprint() or "", fingerprints(kafka)
    if published[:1] != [own]:
        redis: Any
        with closing(connect_redis(kafka.settings)) as redis:
            redis.unlink(f"{namespace}:tokenised")
            # Numbers are renamed at the next start, but another key's tokens cannot be.
            had_tokens = published[:1] not in ([], [NOT_TOKENISING])
            for pattern in (f"{{{namespace}:*", f"{namespace}:card:*") if had_tokens else ():
                keys = redis.scan_iter(pattern, _PAGE)
                while page := list(islice(keys, _PAGE)):
                    redis.unlink(*page)
        with editing(kafka) as outbox:
            outbox.add(kafka.topics.control, [None] * len(published), [KeyFingerprint(each).key for each in published])
            add_control(outbox, kafka, [KeyFingerprint(own)])
    return {"fingerprint": own, "replaced": next((each for each in published[:1] if each != own), None)}
