"""An open transaction hides nothing from whoever changes the control topic, and holds up nobody else."""

from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import pytest

from fraudstream.operations.warm import warm
from fraudstream_aggregator.recovery.backfill import Backfill, card_transactions
from fraudstream_core.control.records import control_records
from fraudstream_core.kafka import transport
from fraudstream_schemas.control import Rule, Rules
from fraudstream_schemas.errors import BadFile, Unreachable
from fraudstream_scorer.rules.store import RuleSet, rules_transaction
from tests.support.rows import batch_of, payment


def _add_rule(kafka, name):
    with rules_transaction(kafka) as output:
        before = RuleSet.read(kafka)
        rules = (*before.rules.values(), Rule(name, "amount > 1", "review"))
        output.add(control_records(kafka, [Rules(before.version + 1, rules)]))


def _open_transaction(kafka, topic=None):
    other = kafka.producer(**{"transactional.id": kafka.group("other"), "transaction.timeout.ms": 120_000})
    other.init_transactions(60)
    other.begin_transaction()
    other.produce(topic or kafka.topics.control, None, "other")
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
    rule_set = RuleSet.read(kafka)
    assert (rule_set.version, list(rule_set.rules)) == (2, ["first", "second"])


def test_a_change_is_refused_if_the_transaction_stays_open(detector, monkeypatch):
    other = _open_transaction(detector.kafka)
    with monkeypatch.context() as patch, pytest.raises(Unreachable, match="An open transaction holds up"):
        patch.setattr(transport, "_OPEN_TRANSACTION_SECONDS", 1)
        _add_rule(detector.kafka, "first")
    other.abort_transaction(30)
    assert RuleSet.read(detector.kafka).version == 0


def test_a_worker_starts_while_history_is_being_sent_and_a_card_is_read_while_payments_are(detector):
    with closing(Backfill(detector.kafka)) as warmer:
        warmer.add(batch_of([payment("history")]))
        detector.start("aggregator", "scorer")
        detector.send([payment("live", 1)])
        detector.wait_for(detector.topics.decisions, 1)
    bank = _open_transaction(detector.kafka, detector.topics.transactions)
    assert sum(map(len, card_transactions(detector.kafka, payment("live")["card_id"]))) == 1
    bank.abort_transaction(30)


def test_a_warm_that_fails_leaves_no_transaction_open(detector):
    def damaged_file():
        yield batch_of([payment("history")])
        raise BadFile("damaged")

    with pytest.raises(BadFile):
        warm(detector.kafka, damaged_file(), lambda rows: None)
    assert not list(detector.kafka.read_all(detector.kafka.history_topic, await_open=True))
