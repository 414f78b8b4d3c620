"""Nothing lost, nothing twice and nothing changed, whatever breaks."""

import numpy as np
import pyarrow as pa
import pytest

from fraudstream_schemas.time import DAY_MS
from tests.faults.failpoints import UNGUARDED
from tests.faults.fault_run import EVERY_FAULT, FUSED, SEPARATE, fault_run
from tests.support.rows import payment

SMALL_CACHE = {"cache_megabytes": 1}
MERCHANT_WINDOWS = ("merchant_count_72h", "merchant_amount_sum_72h", "merchant_distinct_cards_72h")


def _check(report):
    print(report)
    assert min(report.expected.values()) > 0
    assert report.differences == {}


def _check_merchant_windows(detector):
    """Each row lies between the payments that came on time and all. Probes then find the state exact."""
    detector.send(payment(f"probe-{each}", 60, card=f"probe-{each}", merchant_id=f"m{each}") for each in range(500))
    detector.drain()
    columns = ["transaction_id", "event_time", "amount", "card_id", "merchant_id", *MERCHANT_WINDOWS]
    rows = pa.Table.from_batches(each.select(columns) for each in detector.scored_batches()).to_pandas()
    rows["time"], is_probe = rows.event_time.astype("int64"), rows.transaction_id.str.startswith("probe")
    rows = rows.iloc[np.argsort(rows.transaction_id.str[1:].mask(is_probe, str(2**40)).astype(int), kind="stable")]
    rows["on_time"] = rows.time == rows.time.cummax()
    for _, group in rows.groupby("merchant_id"):
        times, on_time, counts = group.time.to_numpy(), group.on_time.to_numpy(), group.merchant_count_72h.to_numpy()
        inside = (times > times[:, None] - 3 * DAY_MS) & (times <= times[:, None]) & ~np.eye(len(times), dtype=bool)
        assert (np.tril(inside & on_time).sum(axis=1) <= counts)[on_time].all()
        assert (counts <= inside.sum(axis=1)).all()
        earlier = group[inside[-1]]
        expected = [len(earlier), pytest.approx(earlier.amount.sum()), earlier.card_id.nunique()]
        assert group.iloc[-1][list(MERCHANT_WINDOWS)].tolist() == expected


WITH_ENTITIES = {"features": {"extra": MERCHANT_WINDOWS}, "then": _check_merchant_windows}


def test_a_few_faults_change_no_output(standalone, first_model):
    faults = ["kill outputs-sent", "kill before-marker", "pause before-cards", "empty_redis", "roll_back_redis"]
    _check(fault_run(standalone, first_model, faults, 100_000, seed=1, worker=SMALL_CACHE, **WITH_ENTITIES))


@pytest.mark.long
def test_every_fault_leaves_the_entity_windows_exact(own_broker, first_model):
    _check(fault_run(own_broker, first_model, EVERY_FAULT, 200_000, seed=6, **WITH_ENTITIES))


@pytest.mark.long
def test_the_check_fails_without_the_offset_guard(standalone, first_model):
    report = fault_run(
        standalone, first_model, ["kill committed", "empty_redis"], 30_000, 1, environment={UNGUARDED: "1"}
    )
    print(report)
    assert report.differences["decisions repeated"] > 0


@pytest.mark.long
def test_faults_of_workers_and_redis_in_a_million_transactions_change_no_output(standalone, first_model):
    faults = [fault for fault in EVERY_FAULT if fault != "restart_broker"]
    _check(fault_run(standalone, first_model, faults, 1_000_000, seed=5))


@pytest.mark.long
def test_a_commit_whose_offsets_are_never_taken_is_left_behind(standalone, first_model):
    _check(fault_run(standalone, first_model, ["hang sending-offsets"], 30_000, seed=5, workers=FUSED[:1]))


def test_a_worker_that_hangs_starts_again_by_itself(standalone, first_model):
    _check(fault_run(standalone, first_model, ["hang outputs-sent"], 30_000, seed=5, workers=FUSED[:1]))


@pytest.mark.long
def test_over_a_hundred_faults_in_a_million_transactions_change_no_output(own_broker, first_model):
    _check(fault_run(own_broker, first_model, [*EVERY_FAULT * 6, *["kill"] * 6], 1_000_000, seed=2))


@pytest.mark.long
def test_every_fault_with_separate_roles_changes_no_output(own_broker, first_model):
    _check(fault_run(own_broker, first_model, EVERY_FAULT, 100_000, seed=3, workers=SEPARATE, worker=SMALL_CACHE))


@pytest.mark.long
def test_every_fault_on_a_redis_cluster_changes_no_output(redis_cluster, first_model):
    _check(fault_run(redis_cluster, first_model, EVERY_FAULT, 100_000, seed=4, worker=SMALL_CACHE))
