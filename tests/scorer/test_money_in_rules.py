"""Rules compare money as exact fractions would."""

from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fraudstream.console.rules.preview import preview
from fraudstream.offline.driver import FastPath
from fraudstream.settings import Settings
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_schemas.columns import with_columns
from fraudstream_schemas.control import Rule, Rules
from fraudstream_scorer.rules.conditions import Conditions
from fraudstream_scorer.rules.hashing import TextHasher
from tests.support.rows import batch_of, payment

LIMIT = "card_amount_sum_24h + amount > 349.48"
SPENDING = {"a": (300.10, 49.38), "b": (300.10, 49.39), "c": (300.20, 49.28), "d": (200, 149.48), "e": (349.48,)}
PAYMENTS = [
    payment(f"{card}{number}", 60 * number, amount, card)
    for card, amounts in SPENDING.items()
    for number, amount in enumerate(amounts)
]
SETTINGS = Settings.model_construct()
SETTINGS = SETTINGS.model_copy(
    update={
        "features": SETTINGS.features.with_features(
            [f"card_{name}_24h" for name in ("count", "amount_sum", "amount_mean", "amount_max", "amount_deviation")]
        )
    }
)


def holds(conditions, batch):
    compiled = Conditions(TextHasher(bytes))
    for condition in conditions:
        compiled.add(condition, SETTINGS.feature_set)
    return compiled.matches(batch, np.zeros(len(batch)))[:, -1].tolist()


def written(thousandths):
    return f"{'-' * (thousandths < 0)}{abs(thousandths) // 1000}.{abs(thousandths) % 1000:03}"


def test_only_the_payment_over_the_limit_is_declined(first_model):
    path = FastPath(Settings())
    path.publish([*first_model.records("first"), Rules(1, (Rule("limit", LIMIT, "decline"),))])
    decisions = path.decide(path.features(batch_of(PAYMENTS))).decisions()
    assert [each.transaction_id for each in decisions if each.decision == "decline"] == ["b1"]


@pytest.mark.parametrize("kind", [pa.float64(), pa.float32()], ids=["as archived now", "as archived before"])
def test_a_preview_agrees(tmp_path, kind):
    settings = Settings(home=tmp_path)
    sums = FastPath(settings).features(batch_of(PAYMENTS))["card_amount_sum_24h"].cast(kind)
    history = DataDir(tmp_path).history(settings.label_delay.ms)
    history.transactions.add(with_columns(batch_of(PAYMENTS), {"card_amount_sum_24h": sums}))
    history.flush(1)
    assert [each["transaction_id"] for each in preview(settings, LIMIT).examples] == ["b1"]


@given(st.integers(2, 13).flatmap(lambda digits: st.lists(st.integers(1, 10**digits), min_size=2, max_size=8)))
def test_sums_differences_products_and_means_are_right_to_a_thousandth(thousandths):
    *earlier, amount = thousandths
    payments = [payment(number, number, each / 1000) for number, each in enumerate(thousandths)]
    batch = FastPath(SETTINGS).features(batch_of(payments))
    total, count = sum(earlier), len(earlier)
    exact = {
        "card_amount_sum_24h": total,
        "card_amount_max_24h": max(earlier),
        "card_amount_sum_24h + amount": total + amount,
        "card_amount_sum_24h - amount": total - amount,
        "amount * 3": amount * 3,
        "amount * 1.1 - amount / 10": amount,
        "card_amount_mean_24h * card_count_24h": total,
        "card_amount_deviation_24h + card_amount_mean_24h": amount,
        "card_amount_deviation_24h * card_count_24h": amount * count - total,
        "card_amount_sum_24h / card_count_24h - card_amount_mean_24h": 0,
    }
    if (mean := Fraction(total, count)).denominator == 1:
        exact["card_amount_mean_24h"] = int(mean)
    for formula, value in exact.items():
        tests = [f"{formula} {sign} {written(value + step)}" for step in (-1, 0, 1) for sign in ("<", "==", ">")]
        assert holds(tests, batch) == [False, False, True, False, True, False, True, False, False], formula


def test_a_divisor_that_is_truly_zero_gives_a_missing_value():
    batch = batch_of([payment("t", amount=0.3)])
    assert holds(["1 / (amount - 0.1 - 0.2) is missing", "1 / (amount - 0.1 - 0.2) < 0"], batch) == [True, False]


def test_arithmetic_on_constants_is_exact_and_never_fails():
    huge = "9" * 400
    conditions = [
        "amount == 0.1 + 0.2",
        "amount * 3 == 1 - 0.1",
        "1 / 3 * 3 == 1",
        f"amount < {huge} * 2",
        "amount < 1 / 0",
    ]
    assert holds(conditions, batch_of([payment("t", amount=0.3)])) == [True, True, True, True, False]
