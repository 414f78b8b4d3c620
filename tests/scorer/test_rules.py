"""Rules and lists, from a control record to a decision."""

import operator
import re

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fraudstream.offline.driver import FastPath
from fraudstream.settings import Settings
from fraudstream_aggregator.features.definitions import FeatureSet
from fraudstream_schemas.codecs.arrow import to_arrow
from fraudstream_schemas.codecs.json import encode
from fraudstream_schemas.control import Lists, Rule, Rules, decode_control, to_chunks
from fraudstream_schemas.time import to_datetime
from fraudstream_scorer.rules.conditions import Conditions
from fraudstream_scorer.rules.hashing import TextHasher
from fraudstream_scorer.rules.lists import ENTRIES
from fraudstream_scorer.rules.syntax import BadRule
from tests.support.rows import NOON_MS, batch_of, between, payment, transactions_of

HASHER = TextHasher(lambda: bytes(range(16)))
KNOWN = FeatureSet.of(["card_count_1h"], {"email": ["E-Mail"], "account": ["bin", "zip"]})
PAYMENTS = [
    payment("a", amount=1.5, country="FR", merchant_id="Joe's bar", lat=10, attributes={"V 1": 2}),
    payment("b", 3_600, amount=200, country="NG", merchant_id="bit shop", lat=0),
    payment("c", amount=-20),
]


def matching(condition, payments=PAYMENTS):
    conditions = Conditions(HASHER)
    conditions.add(condition, KNOWN, any_feature=True)
    (matches,) = conditions.matches(batch_of(payments), np.linspace(0, 1, len(payments)))
    return "".join(each["transaction_id"] for each, matched in zip(payments, matches, strict=True) if matched)


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("amount < 2 and amount > 0", "a"),
        ("amount < -1 or amount > 1 and score == 0.5", "bc"),
        ("(amount < -1 OR amount > 1) AND score = 0.5", "b"),
        ("amount - 1 * 2 > 100", "b"),
        ("amount / lat > 0", "a"),
        ('country != "FR"', "b"),
        ("not country == 'FR'", "b"),
        ("country in ['FR', 'NG']", "ab"),
        ("country not in ['FR']", "b"),
        ("hour in [13, 14]", "b"),
        ("country is missing", "c"),
        ("lat is not missing and not lat > 5", "b"),
        ('merchant_id contains "\'s"', "a"),
        ("not merchant_id starts with 'bit'", "a"),
        ("attributes.`V 1` >= 2", "a"),
        ("attributes.other < 1 or card_count_1h != 3", ""),
    ],
)
def test_a_condition_matches_the_rows_that_meet_it(condition, expected):
    assert matching(condition) == expected


SIGNS = {"<": operator.lt, "<=": operator.le, "==": operator.eq, "!=": operator.ne, ">": operator.gt}
TREES = st.recursive(
    st.tuples(st.sampled_from(["amount", "lat"]), st.sampled_from(list(SIGNS)), st.integers(-1, 2)),
    lambda trees: st.tuples(st.just("not"), trees) | st.tuples(trees, st.sampled_from(["and", "or"]), trees),
    max_leaves=6,
)


def _written(tree):
    return f"({' '.join(map(_written, tree))})" if isinstance(tree, tuple) else str(tree)


def _truth(tree, row):
    """Kleene's logic, with a half for unknown."""
    if tree[0] == "not":
        return 1 - _truth(tree[1], row)
    if tree[1] in ("and", "or"):
        return (min if tree[1] == "and" else max)(_truth(tree[0], row), _truth(tree[2], row))
    return 0.5 if row[tree[0]] is None else SIGNS[tree[1]](row[tree[0]], tree[2])


