"""Which attributes become a model's inputs."""

import numpy as np
import pytest

from fraudstream_aggregator.features.definitions import FeatureSet
from fraudstream_aggregator.features.entities import EntityKeys
from fraudstream_retrainer.drift.adversarial import adversarial_validation
from fraudstream_retrainer.drift.psi import reference_histogram
from fraudstream_retrainer.training.budget import Budget
from fraudstream_retrainer.training.dataset import Examples, sample_examples
from fraudstream_retrainer.training.feature_selection import choose_inputs
from fraudstream_retrainer.training.trainer import Trainer, TrainingPolicy
from fraudstream_schemas.columns import TRANSACTIONS, batch_with_nulls, pack_attributes
from fraudstream_scorer.model.model import Model
from tests.support.histories import add_day, at, empty_history, report

ROWS = np.arange(1_000)
IS_FRAUD = ROWS % 34 == 0
NOISE = np.random.default_rng(0).random(len(ROWS))
ODD_NAMES = ["a[0]", "x<y", 'say "a",\tb\\', "größe 😀", "line\nbreak\0", '"feature_names":[]']


def without(values, missing):
    return np.where(missing, np.nan, values)


@pytest.mark.parametrize(
    ("values", "leaks"),
    [
        (without(NOISE + IS_FRAUD, ROWS == 0), True),
        (without(NOISE - IS_FRAUD, ROWS == 1), True),
        (without(NOISE + IS_FRAUD, (ROWS < 2) | (ROWS % 2 == 1)), True),
        (without(NOISE, ~IS_FRAUD), True),
        (without(NOISE, IS_FRAUD), True),
        (without(NOISE + IS_FRAUD / 2, ROWS < 2), False),
        (without(NOISE + IS_FRAUD, ROWS > 70), False),
        (without(NOISE, IS_FRAUD | (ROWS % 2 == 1)), False),
    ],
)
def test_missing_values_do_not_hide_an_attribute_that_leaks_the_label(values, leaks):
    rows = batch_with_nulls(TRANSACTIONS, {"amount": NOISE, "attributes": pack_attributes({"x": values}, len(ROWS))})
    inputs, left_out = choose_inputs(Examples(rows, IS_FRAUD, np.ones(len(ROWS)), ROWS < 0), FeatureSet.of(()))
    assert ("gives the label away" in left_out.get("attributes.x", "")) == leaks
    assert ("attributes.x" in inputs.names) != leaks


def test_attributes_with_any_names_are_used_and_watched(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "fraudstream_retrainer.training.trainer.references",
        lambda *given: {name: reference_histogram(values) for name, values in given[-1].items()},
    )
    history, rng = empty_history(tmp_path), np.random.default_rng(0)
    for day in range(28):
        values = {name: rng.random(200) for name in ODD_NAMES} | {"rare[0]": without(rng.random(200), ROWS[:200] > 5)}
        values["a[0]"] += 5 * (day >= 21)
        add_day(history, day, 200, attributes=pack_attributes(values, 200))
        report(history, day, range(4, 8))
    trainer = Trainer(history, FeatureSet.of(()), TrainingPolicy(), Budget(), EntityKeys(bytes))
    examples = sample_examples(history, 0, at(21), 10_000)

    model = Model(trainer.train(examples, at(21), search=False).bundle)

    assert {f"attributes.{name}" for name in values} <= set(model.inputs.names)
    assert adversarial_validation(history, model, at(28))[1] == ["attributes.a[0]"]
