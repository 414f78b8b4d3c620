"""Train, score and backtest on a pandas DataFrame. None of it needs a server."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import msgspec
import pandas as pd
import pyarrow as pa

from fraudstream.evaluation import backtest as backtesting
from fraudstream.evaluation.reports.backtest import figures
from fraudstream.offline.files import FirstModel, load_model, score_stream, scoring_path, train_file
from fraudstream.offline.frames import FrameInput
from fraudstream.offline.output import decision_rows
from fraudstream.settings import Settings, load_settings
from fraudstream_retrainer.deployment.registry import ModelRecord
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_schemas.control import ControlRecord
from fraudstream_schemas.time import wall_clock_ms
from fraudstream_scorer.model import model as scorer

# Settings that override those of `fraudstream.toml`, such as `{"label_delay": "3d"}`.
Overrides = Mapping[str, Any] | None
# The columns of each entity, such as `{"account": ["bin", "postcode"]}`.
Entities = Mapping[str, Sequence[str]] | None
_SETTING_OF = {
    "columns": ("files", "columns"),
    "method": ("training", "model"),
    "retrain": ("retrain", "policy"),
    "exclude": ("training", "exclude"),
    "discover": ("training", "discover"),
}


class Model:
    """A trained model, as `train` and `load` return it. `left_out` says why `train` did not use a column."""

    def __init__(self, trained: FirstModel, records: list[ControlRecord], settings: Settings) -> None:
        self._trained, self._records, self._home, self._cards = trained, records, settings.home, settings.cards
        manifest = trained.bundle.manifest
        self.version: str = trained.bundle.version
        self.method: str = manifest.training.method
        self.inputs: list[str] = list(manifest.inputs.names)
        self.entities: dict[str, dict[str, Any]] = trained.choices()["entities"]
        self.left_out: dict[str, str] = trained.left_out
        self.validation_average_precision: float = manifest.training.validation["average_precision"]

    def __repr__(self) -> str:
        return f"<fraudstream.Model {self.version}: {self.method} on {len(self.inputs)} inputs>"

    def save(self) -> Path:
        """Saves the model in the home folder, where `fraudstream models promote` finds it, and returns its path."""
        registry, bundle = DataDir(self._home).registry, self._trained.bundle
        if self.version not in (record.version for record in registry.list_models()):
            registry.save(bundle, self._trained.merchant_risk)
            origin = self.version, bundle.manifest.training.as_of, "train in Python"
            registry.register(ModelRecord(*origin, promoted=False, why="saved from Python"))
        return registry.folder / self.version


@dataclass(frozen=True)
class Backtest:
    """A backtest's result: the test rows' `decisions`, as from `score`, and the `figures` of `backtest --json`."""

    decisions: pd.DataFrame
    figures: dict[str, Any]


def train(
    transactions: pd.DataFrame,
    *,
    method: str | None = None,
    entities: Entities = None,
    exclude: Sequence[str] | None = None,
    discover: bool | None = None,
    columns: Mapping[str, str] | None = None,
    settings: Overrides = None,
) -> Model:
    """Trains a model on labelled transactions. `columns` names a field's column, as in `{"amount": "Betrag"}`."""
    resolved = _settings(settings, entities, columns=columns, method=method, exclude=exclude, discover=discover)
    stream = FrameInput("transactions", transactions, resolved, wall_clock_ms(), use_labels=True).stream
    with TemporaryDirectory() as folder:
        trained = train_file(stream, resolved, Path(folder), wall_clock_ms(), lambda rows: None)
    return Model(trained, trained.records("score"), resolved)


def load(version: str | None = None, *, settings: Overrides = None) -> Model:
    """Loads a model from the home folder: the one named, or else the live one, or else the newest."""
    resolved = _settings(settings)
    registry = DataDir(resolved.home).registry
    model, records = load_model(registry, version)
    return Model(FirstModel(model.bundle, registry.merchant_risk(model.version), {}), records, resolved)


def score(
    transactions: pd.DataFrame,
    model: Model,
    *,
    history: pd.DataFrame | None = None,
    columns: Mapping[str, str] | None = None,
    settings: Overrides = None,
) -> pd.DataFrame:
    """Returns each row's `transaction_id`, `score`, `decision` and `reasons`. `history` fills the windows first."""
    # The model's fraud history was hashed under the card key of its own settings.
    own = {
        name: value for name, value in (("home", model._home), ("cards", model._cards)) if name not in (settings or {})
    }
    resolved = _settings(settings, columns=columns).model_copy(update=own)
    frame = FrameInput("transactions", transactions, resolved, wall_clock_ms(), use_labels=False)
    earlier = (
        None if history is None else FrameInput("history", history, resolved, wall_clock_ms(), use_labels=False).stream
    )
    path = scoring_path(resolved, scorer.Model(model._trained.bundle), model._records)
    return frame.align(map(decision_rows, score_stream(frame.stream, path, lambda rows: None, earlier)))


def backtest(
    transactions: pd.DataFrame,
    test_from: str | date = "80%",
    *,
    test_until: str | date | None = None,
    train_from: str | date | None = None,
    retrain: Literal["never", "monthly", "psi", "daily", "auto"] | None = None,
    method: str | None = None,
    entities: Entities = None,
    exclude: Sequence[str] | None = None,
    discover: bool | None = None,
    top_cards: int = 100,
    columns: Mapping[str, str] | None = None,
    settings: Overrides = None,
) -> Backtest:
    """Trains on the rows before `test_from`, then scores and retrains over the rest as a live run would.

    `test_from`, `test_until` and `train_from` each take a date, a time, or a share of the rows such as `"80%"`.
    """
    resolved = _settings(
        settings, entities, columns=columns, method=method, retrain=retrain, exclude=exclude, discover=discover
    )
    frame = FrameInput("transactions", transactions, resolved, wall_clock_ms(), use_labels=True)
    start_ms = frame.stream.parse_time(str(test_from))
    others = (frame.stream.parse_time(str(each)) if each else None for each in (test_until, train_from))
    period = backtesting.Period(start_ms, *others)
    backtesting.require_frauds(frame.stream, period)
    decided: list[pa.RecordBatch] = []
    run = backtesting.backtest(
        frame.stream, resolved, period, on_scored=lambda scored, _: decided.append(decision_rows(scored))
    )
    return Backtest(frame.align(decided).dropna(subset="score"), msgspec.to_builtins(figures(run, top_cards)))


def _settings(overrides: Overrides, entities: Entities = None, **arguments: Any) -> Settings:
    """Loads the settings. Each argument that is given overrides the one setting that it stands for."""
    given = dict(overrides or {})
    if entities:
        given["entities"] = {**given.get("entities", {}), **entities}
    for argument, value in arguments.items():
        if value or value is False:
            group, name = _SETTING_OF[argument]
            given[group] = {**given.get(group, {}), name: value}
    return load_settings(**given)
