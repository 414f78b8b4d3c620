"""Takes card numbers out of stored rules and lists, and changes the card key."""

import logging
from contextlib import closing, suppress
from itertools import islice
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream.run.state_migration import migrated_key
from fraudstream_core.control.records import add_control, readable_control
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.pan.card_key import LostKey
from fraudstream_core.pan.key_check import checked_tokens, fingerprints
from fraudstream_core.pan.masking import STARS
from fraudstream_core.pan.tokens import NOT_TOKENISING, CardTokens
from fraudstream_core.redis_client import connect_redis
from fraudstream_schemas.columns import one_batch
from fraudstream_schemas.control import Chunk, KeyFingerprint, Rule, Rules
from fraudstream_schemas.errors import BadSetting
from fraudstream_scorer.rules.card_numbers import redacted_condition, tests_leading_digits, tokenised_condition
from fraudstream_scorer.rules.store import RuleSet, list_records, rules_transaction
from fraudstream_scorer.rules.syntax import BadRule

log = logging.getLogger(__name__)

_PAGE = 1_000


def migrate_rules(kafka: Kafka) -> None:
    """A block list of numbers would match no token. The versions that held numbers are deleted by compaction."""
    tokens, edition = checked_tokens(kafka), RuleSet.read(kafka)
    _warn_of_dead_tests(edition, tokens)
    if _safe_entries(edition, tokens) is not None or _unsafe_rules(edition, tokens):
        _republish(kafka, tokens)
    if edition.version and _spare_chunks(kafka):
        with rules_transaction(kafka) as output:
            spare = _spare_chunks(kafka)
            output.add(kafka.topics.control, [None] * len(spare), spare)


def _spare_chunks(kafka: Kafka) -> list[str]:
    """The keys of the pieces that only a longer, earlier version of the lists had. Compaction would keep them."""
    indices, count = dict[bytes, int](), 0
    for message in kafka.read_all(kafka.topics.control):
        if (key := message.key() or b"").startswith(b"lists/"):
            indices.pop(key, None)
            if isinstance(chunk := readable_control(message), Chunk):
                indices[key], count = chunk.index, chunk.count
    return [key.decode() for key, index in indices.items() if index >= count]


def _republish(kafka: Kafka, tokens: CardTokens) -> None:
    with rules_transaction(kafka) as output:
        edition = RuleSet.read(kafka)
        if unsafe := _unsafe_rules(edition, tokens):
            edition.version += 1
            rules = tuple(_safe_rule(rule, tokens) for rule in edition.rules.values())
            add_control(output, kafka, [Rules(edition.version, rules)])
            output.add(kafka.topics.control, [None] * len(unsafe), unsafe)
            for rule in (rule for rule in rules if rule.shadow != edition.rules[rule.name].shadow):
                log.warning("The rule %s tests a card's secret or number, so it is now a shadow rule", rule.name)
        if (entries := _safe_entries(edition, tokens)) is not None:
            add_control(output, kafka, list_records(edition.version + 1, entries))
    log.info("The rules and lists no longer hold card numbers or security codes")


def _warn_of_dead_tests(edition: RuleSet, tokens: CardTokens) -> None:
    if not tokens.enabled:
        return
    for rule in edition.rules.values():
        if tests_leading_digits(rule.condition) and tokens.makes_tokens():
            log.warning("The rule %s tests a card number's first digits, which its token does not have", rule.name)
        if STARS in rule.condition and "_id" in rule.condition:
            log.warning("The rule %s names a masked number, which no id holds. Give the whole number.", rule.name)
    ids = edition.entries.filter(pc.ends_with(edition.entries["field"], "_id"))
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
    """A rule on a dropped attribute stops deciding, or `attributes.cvv2 is missing` would decline every payment."""
    with suppress(BadRule):
        return msgspec.structs.replace(rule, condition=tokenised_condition(rule.condition, tokens.text))
    with suppress(BadRule):
        return msgspec.structs.replace(rule, condition=redacted_condition(rule.condition, tokens.text), shadow=True)
    return rule


def _unsafe_rules(edition: RuleSet, tokens: CardTokens) -> list[str]:
    return [each.key for each in edition.rule_records if any(_safe_rule(rule, tokens) != rule for rule in each.rules)]


def _safe_entries(edition: RuleSet, tokens: CardTokens) -> pa.Table | None:
    """None if they are safe as they are."""
    entries = one_batch(edition.entries)
    values, notes = entries["value"], entries["note"].dictionary_encode()
    for field in entries["field"].unique().to_pylist():
        chosen = pc.equal(entries["field"], field)
        values = pc.replace_with_mask(values, chosen, tokens.texts(field, values.filter(chosen)))
    notes = pa.array(map(tokens.masked, notes.dictionary.to_pylist()), pa.string()).take(notes.indices)
    safe = entries
    for name, column in (("value", values), ("note", notes)):
        safe = safe.set_column(safe.schema.get_field_index(name), name, column)
    return None if safe.equals(entries) else pa.table(safe)


def adopt_key(kafka: Kafka) -> dict[str, Any]:
    """Makes these settings' key the detector's. Old tokens leave Redis, so the workers rebuild it from the log."""
    if kafka.members("aggregator") or kafka.members("scorer") or kafka.members("retrainer"):
        raise BadSetting("Stop every role first: one that goes on with the old key would split its cards' histories")
    tokens, namespace = CardTokens(kafka.settings.cards, kafka.settings.home), kafka.settings.bus.namespace
    try:
        tokens.fingerprint()
    except LostKey:
        tokens.key.forget()
    if not tokens.fingerprint():
        tokens.key.make()
    own, published = tokens.fingerprint() or "", list(fingerprints(kafka))
    if published[:1] != [own]:
        redis: Any
        with closing(connect_redis(kafka.settings)) as redis:
            redis.unlink(migrated_key(namespace))
            # Numbers are renamed at the next start, but another key's tokens cannot be.
            had_tokens = published[:1] not in ([], [NOT_TOKENISING])
            for pattern in (f"{{{namespace}:*", f"{namespace}:card:*") if had_tokens else ():
                keys = redis.scan_iter(pattern, _PAGE)
                while page := list(islice(keys, _PAGE)):
                    redis.unlink(*page)
        with rules_transaction(kafka) as output:
            output.add(kafka.topics.control, [None] * len(published), [KeyFingerprint(each).key for each in published])
            add_control(output, kafka, [KeyFingerprint(own)])
    return {"fingerprint": own, "replaced": next((each for each in published[:1] if each != own), None)}
