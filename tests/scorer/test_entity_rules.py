"""Rules and lists on entities and text attributes, whose values may be hashed."""

import re

import msgspec
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fraudstream.offline.driver import FastPath
from fraudstream.settings import Settings
from fraudstream_aggregator.features.entities import Entity
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_retrainer.stage import release_records
from fraudstream_schemas.control import FeatureRequest, Rule, Thresholds, decode_control
from fraudstream_schemas.time import to_datetime
from fraudstream_scorer.rules.fields import TextField
from fraudstream_scorer.rules.hashing import TextHasher, as_numbers, is_hashed
from fraudstream_scorer.rules.syntax import BadRule
from tests.scorer.test_rules import HASHER, decide, matching, publish
from tests.support.rows import NOON_MS, batch_of, payment

PAYMENTS = [
    payment("a", bin="411111", country="FR", texts={"email": " Ann@Example.org", "zip": "AB1", "ship": "fr"}),
    payment("b", bin="550000", country="FR", outcome="declined", texts={"email": "bo@spam.test", "ship": "NG"}),
    payment("c", amount=-5, bin="411111", device_id="d-1", attributes={"zip": 75001, "ship_zip": 75001}),
    payment("d", kind="reversal", original_id="a", texts={"zip": "ab1", "ship_zip": "AB2", "mcc": "5411"}),
]
KEY = {"cards": {"key": 32 * "k"}}


def hashed(text, hasher=HASHER):
    return hasher.hashed(pa.array([text]))[0].as_py()


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("email == 'ANN@example.org'", "a"),
        ("attributes.email != 'ann@example.org'", "b"),
        ("email ends with '@Spam.test' or email starts with 'ann'", "ab"),
        ("not attributes.email contains 'spam'", "a"),
        ("email is missing", "cd"),
        ("attributes.zip is not missing", "acd"),
        ("attributes.zip in ['ab1', '75001']", "acd"),
        ("attributes.mcc == 5411 or attributes.zip > 75000", "cd"),
        ("account in ['411111|ab1', '411111 | 75001']", "ac"),
        ("account is missing", "bd"),
        ("device == 'd-1'", "c"),
        ("bin starts with '55'", "b"),
        ("kind == 'purchase'", "ab"),
        ("kind not in ['Purchase', 'reversal']", "c"),
        ("outcome == 'declined'", "b"),
        ("attributes.ship != country", "b"),
        ("attributes.zip == attributes.ship_zip", "c"),
        ("attributes.zip != attributes.ship_zip", "d"),
        (f"email in ['{hashed('ann@example.org')}', 'bo@spam.test']", "ab"),
        (f"email != '{hashed('ann@example.org')}'", "b"),
        (f"not email ends with '{HASHER.hashed_search('@spam.test')}'", "a"),
        # No aggregator has computed it for these rows.
        ("email_count_1h is missing or email_count_1h is not missing", ""),
    ],
)
def test_a_condition_tests_entities_and_text(condition, expected):
    assert matching(condition, PAYMENTS) == expected


def test_a_payment_that_quotes_a_hash_does_not_match_it():
    stored = hashed("ann@example.org")
    assert matching(f"email == '{stored}'", [payment("a", texts={"email": stored})]) == ""


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("user_count_24h > 1", "the known ones are card, merchant, device, email, account"),
        ("email_counts_24h > 1", "with a measure from count, amount_sum"),
        ("emial == 'x'", "did you mean email? The fields and entities are amount,"),
        ("phone contains 'x'", "device, email, account. An attribute is written attributes.NAME"),
        ("kind == 'refunded'", "kind is one of purchase, preauthorisation, reversal, refund"),
        ("kind == 'reversal'", "a reversal is always allowed"),
        ("account == '411111'", "expected a value like BIN|ZIP"),
        ("account contains '4'", "account is made of bin+attributes.zip"),
        ("bin == 411111", "bin is text, so put this in quotes"),
        ("email == ' '", "expected some text"),
        (f"email contains '{hashed('x')}'", "made for another kind of test"),
    ],
)
def test_an_unknown_name_or_value_gets_the_known_ones(condition, message):
    with pytest.raises(BadRule, match=re.escape(message)):
        matching(condition)


def test_the_hash_is_siphash():
    # The example in the appendix of the SipHash paper.
    text = pa.array([bytes(range(15)).decode()])
    assert HASHER.numbers(text).view("u8")[0] == 0xA129CA6149BE45E5
    assert as_numbers(HASHER.hashed(text)) == HASHER.numbers(text)
    assert is_hashed(pa.array([hashed("a"), "hash_a", hashed("a") + "_1"])).to_pylist() == [True, False, False]


@given(st.lists(st.text("abé", max_size=20)), st.text("abé", min_size=1, max_size=3))
def test_a_hashed_search_finds_what_a_plain_one_does(texts, wanted):
    column, search = pa.array(["skipped", *texts], pa.string())[1:], HASHER.hashed_search(wanted)
    assert HASHER.search(column, search, False, False).tolist() == [wanted in each for each in texts]
    assert HASHER.search(column, search, True, False).tolist() == [each.startswith(wanted) for each in texts]
    assert HASHER.search(column, search, False, True).tolist() == [each.endswith(wanted) for each in texts]


