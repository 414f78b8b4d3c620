"""Trains a model on the history, and packs it into a bundle with its thresholds and PSI reference."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from msgspec import structs
from pydantic import Field

from fraudstream_aggregator.features.definitions import FeatureSet
from fraudstream_aggregator.features.entities import EntityKeys
from fraudstream_retrainer.drift.psi import SCORE, references
from fraudstream_retrainer.store.history import FRAUD, History
from fraudstream_retrainer.training.budget import DEFAULT_SHARE, Budget, ScoredTraffic
from fraudstream_retrainer.training.choices import ModelChoice
from fraudstream_retrainer.training.dataset import (
    CannotTrain,
    Dataset,
    Examples,
    sample_examples,
    sample_traffic,
    was_computed,
)
from fraudstream_retrainer.training.feature_selection import choose_inputs
from fraudstream_retrainer.training.fitted import FittedModel
from fraudstream_retrainer.training.recompute import with_features
from fraudstream_schemas.columns import Array, times_ms, to_numpy
from fraudstream_schemas.control import MAX_REVIEW_THRESHOLD, Thresholds
from fraudstream_schemas.time import DAY_MS, WEEK_MS, Duration, to_datetime
from fraudstream_scorer.model.bundle import Bundle, CheckRow, Manifest, Training, lowest_format
from fraudstream_scorer.model.inputs import InputReader

MIN_FRAUDS = 10
_VALIDATION_SHARE = 0.2
_TRAFFIC_ROWS = 200_000
_CHECK_ROWS = 64


class TrainingPolicy(ModelChoice):
    span: Duration = Duration("120d")
    max_genuine_rows: int = Field(default=240_000, ge=1_000)
    discover: bool = True
    # The entities, columns and features that no model may take.
    exclude: tuple[str, ...] = ()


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
    features: FeatureSet
    policy: TrainingPolicy
    budget: Budget
    keys: EntityKeys

    def examples(self, as_of_ms: int, start_ms: int | None = None) -> Examples:
        """Samples the training span, extended if frauds are few. Drops partial-history rows if enough frauds stay."""
        days = self.history.days(start_ms or 0, as_of_ms) or [as_of_ms]
        newest, span_ms = min(days[-1] + DAY_MS, as_of_ms - self.history.label_delay_ms), self.policy.span.ms
        while newest - span_ms > days[0] and self._frauds(newest - span_ms, as_of_ms) < 50 * MIN_FRAUDS:
            span_ms *= 2
        start_ms = max(start_ms or 0, newest - span_ms)
        examples = self.completed(sample_examples(self.history, start_ms, as_of_ms, self.policy.max_genuine_rows))
        whole = ~to_numpy(examples.rows["partial_history"]) & was_computed(examples.rows, self.features.names)
        return examples[whole] if examples.is_fraud[whole].sum() >= 2 / 3 * examples.is_fraud.sum() else examples

    def completed(self, examples: Examples) -> Examples:
        return replace(examples, rows=self.completed_rows(examples.rows))

    def completed_rows(self, rows: pa.RecordBatch, features: FeatureSet | None = None) -> pa.RecordBatch:
        """Adds to archived rows the entity features that they lack, of those given or else of the trainer's."""
        return with_features(rows, features or self.features, self.history, self.keys)

    def train(
        self,
        examples: Examples,
        as_of_ms: int,
        search: bool = True,
        template: Manifest | None = None,
        traffic_rows: int = _TRAFFIC_ROWS,
        held_out: Array | None = None,
    ) -> Trained:
        """Tunes a model, validating on the `held_out` rows or else the latest, then refits it on all the examples.

        With `template`, an earlier model's manifest, it skips tuning and keeps that model's parameters and calibration.
        """
        from fraudstream_retrainer.training.methods import refit, tune

        is_validation = validation_rows(examples) if held_out is None else held_out
        inputs, left_out = choose_inputs(examples, self.features, self.policy.exclude)
        reader = InputReader(inputs)
        rows = Dataset(inputs.names, reader.matrix(examples.rows), examples.is_fraud, examples.weight, examples.times)
        last_day = self.history.day_index(self.history.days(0, as_of_ms)[-1])
        as_of_ms = min(as_of_ms, int(last_day.times[-1]) + 1)
        rows_a_day, validation = self.rows_a_day(as_of_ms), None
        if template:
            final = refit(template.training.params, template.calibration, rows)
        else:
            alert_share = self.budget.alert_share(rows_a_day) or DEFAULT_SHARE
            fitted = tune(self.policy, rows[~is_validation], unseen := rows[is_validation], alert_share, search)
            validation = Validation(examples[is_validation], fitted.scores(unseen.matrix))
            final = refit(fitted.params, fitted.calibration, rows)

        traffic = sample_traffic(self.history, as_of_ms - WEEK_MS, as_of_ms, traffic_rows)
        assert traffic is not None
        recent = reader.matrix(self.completed_rows(traffic, inputs.feature_set))
        recent_scores = final.scores(recent)
        # The threshold comes from the latest week if that was not trained on, or else from the validation rows.
        week_unseen = times_ms(traffic)[0] > examples.times[~examples.is_fraud][-1] - DAY_MS
        week = ScoredTraffic(recent_scores, times_ms(traffic), as_of_ms, rows_a_day)
        in_force = template.thresholds.review if template else MAX_REVIEW_THRESHOLD
        ordinary, rows_a_day = week.without_bursts(self.budget, in_force)
        sample = ordinary, np.ones(len(ordinary))
        if validation and not (week_unseen and len(traffic) >= len(validation.scores) / 8):
            sample = validation.scores, validation.examples.weight
        review = self.budget.review_threshold(*sample, rows_a_day)
        decline = validation.decline_threshold(self.budget) if validation else template and template.thresholds.decline

        first, last = to_datetime(examples.times[0]), to_datetime(examples.times[-1])
        size, quality = round(examples.weight.sum()), validation.quality() if validation else {}
        training = Training(to_datetime(as_of_ms), first, last, size, examples.frauds, final.params, quality)
        thresholds = Thresholds(review, max(decline, review) if decline else None)
        values = dict(zip(inputs.names, recent, strict=True)) | {SCORE: recent_scores}
        reference = references(self.history, inputs.feature_set, traffic, values)
        checks = check_rows(final, rows)
        manifest = Manifest(lowest_format(inputs), inputs, final.calibration, thresholds, reference, checks, training)
        manifest = structs.replace(manifest, discover=self.policy.discover, exclude=self.policy.exclude)
        return Trained(Bundle(manifest, final.serialized), left_out, validation)

    def rows_a_day(self, as_of_ms: int) -> float:
        """Returns the mean daily number of transactions over the last week, or 0 if it had none."""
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
    """Returns which rows validate: the last fifth by time, or more where that has under a tenth of the frauds."""
    frauds, genuine = examples.times[examples.is_fraud & ~examples.presumed], examples.times[~examples.is_fraud]
    require_both_outcomes(len(frauds), len(genuine))
    cut = genuine[int(len(genuine) * (1 - _VALIDATION_SHARE))]
    cut = max(min(cut, frauds[-max(3, len(frauds) // 10)]), frauds[len(frauds) // 2])
    if not (genuine[0] < cut <= genuine[-1] and frauds[0] < cut):
        raise CannotTrain("Frauds and genuine payments do not overlap in time, so none can be held out to validate")
    return examples.times >= cut


def check_rows(model: FittedModel, rows: Dataset) -> list[CheckRow]:
    """Returns the newest rows of each outcome, with the scores that the training library gives them."""
    newest = [np.flatnonzero(kind)[-_CHECK_ROWS // 2 :] for kind in (rows.is_fraud, ~rows.is_fraud)]
    matrix = rows.matrix.take(np.concatenate(newest), axis=1)
    inputs = (dict(zip(rows.names, nan_to_none(row), strict=True)) for row in matrix.T)
    return list(map(CheckRow, inputs, model.calibration.scores(model.library_margins(matrix)).tolist()))


def nan_to_none(values: Array) -> list[float | None]:
    return [None if np.isnan(value) else value for value in values.tolist()]
