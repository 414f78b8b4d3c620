"""Backtests a labelled file: trains on the rows before the test period, then scores and retrains as if live."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream.evaluation.metrics import Outcomes
from fraudstream.offline.driver import Driver, OnRows
from fraudstream.offline.entity_choices import training_settings
from fraudstream.offline.files import FirstModel, is_before, require_labels, train_on
from fraudstream.settings import Settings
from fraudstream_producer.stream import Stream
from fraudstream_producer.timeline import timeline
from fraudstream_retrainer.deployment.registry import ModelRecord
from fraudstream_retrainer.training.trainer import MIN_FRAUDS
from fraudstream_schemas.columns import Array, times_ms, to_numpy
from fraudstream_schemas.drift import DriftReport
from fraudstream_schemas.errors import BadSetting
from fraudstream_schemas.time import to_datetime
from fraudstream_scorer.stage import Scored

_SAMPLED_ALERTS = 100


@dataclass(frozen=True)
class Period:
    test_from_ms: int
    test_until_ms: int | None = None
    train_from_ms: int | None = None


@dataclass(frozen=True)
class Backtest:
    first_model: FirstModel
    outcomes: Outcomes
    models: list[ModelRecord]
    drift: list[DriftReport]
    # The rows on which input importance and latency are measured.
    sample: pa.RecordBatch


def require_frauds(stream: Stream, period: Period) -> None:
    """Raises `BadSetting` if the backtest would have too few frauds to train on, or none to measure."""
    start_ms, end_ms = _test_span(stream, period)
    require_labels(stream)
    times = np.concatenate([times_ms(rows)[to_numpy(rows["is_fraud"].fill_null(False))] for rows in stream.batches()])
    first, start, end = np.searchsorted(times, [period.train_from_ms or 0, start_ms, end_ms])
    frauds = f"its frauds run {_format_span(times)}" if len(times) else "it has no fraud at all"
    if start == end:
        raise BadSetting(
            f"The test period, {_format_span([start_ms, end_ms])}, holds no fraud of {stream.name}, so nothing could "
            f"be measured; {frauds}. Choose another period with --test-from and --test-until."
        )
    if start - first < MIN_FRAUDS:
        raise BadSetting(
            f"Training needs at least {MIN_FRAUDS} frauds, and {stream.name} has {max(0, start - first)} to learn from "
            f"before the test period; {frauds}. Choose another period with --test-from and --train-from."
        )


def backtest(
    stream: Stream,
    settings: Settings,
    period: Period,
    on_rows: OnRows = lambda rows: None,
    on_scored: Callable[[Scored, Driver], None] = lambda scored, driver: None,
    explain: bool = True,
) -> Backtest:
    start_ms, end_ms = _test_span(stream, period)
    settings = training_settings(stream, settings)
    steps = takewhile(partial(is_before, end_ms), timeline(stream, settings.label_delay.ms, (start_ms, end_ms)))
    first_model, decided, samples = None, [], []
    with TemporaryDirectory() as folder:
        driver = Driver(settings, Path(folder), keyed=False)
        for step in steps:
            if not first_model and not is_before(start_ms, step):
                first_model = train_on(driver, stream, start_ms, period.train_from_ms)
                driver.fast_path.publish(first_model.records("first model"))
            for scored in driver.run([step], on_rows, explain):
                if first_model:
                    on_scored(scored, driver)
                    decided.append(scored.rows.batch.select(["transaction_id", "score", "decision"]))
                    samples.append(_sample(scored.rows.batch))
    assert first_model
    outcomes = Outcomes.of(stream, pa.Table.from_batches(decided))
    return Backtest(first_model, outcomes, driver.models, driver.drift_reports, pa.concat_batches(samples))


def _test_span(stream: Stream, period: Period) -> tuple[int, int]:
    end_ms = int(stream.times[-1]) + 1 if period.test_until_ms is None else period.test_until_ms
    if not 0 < stream.rows_before(period.test_from_ms) < stream.rows_before(end_ms):
        span = _format_span(stream.times)
        raise BadSetting(f"A backtest needs rows both before and in its test period; the data runs {span}")
    return period.test_from_ms, end_ms


def _format_span(times: Array | list[int]) -> str:
    return " to ".join(f"{to_datetime(times[end]):%Y-%m-%d %H:%M}" for end in (0, -1))


def _sample(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Returns some of the batch's alerts, and as many other rows."""
    alerted, rng = to_numpy(pc.not_equal(batch["decision"], "allow")), np.random.default_rng(0)
    alerts = rng.permutation(np.flatnonzero(alerted))[:_SAMPLED_ALERTS]
    return batch.take(np.r_[alerts, rng.permutation(np.flatnonzero(~alerted))[: max(1, len(alerts))]])
