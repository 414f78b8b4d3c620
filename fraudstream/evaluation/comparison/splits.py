"""Splits a file's rows, with their features, into a training set and a test set."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from sklearn.model_selection import train_test_split

from fraudstream.evaluation.metrics import Outcomes
from fraudstream.offline.driver import Driver, OnRows
from fraudstream.offline.entity_choices import training_settings
from fraudstream.offline.files import require_labels
from fraudstream.settings import Settings
from fraudstream_producer.stream import Stream
from fraudstream_producer.timeline import timeline
from fraudstream_retrainer.training.baselines.preparation import sample_mask
from fraudstream_retrainer.training.dataset import CannotTrain, Examples
from fraudstream_retrainer.training.discovery.selection import select_features
from fraudstream_retrainer.training.trainer import Trainer, require_both_outcomes, validation_rows
from fraudstream_schemas.columns import Array, one_batch
from fraudstream_schemas.time import to_datetime

TEST_SHARE = 0.2


@dataclass(frozen=True)
class Split:
    name: str
    as_of_ms: int
    train: Examples
    # Which training examples are for validation. Thresholds and the best model are chosen on them, never on `test`.
    held_out: Array
    test: pa.RecordBatch
    # The test rows' labels, with no scores yet.
    outcomes: Outcomes
    # It has the features that were chosen on `train`, and `left_out` says why not the others.
    trainer: Trainer
    left_out: dict[str, str]


class FeatureTable:
    """All of a file's rows, each with its features as they stood at its time, however the rows are then split."""

    def __init__(self, stream: Stream, settings: Settings, folder: Path, on_rows: OnRows) -> None:
        require_labels(stream)
        self._settings = settings = training_settings(stream, settings)
        driver, self._cut_ms = Driver(settings, folder, keyed=False), stream.time_at_share(1 - TEST_SHARE)
        self.trainer = driver.trainer
        steps = timeline(stream, settings.label_delay.ms, (self._cut_ms,))
        self._rows = pa.Table.from_batches(scored.rows.batch for scored in driver.run(steps, on_rows))
        count = len(self._rows)
        # Until a model scores them, the outcomes' `scores` hold their indices in `_rows`.
        undecided = {"score": np.arange(count), "decision": pa.repeat("allow", count)}
        self._outcomes = Outcomes.of(stream, pa.table({"transaction_id": self._rows["transaction_id"], **undecided}))
        require_both_outcomes(int(self._outcomes.is_fraud.sum()), int((~self._outcomes.is_fraud).sum()))

    def by_time(self) -> Split:
        """Returns a split that tests on the last fifth, and trains only on labels reported before that began."""
        tested = self._outcomes.times >= self._cut_ms
        if len(kinds := np.unique(self._outcomes.is_fraud[tested])) < 2:
            raise CannotTrain(
                f"The test rows, from {to_datetime(self._cut_ms):%Y-%m-%d %H:%M}, hold no "
                f"{'genuine payment' if kinds.any() else 'fraud'}, so no model can be measured. Try --split stratified."
            )
        train = self.trainer.examples(self._cut_ms)
        return self._split("by time", self._cut_ms, train, validation_rows(train), tested)

    def stratified(self, repeats: int) -> Iterator[Split]:
        """Yields random splits with the same share of fraud on both sides, as many papers use."""
        is_fraud = self._outcomes.is_fraud
        for seed in range(repeats):
            tested = _random_share(is_fraud, seed)
            used = ~tested
            used[~tested] = sample_mask(is_fraud[~tested], self.trainer.policy.max_genuine_rows)
            weight = np.where(is_fraud[used], 1, (~tested & ~is_fraud).sum() / (used & ~is_fraud).sum())
            train = Examples(self._features(used), is_fraud[used], weight, np.zeros(used.sum(), bool))
            as_of_ms = int(self._outcomes.times[-1]) + 1
            yield self._split(f"stratified {seed + 1}", as_of_ms, train, _random_share(train.is_fraud, seed), tested)

    def _features(self, chosen: Array) -> pa.RecordBatch:
        return one_batch(self._rows.take(self._outcomes.scores[chosen]))

    def _split(self, name: str, as_of_ms: int, train: Examples, held_out: Array, tested: Array) -> Split:
        require_both_outcomes(train.frauds, int((~train.is_fraud).sum()))
        chosen = select_features(self.trainer, train, self._settings.entities)
        test, outcomes = chosen.trainer.completed_rows(self._features(tested)), self._outcomes[tested]
        return Split(name, as_of_ms, chosen.examples, held_out, test, outcomes, chosen.trainer, chosen.left_out)


def _random_share(is_fraud: Array, seed: int) -> Array:
    _, drawn = train_test_split(np.arange(len(is_fraud)), test_size=TEST_SHARE, stratify=is_fraud, random_state=seed)
    return np.bincount(drawn, minlength=len(is_fraud)) > 0
