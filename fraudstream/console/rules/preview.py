"""Backtests a rule's condition on the archive's last days, to show what it would have caught and cost."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream.console.errors import RequestError, Unavailable
from fraudstream.console.rules.archived_features import lacking_features, rows_with
from fraudstream.console.rules.language import attribute_names, read_condition, require_attributes
from fraudstream.investigation.known_features import known_features
from fraudstream.settings import Settings
from fraudstream_aggregator.features.definitions import FeatureSet
from fraudstream_aggregator.features.entities import Entity
from fraudstream_core.pan.card_key import CardPolicy
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_retrainer.store.history import FRAUD, GENUINE
from fraudstream_schemas.columns import REVERSAL, Array, kind_codes, to_numpy
from fraudstream_schemas.time import to_date
from fraudstream_scorer.rules.conditions import Conditions, Uses
from fraudstream_scorer.rules.fields import TextField
from fraudstream_scorer.rules.hashing import HASH, TextHasher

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
    # The features that some rows were archived without, and that were computed from the archive for this preview.
    computed: list[str] = field(default_factory=list)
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


def preview(settings: Settings, condition: str, known: FeatureSet | None = None) -> Preview | None:
    """Backtests the condition. Returns None if there is no archive, as when no retrainer runs."""
    known, tokens = known or known_features(settings), CardTokens(settings.cards, settings.home)
    # Without a key the archive has no token to match, and a preview must not make one.
    if not tokens.key.read():
        if HASH.search(condition):
            raise RequestError("The condition has a hashed value, and this machine has no card key. Type the value.")
        tokens = CardTokens(CardPolicy(tokenise=False), settings.home)
    condition, uses = read_condition(condition, known, settings, tokens, not_card_numbers=True)
    conditions = Conditions(TextHasher(tokens.entity_secret))
    conditions.add(condition, known, any_feature=True)
    for _ in range(3):
        try:
            return _preview(settings, conditions, uses, known.with_names(uses.features))
        except FileNotFoundError:
            continue  # The retrainer has merged the files that were listed.
    raise Unavailable("The archive is changing too fast to be read. Try again.")


def _preview(settings: Settings, conditions: Conditions, uses: Uses, features: FeatureSet) -> Preview | None:
    history = DataDir(settings.home).history(settings.label_delay.ms)
    days, result = list[int](), Preview()
    for day in reversed(history.transactions.days()[-_MAX_DAYS:]):
        if result.transactions < _MAX_ROWS:
            days.insert(0, day)
            result.transactions += len(history.day_index(day).ids)
    if not days:
        return None
    outcomes = history.outcomes(days[0], int(history.day_index(days[-1]).times[-1]) + 1)
    result.computed, attributes = lacking_features(history, days[0], features.names), set[str]()
    # A payment that lacks one of an entity's fields has no value of it, and so matches nothing.
    entities = {name for each in features.windowed for name in features.entities_of(each)} | uses.entities
    without_values = {name: features.entities[name] for name in sorted(entities)}
    for day, rows in zip(days, rows_with(settings, history, days, features.with_names(result.computed)), strict=True):
        outcome = outcomes[day]
        attributes.update(attribute_names(rows["attributes"]), attribute_names(rows["texts"]))
        without_values = {name: each for name, each in without_values.items() if not len(each.values(rows).drop_null())}
        scores = to_numpy(_column(rows, "score", pa.float64()))
        alerted = to_numpy(pc.not_equal(_column(rows, "decision", pa.string()), "allow").fill_null(False))
        (matched,), amounts = conditions.matches(rows, scores), to_numpy(rows["amount"]).clip(0)
        matched &= kind_codes(rows) != REVERSAL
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
        latest = np.flatnonzero(matched)[-_MAX_EXAMPLES:]
        for row, code in zip(rows.select(_EXAMPLE_COLUMNS).take(latest).to_pylist(), outcome[latest], strict=True):
            result.examples.insert(0, row | {"is_fraud": {FRAUD: True, GENUINE: False}.get(int(code))})
    del result.examples[_MAX_EXAMPLES:]
    require_attributes(map(TextField.of, (*without_values.values(), *map(Entity.of, uses.attributes))), attributes)
    if without_values:
        raise RequestError(
            f"This cannot be previewed: no payment of {result.period} has a {next(iter(without_values))}."
        )
    return result


def _column(rows: pa.RecordBatch, name: str, kind: pa.DataType) -> pa.Array:
    return rows[name] if name in rows.schema.names else pa.nulls(len(rows), kind)
