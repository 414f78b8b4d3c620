"""Nothing lost, nothing twice and nothing changed, whatever breaks."""

import pytest

from tests.faults.failpoints import UNGUARDED
from tests.faults.fault_run import EVERY_FAULT, FUSED, SEPARATE, fault_run

SMALL_CACHE = {"cache_megabytes": 1}


def _check(report):
    print(report)
    assert min(report.expected.values()) > 0
    assert report.differences == {}


def test_a_few_faults_change_no_output(standalone, first_model):
    faults = ["kill outputs-sent", "kill before-marker", "pause before-cards", "empty_redis", "roll_back_redis"]
    _check(fault_run(standalone, first_model, faults, 100_000, seed=1, worker=SMALL_CACHE))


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
