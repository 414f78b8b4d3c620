"""Another producer's open transaction hides nothing from whoever changes the control topic."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from fraudstream.bus import kafka as kafka_module
from fraudstream.bus.control import add_control
from fraudstream.bus.editing import Edition, editing
from fraudstream_schemas.control import Rule, Rules
from fraudstream_schemas.errors import Unreachable


def _add_rule(kafka, name):
    with editing(kafka) as outbox:
        before = Edition.read(kafka)
        rules = (*before.rules.values(), Rule(name, "amount > 1", "review"))
        add_control(outbox, kafka, [Rules(before.version + 1, rules)])


def _open_transaction(kafka):
    other = kafka.producer(**{"transactional.id": kafka.group("other"), "transaction.timeout.ms": 120_000})
    other.init_transactions(60)
    other.begin_transaction()
    other.produce(kafka.topics.control, None, "other")
    assert other.flush(30) == 0
    return other


@pytest.mark.parametrize("ending", ["commit_transaction", "abort_transaction"])
def test_two_rules_that_are_published_during_an_open_transaction_are_both_kept(detector, ending):
    kafka, other = detector.kafka, _open_transaction(detector.kafka)
    with ThreadPoolExecutor(1) as pool:
        published = [pool.submit(_add_rule, kafka, name) for name in ("first", "second")]
        assert not wait(published, timeout=2).done
        getattr(other, ending)(30)
    assert [each.exception() for each in published] == [None, None]
    edition = Edition.read(kafka)
    assert (edition.version, list(edition.rules)) == (2, ["first", "second"])


def test_a_change_is_refused_if_the_transaction_stays_open(detector, monkeypatch):
    other = _open_transaction(detector.kafka)
    with monkeypatch.context() as impatient, pytest.raises(Unreachable, match="An open transaction holds up"):
        impatient.setattr(kafka_module, "_OPEN_TRANSACTION_SECONDS", 1)
        _add_rule(detector.kafka, "first")
    other.abort_transaction(30)
    assert Edition.read(detector.kafka).version == 0
