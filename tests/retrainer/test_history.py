import numpy as np
import pytest

from fraudstream_retrainer.store.history import FRAUD, GENUINE, PRESUMED_FRAUD, UNKNOWN
from tests.support.histories import add_day, at, empty_history, report


@pytest.fixture
def history(tmp_path):
    history = empty_history(tmp_path)
    for day in range(30):
        add_day(history, day, rows=10, decision="decline" if day == 3 else "allow")
        if day not in (3, *range(10, 14)):
            report(history, day, range(4))
    return history


def known(history, day, on_day):
    return history.outcomes(0, at(on_day))[at(day)].tolist()


def test_a_payment_is_unknown_until_it_is_reported_or_older_than_the_delay(history):
    assert known(history, 5, on_day=12) == [UNKNOWN] * 10
    assert known(history, 5, on_day=13) == [FRAUD] * 4 + [GENUINE] * 6


def test_a_later_label_replaces_an_earlier_one_from_when_it_is_reported(history):
    report(history, 5, [0], on_day=20, is_fraud=False)
    assert [known(history, 5, on_day)[0] for on_day in (20, 21)] == [FRAUD, GENUINE]
    assert next(history.fraud_reports(at(5), at(21)))[1].tolist() == [1, 2, 3]


def test_days_for_which_the_feed_was_silent_never_mature_unless_their_labels_come_late(history):
    assert known(history, 11, on_day=36) == [UNKNOWN] * 10
    report(history, 11, [0], on_day=36)
    assert known(history, 11, on_day=37) == [FRAUD] + [GENUINE] * 9


def test_an_analysts_verdict_does_not_make_a_silent_day_mature(history):
    report(history, 11, [0], on_day=11, source="analyst")
    assert known(history, 11, on_day=36) == [FRAUD] + [UNKNOWN] * 9


def test_a_declined_payment_brings_no_chargeback_from_a_replay_but_may_get_a_verdict(history):
    report(history, 3, [0], source="replay")
    report(history, 3, [1], source="bank", is_fraud=False)
    assert known(history, 3, on_day=20) == [PRESUMED_FRAUD, GENUINE] + [PRESUMED_FRAUD] * 8


def test_a_row_archived_twice_counts_once(history):
    add_day(history, 5, rows=10)
    assert len(np.unique(history.day_index(at(5)).ids)) == len(history.rows(at(5))) == 10
