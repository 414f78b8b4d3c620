"""The demo, and what it prints at 80 columns."""

import io
import os
import re
from datetime import UTC, datetime

import pytest
from rich.cells import cell_len
from rich.console import Console

from fraudstream.cli.demo_view import LivePanel, print_summary
from fraudstream.cli.terminal import stdout
from fraudstream.operations.demo.kernels import compile_kernels
from fraudstream.operations.demo.state import DemoState
from fraudstream_retrainer.deployment.registry import ModelRecord
from fraudstream_schemas.drift import DriftReport
from fraudstream_schemas.time import to_ms
from tests.support.detector import cli


def april(day):
    return datetime(2025, 4, day, tzinfo=UTC)


DETAIL = "with the category 'digital', missed frauds were reported on 6 cards in a day, against 0"
MODELS = [ModelRecord(f"202504{day:02}-27f62cd6", april(day), "fraud changed", day != 9, "why") for day in range(7, 13)]


def test_the_live_view_fits_a_terminal_of_80_by_24():
    psi = {"amount": 0.001, "merchant_fraud_count_30d": 0.036}
    drift = [
        DriftReport(april(1), april(7), "m", 1, "alarm", 0.004, psi, [], kind, DETAIL)
        for kind in ("field broke", "customers changed", "fraud changed")
    ]
    console = Console(file=io.StringIO(), width=80, markup=False)

    console.print(LivePanel(DemoState(225_488, decisions=100_000, alerts=1_000, drift=drift, models=MODELS)))

    lines = console.file.getvalue().splitlines()
    room_for_alerts = 5
    assert len(lines) + room_for_alerts <= 24
    assert any("score 0.004, merchant_fraud_count_30d 0.036" in line for line in lines)
    assert any("2025-04-12 Retrained (fraud changed), promoted 20250412-27f62cd6" in line for line in lines)


def test_the_summary_tells_the_events_in_order_within_80_columns(monkeypatch):
    measures = {"frauds": 1_669, "alerts": 2_328, "recall": 0.7322, "precision": None, "average_precision": 0.7359}
    alarm = {"day": april(7), "diagnosis": "fraud changed", "detail": DETAIL, "response": "retrain now"}
    summary = measures | {"decisions": 225_488, "bus": "kafka", "diagnoses": [alarm], "models": MODELS[1:3]}
    monkeypatch.setattr(stdout, "width", 80)

    with stdout.capture() as printed:
        print_summary(summary | {"phases": {"before": measures}}, to_ms(april(1)))

    assert [line.rstrip() for line in printed.get().strip().splitlines()] == [
        "Decided 225,488 simulated transactions over Kafka and Redis.",
        "",
        "2025-04-01  A new kind of fraud begins",
        "2025-04-07  Drift alarm (fraud changed): with the category 'digital', missed",
        "            frauds were reported on 6 cards in a day, against 0. Response:",
        "            retrain now",
        "2025-04-08  Retrained (fraud changed), promoted 20250408-27f62cd6",
        "2025-04-09  Retrained (fraud changed), refused 20250409-27f62cd6",
        "",
        "period                frauds  alerts  recall  precision  average precision",
        "Before the new fraud  1,669   2,328   0.73    -          0.74",
        "All                   1,669   2,328   0.73    -          0.74",
    ]


def test_the_kernels_that_are_compiled_ahead_run():
    """The demo hides that process's errors, and would only be slower for them."""
    compile_kernels()


@pytest.mark.slow
@pytest.mark.servers
def test_the_demo_raises_alerts_diagnoses_a_new_fraud_and_recovers():
    done = cli("demo", environment=os.environ | {"COLUMNS": "80"})

    assert done.returncode == 0, done.stderr
    lines = (done.stderr + done.stdout).splitlines()
    assert max(map(cell_len, lines)) <= 80 and len(lines) <= 36
    assert "First alert: card" in done.stderr
    assert "over Kafka and Redis" in done.stdout
    assert done.stdout.index("Drift alarm (fraud changed)") < done.stdout.index("Retrained (fraud changed), promoted")
    before, during, after = (
        float(re.search(rf"{phase} +[\d,]+ +[\d,]+ +([\d.]+)", done.stdout)[1])
        for phase in ("Before the new fraud", "Until retraining", "After retraining")
    )
    assert during < min(before, after) - 0.1