@given(TREES)
def test_missing_values_follow_three_valued_logic(tree):
    rows = [payment(number, amount=number % 3, lat=[None, 0, 1][number // 3]) for number in range(9)]
    expected = "".join(row["transaction_id"] for row in rows if _truth(tree, row) == 1)
    assert matching(_written(tree), rows) == expected


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("", "At character 1: expected a field"),
        ("amount >", "At character 9: expected a field, a number or text in quotes"),
        ("amount > 5 and card_cont_1h > 1", "16: there is no field or feature card_cont_1h; did you mean card_count"),
        ("country == FR", "At character 12: country is text, so put this in quotes"),
        ("country > 'FR'", "country is text, so test it with"),
        ("amount == 'ten'", "At character 11: expected a number"),
        ("amount", "expected a test"),
        ("country == 'FR", "At character 12: this quote is never closed"),
        ("amount > 1 && amount < 2", "At character 12: expected `and` or `or`"),
        ("__import__('os')", "At character 11"),
        ("not " * 200 + "amount > 1", "nested more than 50 deep"),
        ("amount > 1 or " * 100, "the limit is 1,000"),
    ],
)
def test_a_bad_condition_gets_a_message_that_points_at_the_fault(condition, message):
    with pytest.raises(BadRule, match=re.escape(message)):
        matching(condition)


@pytest.fixture
def path(first_model):
    path = FastPath(Settings())
    path.publish(first_model.records("first"))
    return path


def publish(path, rules=(), entries=()):
    blob = to_arrow(pa.RecordBatch.from_pylist(list(entries), ENTRIES))
    records = [*to_chunks("lists", blob), Lists(1), Rules(2, tuple(rules))]
    path.publish(map(decode_control, encode(records)))


def decide(path, payments):
    scored = path.decide(path.features(batch_of(payments)))
    return list(scored.decisions()), {alert.transaction_id: alert for alert in scored.alerts()}


def test_a_rule_fires_on_a_feature_and_stands_among_the_reasons(path):
    publish(path, [Rule("testing", "card_count_1h > 5 and amount < 2", "decline")])
    decisions, alerts = decide(path, [payment(number, number, amount=1) for number in range(8)])

    assert [each.decided_by for each in decisions] == [None] * 6 + ["rule:testing"] * 2
    assert {each.rules for each in decisions} == {2}
    assert alerts["7"].decision == "decline"
    assert alerts["7"].reasons[0].text == "rule testing: card_count_1h > 5 and amount < 2"


def test_lists_come_before_rules_and_the_strictest_rule_wins(path):
    rules = [Rule(action, f"amount >= {least}", action) for least, action in enumerate(["allow", "review", "decline"])]
    entries = [
        {"list": "allow", "field": "card_id", "value": "trusted"},
        {"list": "block", "field": "device_id", "value": "stolen"},
    ]
    publish(path, rules, entries)
    payments = [payment(amount, amount=amount, card=f"c-{amount}") for amount in range(3)]
    payments += [payment(3, card="trusted"), payment(4, card="trusted", device_id="stolen")]
    decisions, alerts = decide(path, payments)

    assert [each.decision for each in decisions] == ["allow", "review", "decline", "allow", "decline"]
    assert [each.decided_by for each in decisions[3:]] == ["list:allow", "list:block"]
    assert list(alerts) == ["1", "2", "4"]


def test_an_entry_of_a_long_list_ends_at_its_expiry_in_event_time(path):
    entry = {"list": "block", "field": "card_id", "expires_at": to_datetime(NOON_MS + 1_000)}
    publish(path, entries=(entry | {"value": f"c-{number}"} for number in range(100_000)))
    payments = [payment("in", 0.999, card="c-99999"), payment("late", 1), payment("other", card="c-100000")]
    assert [each.decided_by for each in decide(path, payments)[0]] == ["list:block", None, None]


def test_shadow_rules_mark_decisions_and_change_none(path, stream, cut_ms):
    features = path.features(transactions_of(between(stream, cut_ms)))
    before = path.decide(features)
    publish(path, [Rule("all", "amount is not missing", "decline", True), Rule("big", "amount > 99", "allow", True)])
    after = path.decide(features)

    assert after.reasons == before.reasons != {}
    assert after.rows.batch["decision"] == before.rows.batch["decision"]
    expected = ["all big" if amount > 99 else "all" for amount in features["amount"].to_pylist()]
    assert after.rows.batch["shadow"].to_pylist() == expected


def test_an_allow_rule_withdraws_the_models_alerts(path, stream, cut_ms):
    features = path.features(transactions_of(between(stream, cut_ms)))
    assert path.decide(features).alerts()
    publish(path, [Rule("calm", "score >= 0", "allow")])
    assert path.decide(features).alerts() == []


def test_a_rule_that_the_scorer_cannot_use_leaves_the_others_in_force(path, caplog):
    publish(path, [Rule("odd", "card_count_3m > 1", "decline"), Rule("any", "amount > 0", "review")])
    assert decide(path, [payment("a")])[0][0].decided_by == "rule:any"
    assert "The rule odd is ignored" in caplog.text
