"""From the history to a bundle."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pydantic import Field

from fraudstream_retrainer.drift.monitor import WEEK_MS
from fraudstream_retrainer.drift.psi import SCORE, reference_histogram
from fraudstream_retrainer.store.history import FRAUD, History
from fraudstream_retrainer.training.budget import DEFAULT_SHARE, Budget, ScoredTraffic
from fraudstream_retrainer.training.choices import ModelChoice
from fraudstream_retrainer.training.dataset import (
    CannotTrain,
    Examples,
    LabelledMatrix,
    sample_examples,
    sample_traffic,
)
from fraudstream_retrainer.training.feature_selection import choose_inputs
from fraudstream_schemas.columns import Array, times_ms, to_numpy
from fraudstream_schemas.control import MAX_MERCHANT_WINDOW, MAX_REVIEW_THRESHOLD, Thresholds
from fraudstream_schemas.time import DAY_MS, Duration, to_datetime
from fraudstream_scorer.model.bundle import BUNDLE_FORMAT, Bundle, CheckRow, Histogram, Manifest, Training
from fraudstream_scorer.model.inputs import InputReader

MIN_FRAUDS = 10
_VALIDATION_SHARE = 0.2
_TRAFFIC_ROWS = 200_000
_CHECK_ROWS = 64
# At a busy merchant this is just the age of the last tallies, so its drift says nothing about customers.
_FOLLOWS_LABEL_FEED = "merchant_days_since_genuine_"


class TrainingPolicy(ModelChoice):
    span: Duration = Duration("120d")
    max_genuine_rows: int = Field(default=240_000, ge=1_000)


@dataclass(frozen=True)
class Validation:
    """Held-out examples, scored by a model that was fitted without them."""

    examples: Examples
    scores: Array

    def decline_threshold(self, budget: Budget) -> float | None:
        return budget.decline_threshold(self.scores, self.examples.weight, self.examples.is_fraud)

    def quality(self) -> dict[str, float]:
        from sklearn.metrics import average_precision_score

        known = ~self.examples.presumed
        is_fraud, weight = self.examples.is_fraud[known], self.examples.weight[known]
        precision = average_precision_score(is_fraud, self.scores[known], sample_weight=weight)
        return {"average_precision": float(precision), "frauds": float(is_fraud.sum())}


@dataclass(frozen=True)
class Trained:
    bundle: Bundle
    left_out: dict[str, str]
    validation: Validation | None


@dataclass(frozen=True)
class Trainer:
    history: History
    features: list[str]
    policy: TrainingPolicy
    budget: Budget

    def examples(self, as_of_ms: int, start_ms: int | None = None) -> Examples:
        """The policy's span, made longer where it holds few frauds. Rows with whole windows, if enough."""
        days = self.history.days(start_ms or 0, as_of_ms) or [as_of_ms]
        newest, span_ms = min(days[-1] + DAY_MS, as_of_ms - self.history.label_delay_ms), self.policy.span.ms
        while newest - span_ms > days[0] and self._frauds(newest - span_ms, as_of_ms) < 50 * MIN_FRAUDS:
            span_ms *= 2
        start_ms = max(start_ms or 0, newest - span_ms)
        examples = sample_examples(self.history, start_ms, as_of_ms, self.policy.max_genuine_rows)
        whole = ~to_numpy(examples.rows["partial_history"])
        return examples[whole] if examples.is_fraud[whole].sum() >= 0.5 * examples.is_fraud.sum() else examples

    def train(
        self,
        examples: Examples,
        as_of_ms: int,
        search: bool = True,
        recipe: Manifest | None = None,
        traffic_rows: int = _TRAFFIC_ROWS,
        held_out: Array | None = None,
    ) -> Trained:
        """Given an earlier model's manifest as `recipe`, it fits that kind of model once, and keeps its calibration.

        The rows that are `held_out` validate, or else the latest do.
        """
        from fraudstream_retrainer.training.methods import refit, tune

        later = validation_rows(examples) if held_out is None else held_out
        inputs, left_out = choose_inputs(examples, self.features)
        reader = InputReader(inputs)
        matrix = reader.matrix(examples.rows)
        rows = LabelledMatrix(inputs.names, matrix, examples.is_fraud, examples.weight, examples.times)
        as_of_ms = min(as_of_ms, self._last_event_ms(as_of_ms) + 1)
        rows_a_day, validation = self.rows_a_day(as_of_ms), None
        if recipe:
            final = refit(recipe.training.params, recipe.calibration, rows)
        else:
            alert_share = self.budget.alert_share(rows_a_day) or DEFAULT_SHARE
            fitted = tune(self.policy, rows[~later], unseen := rows[later], alert_share, search)
            validation = Validation(examples[later], fitted.scores(unseen.matrix))
            final = refit(fitted.params, fitted.calibration, rows)

        traffic = sample_traffic(self.history, as_of_ms - WEEK_MS, as_of_ms, traffic_rows)
        assert traffic is not None
        recent = reader.matrix(traffic)
        recent_scores = final.scores(recent)
        # Best for a budget is the latest week, if it has no outcomes yet and so was not trained on.
        week_unseen = times_ms(traffic)[0] > examples.times[~examples.is_fraud][-1] - DAY_MS
        week = ScoredTraffic(recent_scores, times_ms(traffic), as_of_ms, rows_a_day)
        ordinary, rows_a_day = week.without_bursts(
            self.budget, recipe.thresholds.review if recipe else MAX_REVIEW_THRESHOLD
        )
        sample = ordinary, np.ones(len(ordinary))
        if validation and not (week_unseen and len(traffic) >= len(validation.scores) / 8):
            sample = validation.scores, validation.examples.weight
        review = self.budget.review_threshold(*sample, rows_a_day)
        decline = validation.decline_threshold(self.budget) if validation else recipe and recipe.thresholds.decline

        checked = matrix.take(_check_positions(examples.is_fraud), axis=1)
        first, last = to_datetime(examples.times[0]), to_datetime(examples.times[-1])
        size, quality = round(examples.weight.sum()), validation.quality() if validation else {}
        manifest = Manifest(
            BUNDLE_FORMAT,
            inputs,
            final.calibration,
            Thresholds(review, max(decline, review) if decline else None),
            _references(dict(zip(inputs.names, recent, strict=True)) | {SCORE: recent_scores}, self._filling(traffic)),
            _check_rows(inputs.names, checked, final.library_scores(checked)),
            Training(to_datetime(as_of_ms), first, last, size, examples.frauds, final.params, quality),
        )
        return Trained(Bundle(manifest, final.serialized), left_out, validation)

    def _filling(self, traffic: pa.RecordBatch) -> tuple[str, ...]:
        """How the names begin of the inputs whose windows had not filled by the time of this traffic."""
        if to_numpy(traffic["partial_history"]).mean() > 0.1:
            return "card_", "merchant_", SCORE
        # A merchant's windows end a label delay back, so they fill that much later.
        known_ms = times_ms(traffic)[0] - self.history.label_delay_ms - self.history.transactions.days()[0]
        return ("merchant_",) if known_ms < MAX_MERCHANT_WINDOW.ms else ()

    def _last_event_ms(self, as_of_ms: int) -> int:
        return int(self.history.day_index(self.history.days(0, as_of_ms)[-1]).times[-1])

    def rows_a_day(self, as_of_ms: int) -> float:
        """Over the last week, and 0 if it had no transactions."""
        days = self.history.days(as_of_ms - WEEK_MS, as_of_ms)
        times = np.concatenate([np.empty(0, np.int64), *(self.history.day_index(day).times for day in days)])
        times = times[times < as_of_ms]
        return len(times) / max((as_of_ms - times[0]) / DAY_MS, 1 / 24) if len(times) else 0

    def _frauds(self, start_ms: int, as_of_ms: int) -> int:
        return sum(int((known >= FRAUD).sum()) for known in self.history.outcomes(start_ms, as_of_ms).values())


