"""Machines that share a detector need the same card key, and none can take it from Kafka."""

import pytest

from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.pan.card_key import CardPolicy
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
