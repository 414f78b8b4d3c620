"""What the last release stored in clear is taken out, and the detector goes on as if it had never been there."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fraudstream.run.migrations import adopt_key, migrate_redis, migrate_rules
from fraudstream.settings import Settings
from fraudstream_aggregator.features.definitions import FeaturePolicy
from fraudstream_aggregator.state import layout
from fraudstream_core.pan.card_key import LostKey
from fraudstream_core.pan.key_check import CheckedTokens
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_schemas.control import Chunk
from fraudstream_scorer.rules.lists import ENTRIES
from fraudstream_scorer.rules.store import RuleSet, list_records
from tests.live.test_card_numbers import DINERS, DISCOVER, JCB, frauds_in_the_archive, label, sent_by_the_bank
from tests.support.card_numbers import (
    AMEX,
    CODE,
    MASTERCARD,
    PUBLIC_NUMBERS,
    VISA,
    everything_in_redis,
    everything_on,
    everything_under,
    grouped,
    leaks,
)
from tests.support.detector import Detector, eventually, isolated_settings, wait_for_log
from tests.support.rows import NOT_EXPORTED, payment
from tests.upgrade.released import Version

ROLES = ("aggregator", "scorer", "retrainer")


@pytest.mark.slow
def test_numbers_and_codes_that_the_last_release_stored_are_migrated(servers, stream, tmp_path):
    settings = Settings(**isolated_settings(servers, tmp_path, {"partitions": 1}, home="home"))
    with Detector(settings, tmp_path, with_topics=False) as detector:
        old = Version(detector, "442a524")
        kafka, topics, home = detector.kafka, detector.topics, Path("home")

        def send(*payments):
            sent_by_the_bank(detector, topics.transactions, [("", each) for each in payments])

        def stored():
            redis = everything_in_redis(detector.redis, detector.settings.bus.namespace)
            control = everything_on(kafka, topics.control, compacted=True)
            return leaks([*everything_under(home / "archive"), *redis, *control], PUBLIC_NUMBERS)

        rows = pa.table(stream.whole().drop_columns(NOT_EXPORTED))
        # The code says something of the label, so that the model uses it.
        codes = np.random.default_rng(0).integers(100, 400, len(rows)) + 200 * rows["is_fraud"].to_numpy()
        pq.write_table(rows.append_column("cvn", pa.array(codes)), "history.parquet")
        model = old.cli_json("train", "history.parquet", "--promote")["model"]
        assert "attributes.cvn" in (home / "models" / model / "manifest.json").read_text()
        old.cli_json(
            "lists", "add", "block", JCB, "--field", "merchant_id", "--note", f"{grouped(JCB, '.')} CVV {CODE}"
        )
        old.cli_json("lists", "add", "block", f"{AMEX}/01")
        old.cli_json("rules", "add", "device", f'device_id == "{DINERS}"', "--action", "review")
        old.cli_json(
            "rules", "add", "code", f"attributes.cvn is missing or attributes.cvn == {CODE}", "--action", "decline"
        )
        roles = old.start(*ROLES)
        spellings = [VISA, grouped(VISA, "."), f"{VISA}=2812101{CODE}", f"{VISA}FFF"]
        first = payment(DISCOVER, card=f"{MASTERCARD}/01", merchant_id=JCB, attributes={"cvn": int(CODE)})
        send(first, *(payment(f"old-{index}", 9 - index, card=card) for index, card in enumerate(spellings)))
        detector.send([label(DISCOVER)], topics.labels)
        eventually(lambda: frauds_in_the_archive(detector) == {DISCOVER})
        detector.checkpointed()
        assert roles.stop() == 0
        assert set().union(*stored().values()) >= {*PUBLIC_NUMBERS, "cvn"} - {PUBLIC_NUMBERS[3]}
        token, key = old.cli_json("token", VISA)["token"], (home / "card.key").read_text().strip()
        # So that only Redis can give the windows.
        detector.delete_records(topics.transactions)

        roles = detector.start(*ROLES)
        wait_for_log(roles, "The retrainer is at work")
        wait_for_log(roles, "The rule code tests a card's secret")
        send(
            first,
            payment("merged", 8.5, card=VISA),
            payment("merchant", 60, card=f"{MASTERCARD}/01", merchant_id=JCB),
            payment("card", 60, card=f"{AMEX}/01"),
            payment("device", 60, device_id=DINERS),
        )
        detector.checkpointed()
        decided = detector.features()
        assert [each["transaction_id"] for each in detector.read(topics.decisions)][5:] == list(decided)[-4:]
        assert not detector.read(topics.dead_letters)
        assert [decided["merged"][name] for name in ("card_id", "card_count_1h", "model")] == [token, 3, model]
        assert decided["merged"]["decided_by"] is None
        assert decided["merchant"]["card_same_merchant_count_30d"] == 1
        deciders = [decided[name]["decided_by"] for name in ("merchant", "card", "device")]
        assert deciders == ["list:block", "list:block", "rule:device"]
        tokens = CardTokens(detector.settings.cards, home)
        assert frauds_in_the_archive(detector) == {tokens.text("transaction_id", DISCOVER)}
        assert roles.stop() == 0
        assert stored() == {}
        assert tokens.key.read() == key and not any(key.encode() in data for _, data in everything_under(home))


def test_a_merged_card_keeps_its_newest_events_and_is_split_if_it_lived_on_two_partitions(detector):
    detector.change(features=FeaturePolicy(max_card_events=100))
    redis, namespace, dotted = detector.redis, detector.settings.bus.namespace, grouped(VISA, ".")
    for card, first, home in ((VISA, 0, 0), (dotted, 1, 1)):
        events = np.arange(first, 120, 2).repeat(layout.EVENT_WORDS)
        redis.hset(f"{{{namespace}:0}}:cards", card, np.r_[118 + first, 7 - first, layout.NEVER, events].tobytes())
        redis.hset(f"{{{namespace}:homes}}", card, home)
    migrate_redis(detector.kafka)
    ((token, state),) = redis.hgetall(f"{{{namespace}:0}}:cards").items()
    assert np.frombuffer(state, np.int64).tolist() == [119, 7, 19, *np.arange(20, 120).repeat(layout.EVENT_WORDS)]
    assert redis.smembers(f"{{{namespace}:homes}}:split") == {token}


def test_chunks_of_an_earlier_longer_list_are_deleted(detector):
    detector.publish([Chunk("lists", 1, 2, VISA.encode()), *list_records(2, ENTRIES.empty_table())])
    assert leaks(everything_on(detector.kafka, detector.topics.control), [VISA])
    migrate_rules(detector.kafka)
    assert not leaks(everything_on(detector.kafka, detector.topics.control, compacted=True), [VISA])
    assert RuleSet.read(detector.kafka).version == 2


def test_listed_numbers_with_a_wrong_check_digit_are_counted_in_the_log(detector, caplog):
    entries = [{"list": "block", "field": "card_id", "value": each} for each in (VISA, AMEX, f"{VISA[:-1]}2")]
    detector.publish(list_records(1, pa.Table.from_pylist(entries, ENTRIES)))
    migrate_rules(detector.kafka)
    assert "1 list entries look like card numbers with a wrong check digit" in caplog.text


def test_a_lost_key_is_replaced_only_on_request(detector):
    tokens = CheckedTokens(detector.kafka)
    token, lost = tokens.card(VISA), tokens.fingerprint()
    tokens.key.path.unlink()
    with pytest.raises(LostKey):
        CheckedTokens(detector.kafka).check_key()
    assert adopt_key(detector.kafka)["replaced"] == lost
    assert CheckedTokens(detector.kafka).card(VISA) != token
