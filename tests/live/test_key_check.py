"""Machines that share a detector need the same card key, and none can take it from Kafka."""

import pytest

from fraudstream.run.migrations import adopt_key
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.pan.card_key import CardPolicy, fingerprint_of
from fraudstream_core.pan.key_check import CheckedTokens, WrongKey
from tests.support.card_numbers import VISA, everything_on
from tests.support.rows import batch_of, payment


def test_a_made_key_never_reaches_the_control_topic_and_a_machine_without_it_stops(detector, tmp_path, monkeypatch):
    def tokens_on(machine, home="home"):
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / machine / "config"))
        detector.change(home=tmp_path / machine / home)
        return CheckedTokens(Kafka(detector.settings))

    by_chance = batch_of([payment(VISA, card="c-1", merchant_id=VISA)])
    real_number = batch_of([payment("a", card=VISA)])
    for batch in (by_chance, real_number):
        first = tokens_on("first")
        stored = first.tokenise(batch)
        assert not stored.equals(batch)
        control = b"".join(data for _, data in everything_on(detector.kafka, detector.topics.control))
        assert first.fingerprint().encode() in control and first.key.read().encode() not in control
        assert tokens_on("first", home="another home").tokenise(batch).equals(stored)
        with pytest.raises(WrongKey, match=r"no card key.*FRAUDSTREAM_CARDS__KEY.*cards\.tokenise = false"):
            tokens_on("second").tokenise(batch)

    detector.change(cards=CardPolicy(tokenise=False))
    detector.cli_json("adopt-key")
    second = tokens_on("second")
    second.check_key(needed=True)
    assert second.tokenise(by_chance).equals(by_chance)


def test_without_tokens_the_key_is_checked_once_entities_need_it(detector, tmp_path, monkeypatch):
    def tokens_on(machine, key=None):
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / machine / "config"))
        detector.change(home=tmp_path / machine / "home", cards=CardPolicy(tokenise=False, key=key))
        return CheckedTokens(Kafka(detector.settings))

    one, other = 32 * "a", 32 * "b"
    for key in (one, None, other):
        tokens_on("any", key).check_key(needed=True)
    secret = tokens_on("first", one).entity_secret()
    assert tokens_on("second", one).entity_secret() == secret
    for key in (None, other):
        with pytest.raises(WrongKey, match="FRAUDSTREAM_CARDS__KEY"):
            tokens_on("second", key).entity_secret()
        with pytest.raises(WrongKey):
            tokens_on("second", key).check_key(needed=True)

    assert adopt_key(Kafka(detector.settings)) == {
        "fingerprint": fingerprint_of(other),
        "replaced": fingerprint_of(one),
    }
    assert adopt_key(Kafka(detector.settings))["replaced"] is None
    assert tokens_on("second", other).entity_secret() != secret
    with pytest.raises(WrongKey):
        tokens_on("first", one).check_key()