def require_both_outcomes(frauds: int, genuine: int) -> None:
    if frauds < MIN_FRAUDS or genuine < MIN_FRAUDS:
        raise CannotTrain(
            f"Training needs at least {MIN_FRAUDS} frauds and as many genuine payments with known outcomes, "
            f"and there are {frauds} and {genuine}"
        )


def validation_rows(examples: Examples) -> Array:
    """The last fifth by time, or more where that has under a tenth of the frauds."""
    frauds, genuine = examples.times[examples.is_fraud & ~examples.presumed], examples.times[~examples.is_fraud]
    require_both_outcomes(len(frauds), len(genuine))
    cut = genuine[int(len(genuine) * (1 - _VALIDATION_SHARE))]
    cut = max(min(cut, frauds[-max(3, len(frauds) // 10)]), frauds[len(frauds) // 2])
    if not (genuine[0] < cut <= genuine[-1] and frauds[0] < cut):
        raise CannotTrain("Frauds and genuine payments do not overlap in time, so none can be held out to validate")
    return examples.times >= cut


def _references(values: dict[str, Array], filling: tuple[str, ...]) -> dict[str, Histogram]:
    """None for the inputs whose windows were still filling, since they would drift by themselves."""
    unwatched = (*filling, _FOLLOWS_LABEL_FEED)
    return {name: reference_histogram(column) for name, column in values.items() if not name.startswith(unwatched)}


def _check_positions(is_fraud: Array) -> Array:
    return np.concatenate([np.flatnonzero(kind)[-_CHECK_ROWS // 2 :] for kind in (is_fraud, ~is_fraud)])


def _check_rows(names: list[str], matrix: Array, scores: Array) -> list[CheckRow]:
    rows = (dict(zip(names, nan_to_none(row), strict=True)) for row in matrix.T)
    return [CheckRow(row, score) for row, score in zip(rows, scores.tolist(), strict=True)]


def nan_to_none(values: Array) -> list[float | None]:
    return [None if np.isnan(value) else value for value in values.tolist()]
