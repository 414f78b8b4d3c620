"""Online learning between retrainings: corrections to the live model's log-odds, or new cases for a k-NN model."""

from typing import Any

import numpy as np
from msgspec import structs

from fraudstream_retrainer.store.history import FRAUD, GENUINE, History
from fraudstream_retrainer.training.choices import CASE_BASED
from fraudstream_retrainer.training.dataset import in_sample, is_holdout, was_computed
from fraudstream_retrainer.training.trainer import nan_to_none
from fraudstream_schemas.columns import Array
from fraudstream_schemas.time import DAY_MS, day_start
from fraudstream_scorer.model.bundle import Bundle, Case, Correction
from fraudstream_scorer.model.model import Model, bin_indices

_GENUINE_A_DAY = 1_000
_LEARNING_RATE, _L2 = 0.03, 1e-3


def uncorrected(bundle: Bundle) -> Bundle:
    return Bundle(structs.replace(bundle.manifest, corrections={}, cases=[]), bundle.model)


class OnlineLearner:
    """A logistic regression on each input's bin, fitted to the labels that came after the base model's training.

    It keeps nothing on disk: after a restart it goes through the same days again.
    """

    def __init__(self, history: History, base: Bundle) -> None:
        from river import linear_model, optim

        self.base, self._history = Model(base), history
        self._start_ms = self.base.last_event_ms + 1
        self._learnt_until_ms = day_start(self.base.trained_at_ms)
        references = base.manifest.reference
        self._edges = {name: each.edges for name, each in references.items() if name in self.base.inputs.names}
        self._known: dict[int, Array] = {}
        self._keeps_cases = base.manifest.training.method in CASE_BASED
        self._cases: dict[int, Case] = {}
        self._regression: Any = linear_model.LogisticRegression(optim.SGD(_LEARNING_RATE), l2=_L2, intercept_lr=0)

    def learn_until(self, now_ms: int, skipped_days: list[int]) -> None:
        for as_of_ms in range(self._learnt_until_ms + DAY_MS, now_ms + 1, DAY_MS):
            earlier, self._known = self._known, self._history.outcomes(self._start_ms, as_of_ms)
            for day, known in self._known.items():
                before = earlier[day] if len(earlier.get(day, ())) == len(known) else -1
                if day not in skipped_days:
                    self._learn(day, np.where(known != before, known, -1))
            self._learnt_until_ms = as_of_ms

    def bundle(self) -> Bundle:
        """Returns the base bundle with the corrections or cases learnt so far."""
        weights, base = self._regression.weights, self.base.bundle
        if self._keeps_cases:
            return Bundle(structs.replace(base.manifest, cases=list(self._cases.values())), base.model)
        corrections = {
            name: Correction(edges, [weights.get((name, number), 0.0) for number in range(len(edges) + 2)])
            for name, edges in self._edges.items()
        }
        return Bundle(structs.replace(base.manifest, corrections=corrections), base.model)

    def _learn(self, day: int, new_outcomes: Array) -> None:
        """Learns from the day's newly known outcomes, except those of the holdout cards."""
        index = self._history.day_index(day)
        params = self.base.bundle.manifest.training.params
        share = params["genuine_share"] if self._keeps_cases else min(1.0, _GENUINE_A_DAY / len(new_outcomes))
        chosen = (new_outcomes == FRAUD) | ((new_outcomes == GENUINE) & in_sample(index.ids, share))
        if not (chosen := chosen & (index.times >= self._start_ms)).any():
            return
        rows = self._history.rows(day, chosen)
        matrix = self.base.matrix(rows)
        usable = ~is_holdout(rows) & was_computed(rows, self.base.features.names)
        is_fraud, training_rows = new_outcomes[chosen] == FRAUD, np.flatnonzero(usable).tolist()
        if self._keeps_cases:
            # By id, so that a later label replaces an earlier one.
            ids = index.ids[chosen].tolist()
            self._cases |= {ids[row]: Case(nan_to_none(matrix[:, row]), bool(is_fraud[row])) for row in training_rows}
            return
        values = dict(zip(self.base.inputs.names, matrix, strict=True))
        bins = {name: bin_indices(values[name], edges).tolist() for name, edges in self._edges.items()}
        offsets = self.base.log_odds(matrix) - np.log(share)
        for row in training_rows:
            # The base model's log-odds serve as the intercept, so that only its errors are learnt.
            self._regression.intercept = float(offsets[row])
            self._regression.learn_one({(name, bins[name][row]): 1.0 for name in bins}, bool(is_fraud[row]))
