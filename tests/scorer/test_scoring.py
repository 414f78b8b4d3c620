import math
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from msgspec import structs

from fraudstream.offline.driver import FastPath
from fraudstream.settings import Settings
from fraudstream_aggregator.features.definitions import CardMeasure, EntityMeasure, LabelMeasure
from fraudstream_retrainer.stage import release_records
from fraudstream_schemas.control import Thresholds
from fraudstream_schemas.errors import BadBundle
from fraudstream_scorer.explain.reasons import top_reasons
from fraudstream_scorer.explain.wording import describer
from fraudstream_scorer.model.bundle import Calibration
from fraudstream_scorer.model.inputs import Inputs
from fraudstream_scorer.model.model import Model
from tests.support.rows import NOON_MS, batch_of, payment, transactions_of


def decide(records, payments):
    path = FastPath(Settings())
    path.publish(records)
    return path.decide(path.features(batch_of(payments)))


def amended(bundle, **changes):
    return replace(bundle, manifest=structs.replace(bundle.manifest, **changes))


def with_two_names_swapped(bundle):
    first, second, *rest = bundle.manifest.inputs.names
    return amended(bundle, inputs=structs.replace(bundle.manifest.inputs, names=[second, first, *rest]))


def test_keywords_mean_the_same_in_any_case_and_ids_do_not(first_model):
    def inputs_after_a_payment(**changes):
        fields = {"category": "grocery", "country": "FR", "merchant_id": "m"}
        rows = decide(first_model.records("first"), [payment(1, **fields), payment(2, 1, **fields | changes)]).rows
        model = Model(first_model.bundle)
        return dict(zip(model.inputs.names, np.nan_to_num(model.matrix(rows.batch)[:, 1], nan=-1), strict=True))

    usual = inputs_after_a_payment()
    assert usual["category_share"] > 0 and usual["country_share"] > 0 and usual["card_same_country_count_30d"] == 1
    assert inputs_after_a_payment(category="GROCERY", country="fr") == usual
    assert inputs_after_a_payment(merchant_id="M")["card_same_merchant_count_30d"] == 0


@pytest.mark.parametrize(
    ("review", "decline", "expected"),
    [(1, 2, "allow"), (0, 1, "review"), (-1, None, "review"), (-1, 0, "decline"), (-2, -1, "decline")],
)
def test_a_score_on_a_threshold_gets_that_thresholds_decision(first_model, review, decline, expected):
    (score,) = decide(first_model.records("first"), [payment("t")]).rows.batch["score"].to_pylist()
    thresholds = Thresholds(
        *(None if steps is None else score + steps * math.ulp(score) for steps in (review, decline))
    )
    records = [*first_model.merchant_risk, *release_records(first_model.bundle, None, "test", thresholds)]

    scored = decide(records, [payment("t")])

    assert [decision.decision for decision in scored.decisions()] == [expected]
    assert len(scored.alerts()) == (expected != "allow")


def test_each_row_uses_the_release_in_force_at_its_time(first_model):
    old, new = first_model.bundle, amended(first_model.bundle, thresholds=Thresholds(0.999))
    payments = [payment("after", 1), payment("long before", -(10**7)), payment("on", 0), payment("before", -0.001)]
    timed = [*release_records(old, NOON_MS - 1_000, "first"), *release_records(new, NOON_MS, "second")]

    assert decide(timed, payments).rows.batch["model"].to_pylist() == [new.version, old.version] * 2
    by_hand = [*timed, *release_records(old, None, "by hand")]
    assert set(decide(by_hand, payments).rows.batch["model"].to_pylist()) == {old.version}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (with_two_names_swapped, "different order"),
        (lambda bundle: amended(bundle, calibration=Calibration(1.5, 0.5)), "check rows"),
        (lambda bundle: replace(bundle, model=bundle.model[:-100]), "refused"),
    ],
)
def test_a_damaged_bundle_is_refused_and_the_old_model_stays(first_model, damage, message):
    damaged = damage(first_model.bundle)
    with pytest.raises(BadBundle, match=message):
        Model(damaged)

    scored = decide([*first_model.records("first"), *release_records(damaged, None, "second")], [payment("t")])
    assert scored.rows.batch["model"].to_pylist() == [first_model.bundle.version]


