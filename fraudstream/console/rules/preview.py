"""Backtests a rule's condition on the archive's last days, to show what it would have caught and cost."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream.console.errors import Unavailable
from fraudstream.settings import Settings
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_retrainer.store.history import FRAUD, GENUINE, History
from fraudstream_schemas.columns import Array, to_numpy
from fraudstream_schemas.time import to_date
from fraudstream_scorer.rules.card_numbers import tokenised_condition
from fraudstream_scorer.rules.conditions import Conditions
from fraudstream_scorer.rules.hashing import TextHasher

_MAX_DAYS = 30
# Days are taken from the newest, until they hold this many transactions.
_MAX_ROWS = 10_000_000
_MAX_EXAMPLES = 6
_EXAMPLE_COLUMNS = ["transaction_id", "event_time", "card_id", "merchant_id", "amount"]


@dataclass
class Total:
    payments: int = 0
    amount: float = 0.0

    def add(self, chosen: Array, amounts: Array) -> None:
        self.payments += int(chosen.sum())
        self.amount += float(amounts[chosen].sum())


@dataclass
class Preview:
    """A condition's matches, split into `fraud`, `genuine` and `unknown`. `missed_fraud` is fraud that was allowed."""

    transactions: int = 0
    # Rows that were imported into the archive have no score, so a condition on the score never matches them.
    unscored: int = 0
    matches: Total = field(default_factory=Total)
    fraud: Total = field(default_factory=Total)
    genuine: Total = field(default_factory=Total)
    unknown: Total = field(default_factory=Total)
    missed_fraud: Total = field(default_factory=Total)
    already_alerted: Total = field(default_factory=Total)
    by_day: dict[int, int] = field(default_factory=dict)
    examples: list[dict[str, Any]] = field(default_factory=list)

    @property
    def precision(self) -> float | None:
        labelled = self.fraud.payments + self.genuine.payments
        return self.fraud.payments / labelled if labelled else None

    @property
    def period(self) -> str:
        return f"{to_date(min(self.by_day))} to {to_date(max(self.by_day))}"


def preview(settings: Settings, condition: str) -> Preview | None:
    """Backtests the condition. Returns None if there is no archive, as when no retrainer runs."""
    conditions, tokens = Conditions(TextHasher(bytes)), CardTokens(settings.cards, settings.home)
    # Without a key the archive has no token to match, and a preview must not make one.
    conditions.add(
        tokenised_condition(condition, tokens.text) if tokens.fingerprint() else condition, settings.feature_set
    )
    for _ in range(3):
        try:
            return _preview(DataDir(settings.home).history(settings.label_delay.ms), conditions)
        except FileNotFoundError:
            continue  # The retrainer has merged the files that were listed.
    raise Unavailable("The archive is changing too fast to be read. Try again.")


def _preview(history: History, conditions: Conditions) -> Preview | None:
    days, result = [], Preview()
    for day in reversed(history.transactions.days()[-_MAX_DAYS:]):
        if result.transactions < _MAX_ROWS:
            days.append(day)
            result.transactions += len(history.day_index(day).ids)
    if not days:
        return None
    outcomes = history.outcomes(days[-1], int(history.day_index(days[0]).times[-1]) + 1)
    for day in days:
        rows, outcome = history.rows(day), outcomes[day]
        scores = to_numpy(_column(rows, "score", pa.float64()))
        alerted = to_numpy(pc.not_equal(_column(rows, "decision", pa.string()), "allow").fill_null(False))
        (matched,), amounts = conditions.matches(rows, scores), to_numpy(rows["amount"]).clip(0)
        for total, chosen in (
            (result.matches, True),
            (result.fraud, outcome == FRAUD),
            (result.genuine, outcome == GENUINE),
            (result.unknown, (outcome != FRAUD) & (outcome != GENUINE)),
            (result.missed_fraud, (outcome == FRAUD) & ~alerted & ~np.isnan(scores)),
            (result.already_alerted, alerted),
        ):
            total.add(matched & chosen, amounts)
        result.unscored += int(np.isnan(scores).sum())
        result.by_day[day] = int(matched.sum())
        latest = np.flatnonzero(matched)[::-1][: _MAX_EXAMPLES - len(result.examples)]
        for row, code in zip(rows.select(_EXAMPLE_COLUMNS).take(latest).to_pylist(), outcome[latest], strict=True):
            result.examples.append(row | {"is_fraud": {FRAUD: True, GENUINE: False}.get(int(code))})
    return result


def _column(rows: pa.RecordBatch, name: str, kind: pa.DataType) -> pa.Array:
    return rows[name] if name in rows.schema.names else pa.nulls(len(rows), kind)
