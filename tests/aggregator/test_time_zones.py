"""Hours, night and the weekend in the bank's time zone."""

import math
from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from fraudstream.offline.driver import FastPath
from fraudstream.settings import Settings, load_settings
from fraudstream_retrainer.stage import release_records
from fraudstream_schemas.errors import BadSetting
from fraudstream_scorer.model.bundle import Bundle
from fraudstream_scorer.model.inputs import InputReader, Inputs
from tests.support.rows import batch_of, payment

TOKYO = {"time_zone": "Asia/Tokyo"}
TOKYO_NOON = "2026-03-02T03:00:00Z"


def at(time):
    return batch_of([payment("t") | {"event_time": time}])


@pytest.mark.parametrize(
    ("zone", "time", "hour", "is_night", "is_weekend"),
    [
        (None, TOKYO_NOON, 3, 1, 0),
        ("Asia/Tokyo", TOKYO_NOON, 12, 0, 0),
        ("Asia/Tokyo", "2026-03-06T15:00:00Z", 0, 1, 1),
        ("Asia/Kolkata", "2026-03-08T18:30:00Z", 0, 1, 0),
        ("America/New_York", "2026-03-07T10:30:00Z", 5.5, 1, 1),
        ("America/New_York", "2026-03-08T10:30:00Z", 6.5, 0, 1),
        ("Europe/Berlin", "2025-10-26T00:30:00Z", 2.5, 1, 1),
        ("Europe/Berlin", "2025-10-26T01:30:00Z", 2.5, 1, 1),
    ],
)
def test_the_calendar_follows_the_zones_clocks(zone, time, hour, is_night, is_weekend):
    (row,) = FastPath(Settings(features={"time_zone": zone}), precise=True).features(at(time)).to_pylist()
    assert (row["is_night"], row["is_weekend"]) == (is_night, is_weekend)
    assert (row["hour_sin"], row["hour_cos"]) == pytest.approx(
        (math.sin(hour * math.pi / 12), math.cos(hour * math.pi / 12))
    )


def test_the_zone_is_the_mappings_unless_another_is_set():
    assert FastPath(Settings(mapping=TOKYO)).features(at(TOKYO_NOON))["is_night"].to_pylist() == [0]
    overruled = Settings(mapping=TOKYO, features={"time_zone": "UTC"})
    assert FastPath(overruled).features(at(TOKYO_NOON))["is_night"].to_pylist() == [1]
    with pytest.raises(BadSetting, match=r"features\.time_zone: 'Tokyo' is not a time zone"):
        load_settings(features={"time_zone": "Tokyo"})


@pytest.mark.parametrize("workers", [{}, TOKYO, {"time_zone": "America/Lima"}])
def test_a_model_keeps_its_own_zone_whatever_the_workers_settings(workers):
    rows = FastPath(Settings(features=workers)).features(at(TOKYO_NOON))
    in_utc, in_tokyo = (InputReader(Inputs(["is_night", "hour_cos"], [], {}, **zone)) for zone in ({}, TOKYO))
    np.testing.assert_allclose(in_utc.matrix(rows)[:, 0], [1, math.sqrt(0.5)], rtol=1e-6)
    np.testing.assert_allclose(in_tokyo.matrix(rows)[:, 0], [0, -1])


def test_workers_that_are_given_no_zone_take_the_live_models(first_model):
    manifest = first_model.bundle.manifest
    manifest = structs.replace(manifest, inputs=structs.replace(manifest.inputs, **TOKYO))
    path = FastPath(Settings())
    path.publish(release_records(replace(first_model.bundle, manifest=manifest), None, "test"))
    assert path.features(at(TOKYO_NOON))["is_night"].to_pylist() == [0]


def test_a_refund_reads_the_same_whichever_sign_it_was_sent_with(first_model):
    refunds = [payment("a", 0, -80, "c-1"), payment("b", 0, 80, "c-2", kind="refund")]
    matrix = InputReader(first_model.bundle.manifest.inputs).matrix(FastPath(Settings()).features(batch_of(refunds)))
    np.testing.assert_array_equal(matrix[:, 0], matrix[:, 1])


def test_a_bundles_version_does_not_depend_on_where_its_zone_was_read_from(first_model):
    manifest = first_model.bundle.manifest
    inputs = Inputs(**structs.asdict(manifest.inputs) | {"time_zone": b"UTC".decode()})
    assert (
        Bundle(structs.replace(manifest, inputs=inputs), first_model.bundle.model).version == first_model.bundle.version
    )