def test_contributions_add_up_to_the_scores_log_odds(first_model, stream):
    model = Model(first_model.bundle)
    matrix = model.matrix(FastPath(Settings()).features(transactions_of(stream))[-500:])
    scores = model.scores(matrix)
    assert np.ptp(np.log(scores / (1 - scores)) - model.contributions(matrix).sum(axis=0)) < 1e-3


def test_an_alert_gives_its_strongest_reasons_with_their_values(first_model, stream):
    path = FastPath(Settings())
    path.publish(first_model.records("first"))
    scored = path.decide(path.features(transactions_of(stream)))
    alerts = scored.alerts()

    assert len(alerts) > 100
    for alert, row in zip(alerts, scored.rows.batch.take(sorted(scored.reasons)).to_pylist(), strict=True):
        assert (alert.transaction.transaction_id, alert.transaction.amount) == (row["transaction_id"], row["amount"])
        pushes = [reason.contribution for reason in alert.reasons]
        assert pushes == sorted(pushes, reverse=True)
        assert pushes[-1] > 0
        for reason in alert.reasons:
            if reason.feature in row and reason.value is not None:
                assert reason.value == pytest.approx(row[reason.feature], abs=1e-4, rel=1e-7)


@pytest.mark.parametrize(
    ("name", "value", "text"),
    [
        ("card_count_1h", 7, "7 payments in the last hour"),
        ("card_count_24h", 1, "1 payment in the last 24 hours"),
        ("card_same_device_count_30d", 0, "first payment from this device in the last 30 days"),
        ("card_seconds_since_last_30d", 300, "5 minutes since the last payment"),
        ("merchant_fraud_rate_7d", 0.5, "50% of this merchant's payments over 7 days were fraud"),
        ("device_count_1h", 1, "1 earlier payment from this device in the last hour"),
        ("bin_declined_count_1h", 7, "7 attempts with this issuer prefix declined by the issuer in the last hour"),
        ("email_fraud_count_90d", 2, "2 frauds with this e-mail address reported in the last 90 days"),
        ("card_days_since_fraud_30d", 0.5, "12 hours since a payment on this card that was reported as fraud"),
        ("entry_mode_fraud_rate_30d", 0.125, "a smoothed fraud rate of 12.5% with this entry mode over 30 days"),
        ("attributes.{V14}", math.nan, "{V14} is missing"),
    ],
)
def test_reasons_read_as_words(name, value, text):
    assert describer(name)(value) == text


def test_every_measure_has_words_for_any_value():
    for entity, measures in (
        ("card", CardMeasure),
        ("merchant", LabelMeasure),
        ("ip", [*LabelMeasure, *EntityMeasure]),
    ):
        for measure in measures:
            name = f"{entity}_{measure.name.lower()}_7d".replace("distinct_7d", "distinct_cards_7d")
            texts = [describer(name, "card")(value) for value in (0, 2.5, math.nan)]
            assert all(text and "nan" not in text and "{" not in text for text in texts), measure


def test_a_reason_says_what_was_counted_and_which_key_is_missing():
    inputs = Inputs(["device_distinct_cards_24h"], [], {})
    model = Mock(
        inputs=inputs, features=inputs.feature_set, bundle=Mock(manifest=Mock(columns={})), contributions=np.ones_like
    )
    batch = batch_of([payment("a", device_id="d"), payment("b"), payment("c", device_id="d")])
    assert [first.text for (first,) in top_reasons(model, batch, np.array([[9, math.nan, math.nan]]))] == [
        "this device paid with 9 cards in the 24 hours before this payment",
        "no device given",
        "no history from this device yet",
    ]
