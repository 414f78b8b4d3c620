"""A model's file may come from anyone who can write to the control topic."""

import base64
import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fraudstream_retrainer.training.choices import ModelChoice
from fraudstream_retrainer.training.methods import tune
from fraudstream_retrainer.training.trainer import check_rows
from fraudstream_schemas.control import Thresholds
from fraudstream_schemas.errors import BadBundle
from fraudstream_schemas.time import to_datetime
from fraudstream_scorer.inference.ensembles import Forest
from fraudstream_scorer.inference.serialization import PREDICTOR_TYPES, deserialize, serialize
from fraudstream_scorer.model.bundle import BUNDLE_FORMAT, Bundle, Manifest, Training
from fraudstream_scorer.model.inputs import Inputs
from fraudstream_scorer.model.model import Model
from tests.support.methods import drawn

ROWS = replace(rows := drawn(400, 0), names=[f"attributes.{name}" for name in rows.names])


def bundled(fitted):
    training = Training(*[to_datetime(0)] * 3, len(ROWS), 0, fitted.params, {})
    inputs, checks = Inputs(ROWS.names, [], {}), check_rows(fitted, ROWS)
    manifest = Manifest(BUNDLE_FORMAT, inputs, fitted.calibration, Thresholds(0.5), {}, checks, training)
    return Bundle(manifest, fitted.serialized)


@pytest.fixture(scope="module")
def bundles():
    choices = [ModelChoice(model=model) for model in ("stack", "pca-svm")]
    choices.append(ModelChoice(model="mars-ann-cbr", cascade=True, cascade_recall_loss=0.9))
    return [bundled(tune(choice, ROWS, ROWS, 0.03, False)) for choice in choices]


def members(document):
    """Every dictionary in it."""
    if isinstance(document, dict):
        yield document
    for child in document.values() if isinstance(document, dict) else document if isinstance(document, list) else ():
        yield from members(child)


def test_the_names_in_a_file_stay_as_stored(bundles):
    parts = [each for bundle in bundles for each in members(json.loads(bundle.model)) if "type" in each]
    assert {each["type"]: " ".join(list(each)[1:]) for each in parts} == {
        "Boosted": "trees inputs",
        "Cascade": "screen gate dear",
        "Columns": "sources is_flag fills means scales",
        "Forest": "roots left feature value",
        "Linear": "weights intercept",
        "Neighbours": "points is_fraud count",
        "Network": "weights biases",
        "Prepared": "columns inner",
        "Reviewed": "classifier precedents",
        "Stack": "members blend",
        "SupportVectors": "vectors weights intercept gamma components offsets",
    }


def test_these_bundles_load_and_hold_every_listed_type(bundles):
    assert all(Model(bundle).version == bundle.version for bundle in bundles)
    assert {
        each.get("type") for bundle in bundles for each in members(json.loads(bundle.model))
    } >= PREDICTOR_TYPES.keys()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.update(type="pathlib.Path"), "not listed"),
        (lambda model: model["columns"]["fills"].update(dtype="O"), "dtype"),
        (lambda model: model["columns"]["sources"].update(data=indices(99, model)), "input that it does not have"),
        (lambda model: model["columns"]["sources"].update(data=indices(-1, model)), "input that it does not have"),
        (lambda model: model["inner"]["vectors"]["shape"].reverse(), "do not fit"),
        (lambda model: model["inner"].update(gamma=1.0), "check rows"),
    ],
)
def test_a_file_that_is_not_as_trained_is_refused(bundles, change, message):
    document = json.loads(bundles[1].model)
    change(document["model"])
    with pytest.raises(BadBundle, match=message):
        Model(replace(bundles[1], model=json.dumps(document).encode()))


def indices(value, model):
    return base64.b64encode(np.full(model["columns"]["sources"]["shape"], value, np.int32)).decode()


@pytest.mark.parametrize(
    ("left", "feature"),
    [([0, -1, -1], 0), ([2, -1, -1], 0), ([1, 2, -1, -1], 0), ([1, -1, -1, -1], 0), ([1, -1, -1], 1), ([-2], 0)],
    ids=["loop", "beyond the end", "two parents", "orphan", "unknown input", "before the start"],
)
def test_trees_that_a_walk_could_leave_are_refused(left, feature):
    arrays = (np.array(values, np.int32) for values in ([0, len(left)], left, [feature] * len(left)))
    with pytest.raises(ValueError, match="laid out"):
        deserialize(serialize(Forest(*arrays, np.zeros(len(left), np.float32)), ["x"]))


def test_any_damaged_field_is_refused_or_harmless(bundles):
    @given(st.data())
    def damage(data):
        bundle = bundles[data.draw(st.integers(0, 2))]
        document = json.loads(bundle.model)
        owners = list(members(document))
        owner, donor = (owners[data.draw(st.integers(0, len(owners) - 1))] for _ in range(2))
        owner[data.draw(st.sampled_from(sorted(owner)))] = data.draw(
            st.sampled_from([None, -1, 0, 2**70, "x", [], [3], {}, "donor"]).map(
                lambda value: json.loads(json.dumps(donor)) if value == "donor" else value
            )
        )
        try:
            model = Model(replace(bundle, model=json.dumps(document).encode()))
        except BadBundle:
            return
        assert np.isfinite(model.scores(ROWS.matrix)).all()

    damage()
