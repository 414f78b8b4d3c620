import numpy as np
import pyarrow as pa
import pytest

from fraudstream.investigation import past_cases as module
from fraudstream.investigation.past_cases import past_cases
from fraudstream.settings import Settings
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_schemas.columns import pack_texts, with_columns
from fraudstream_schemas.events import ANALYST_SOURCE
from fraudstream_scorer.model.inputs import Inputs
from tests.support.histories import add_day, at, report

INPUTS = Inputs(["amount", "lat"], [], {})


@pytest.fixture
def settings(tmp_path):
    return Settings(home=tmp_path)


@pytest.fixture
def history(settings):
    """Twenty days. Each day's first three payments are large and fraud, and `lat` is noise in large units."""
    history, rng = DataDir(settings.home).history(settings.label_delay.ms, flushed=0), np.random.default_rng(0)
    for day in range(20):
        add_day(history, day, amount=lambda usual: np.r_[usual[:3] + 5_000, usual[3:]], lat=rng.normal(0, 1e6, 400))
        report(history, day, range(3 if day < 13 else 0))
    history.flush(1)
    return history


def nearest(settings, history, day, row):
    return past_cases(settings, INPUTS, at(day)).nearest(history.rows(at(day))[row : row + 1])


def test_a_fraud_resembles_past_frauds_and_an_ordinary_payment_genuine_ones(settings, history):
    large, ordinary = (nearest(settings, history, 19, row) for row in (0, 50))
    assert [case.is_fraud for case in large + ordinary] == [True] * 5 + [False] * 5
    assert [case.distance for case in large] == sorted(case.distance for case in large)


def test_neither_the_case_itself_nor_a_later_one_is_a_neighbour(settings, history):
    assert [case.transaction_id for case in nearest(settings, history, 0, 1)] == ["0-0"]
    assert nearest(settings, history, 0, 0) == []


def test_a_recent_payment_counts_once_an_analyst_has_judged_it(settings, history):
    add_day(history, 20, rows=2, amount=[0.001, 0.001], lat=[0.0, 0.0])
    history.flush(2)
    assert "20-0" not in [case.transaction_id for case in nearest(settings, history, 20, 1)]
    for flush, verdict in enumerate((True, False), 3):
        report(history, 20, [0], on_day=20 + flush / 10, is_fraud=verdict, source=ANALYST_SOURCE)
        history.flush(flush)
        first = nearest(settings, history, 20, 1)[0]
        assert (first.transaction_id, first.is_fraud, first.distance) == ("20-0", verdict, 0)


def test_a_large_archive_is_read_in_part_but_its_verdicts_count(settings, history, monkeypatch):
    monkeypatch.setattr(module, "MAX_ROWS", 20 * 10)
    rows = [int(case.transaction_id.split("-")[1]) for case in nearest(settings, history, 19, 50)]
    assert len(rows) == 5 and max(rows) < 10

    add_day(history, 20, amount=np.r_[np.ones(398), 777, 777], lat=np.zeros(400))
    report(history, 20, [398], on_day=20.4, source=ANALYST_SOURCE)
    history.flush(2)
    assert nearest(settings, history, 20, 399)[0].transaction_id == "20-398"


def test_without_an_archive_or_any_outcome_there_are_no_cases(settings):
    assert past_cases(settings, INPUTS) is None
    history = DataDir(settings.home).history(settings.label_delay.ms, flushed=0)
    add_day(history, 0)
    history.flush(1)
    assert past_cases(settings, INPUTS) is None


def test_a_case_names_the_entities_that_it_shares_and_a_new_feature_does_not_sort_by_day(settings, history):
    texts = pack_texts({"mail": pa.array(["a@example.org", "b@example.org", "a@example.org"])}, 3)
    add_day(history, 20, rows=3, amount=[9_000.0] * 3, texts=texts, merchant_id=["m"] * 3)
    rows = with_columns(history.rows(at(20)), {"email_count_1h": np.ones(3)})
    history.transactions.add(rows)
    report(history, 20, [0, 1], on_day=20.4)
    history.flush(2)
    inputs = Inputs(["amount", "email_count_1h"], [], {}, {"email": ("mail",)})
    cases = past_cases(settings, inputs).nearest(rows[2:])

    assert {case.transaction_id: case.shared for case in cases[:2]} == {
        "20-0": ["merchant", "email"],
        "20-1": ["merchant"],
    }
    by_amount = past_cases(settings, Inputs(["amount"], [], {})).nearest(rows[2:])
    assert [case.distance for case in cases] == [case.distance for case in by_amount]