@pytest.fixture
def path(first_model):
    path = FastPath(Settings(**KEY))
    path.publish(first_model.records("first"))
    return path


def test_a_rule_gets_a_feature_and_an_entity_that_no_setting_names(path):
    request = FeatureRequest(("user_distinct_cards_1h", "card_count_3m"), {"user": ("login",)})
    publish(path, [Rule("many", "user_distinct_cards_1h >= 2 and card_count_3m == 0", "decline", features=request)])
    payments = [payment(number, number, card=f"c-{number}", texts={"login": "x"}) for number in range(4)]
    assert [each.decided_by for each in decide(path, payments)[0]] == [None, None, "rule:many", "rule:many"]


def test_a_list_holds_hashed_and_plain_values_of_any_entity(path):
    settings = Settings(**KEY)
    hasher = TextHasher(CardTokens(settings.cards, settings.home).entity_secret)
    account = TextField.of(Entity.of("bin", "zip")).name
    entries = [
        {"list": "block", "field": "attributes.email", "value": hashed("ann@example.org", hasher)},
        {"list": "block", "field": "attributes.email", "value": hashed("bo@spam.test", hasher)}
        | {"expires_at": to_datetime(NOON_MS)},
        {"list": "allow", "field": account, "value": hashed("411111|75001", hasher)},
        {"list": "block", "field": "device_id", "value": hashed("d-2", hasher)},
        {"list": "block", "field": "device_id", "value": "d-3"},
    ]
    publish(path, entries=entries)
    decisions, alerts = decide(path, [*PAYMENTS, payment("e", device_id="d-2"), payment("f", device_id="d-3")])

    assert [each.decided_by for each in decisions] == ["list:block", None, "list:allow", None, *["list:block"] * 2]
    assert alerts["a"].reasons[0].text == "email is on the block list"


def test_a_reversal_is_allowed_whatever_the_model_the_rules_and_the_lists_say(path, first_model):
    path.publish(release_records(first_model.bundle, None, "alert on all", Thresholds(0.0)))
    rules = [Rule("all", "amount > 0", "decline"), Rule("watch", "amount > 0", "decline", shadow=True)]
    publish(path, rules, [{"list": "block", "field": "card_id", "value": "c-1"}])
    (paid, reversed_), alerts = decide(path, [payment("a"), payment("b", 1, kind="reversal", original_id="a")])

    assert (paid.decision, paid.shadow, list(alerts)) == ("decline", "watch", ["a"])
    assert (reversed_.decision, reversed_.score, reversed_.decided_by, reversed_.shadow) == ("allow", 0, None, None)


def test_a_rule_keeps_the_time_zone_that_it_was_written_in(first_model):
    path = FastPath(Settings(features={"time_zone": "Asia/Tokyo"}))
    path.publish(first_model.records("first"))
    condition, in_tokyo = "is_night and hour in [3, 23]", FeatureRequest((), time_zone="Asia/Tokyo")
    publish(path, [Rule("stored", condition, "review"), Rule("new", condition, "review", features=in_tokyo)])
    # 14:00 and 03:00 in UTC are 23:00 and noon in Tokyo.
    decisions, _ = decide(path, [payment("a", 2 * 3_600), payment("b", 15 * 3_600)])
    assert [each.decided_by for each in decisions] == ["rule:new", "rule:stored"]


def test_a_worker_without_the_key_ignores_what_is_hashed_and_says_so(first_model, tmp_path, caplog):
    path = FastPath(Settings(cards={"key_file": tmp_path / "absent"}))
    path.publish(first_model.records("first"))
    rules = [Rule("others", f"attributes.email != '{hashed('x')}'", "decline"), Rule("any", "amount > 0", "review")]
    publish(path, rules, [{"list": "block", "field": "attributes.email", "value": hashed("x")}])

    assert decide(path, PAYMENTS[:1])[0][0].decided_by == "rule:any"
    assert "The rule others is ignored" in caplog.text
    assert "1 list entries are ignored" in caplog.text


def test_a_stored_rule_on_merchant_count_24h_still_counts_labelled_payments(path):
    condition = "merchant_count_24h == 0 and merchant_id != 'merchant_count_1h' and attributes.merchant_count_1h > 0"
    stored = {"type": "rules", "version": 1, "rules": [{"name": "new", "condition": condition, "action": "review"}]}
    (rule,) = decode_control(msgspec.json.encode(stored)).rules
    assert rule.condition == condition.replace("count_24h", "labelled_count_24h")

    publish(
        path,
        [rule, Rule("now", "merchant_count_24h == 1", "decline", features=FeatureRequest(("merchant_count_24h",)))],
    )
    features = path.features(batch_of(payment(each, each, merchant_id="m") for each in range(2)))
    assert features["merchant_count_24h"].to_pylist() == [0, 1]
    assert features["merchant_labelled_count_24h"][1].as_py() != 1
