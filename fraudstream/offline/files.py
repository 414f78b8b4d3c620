"""Computes features, trains a model or scores, for all the rows of a file."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa

from fraudstream.offline.driver import Driver, FastPath, OnRows
from fraudstream.offline.entity_choices import training_settings
from fraudstream.offline.input_check import require_inputs
from fraudstream.settings import Settings
from fraudstream_producer.stream import Stream
from fraudstream_producer.timeline import Boundary, Step, Transactions, timeline
from fraudstream_retrainer.deployment.registry import ModelRegistry
from fraudstream_retrainer.fraud_history.outcomes import needed_columns
from fraudstream_retrainer.fraud_history.snapshot import has_same_key
from fraudstream_retrainer.stage import release_records
from fraudstream_retrainer.training.dataset import CannotTrain
from fraudstream_schemas.columns import ATTRIBUTE_PREFIX, TRANSACTIONS, times_ms, to_numpy
from fraudstream_schemas.control import ControlRecord
from fraudstream_schemas.errors import BadBundle
from fraudstream_schemas.time import Duration
from fraudstream_scorer.model.bundle import Bundle
from fraudstream_scorer.model.model import Model
from fraudstream_scorer.stage import Scored


@dataclass(frozen=True)
class FirstModel:
    """A model trained from a file, with the fraud history that it needs and why inputs were left out."""

    bundle: Bundle
    merchant_risk: list[ControlRecord]
    left_out: dict[str, str]
    label_delay: Duration | None = None

    def choices(self) -> dict[str, Any]:
        """Returns what training used and what it left out, as the commands print it."""
        features, entities = self.bundle.manifest.feature_set, dict[str, dict[str, Any]]()
        for each in features.label_features + features.entity_features:
            name = features.entities_of(each)[-1] if each.entity == "card" else each.entity
            columns = "+".join(features.entities[name].fields)
            entities.setdefault(name, {"columns": columns, "features": []})["features"].append(each.name)
        used = self.bundle.manifest.inputs.names
        return {"label_delay": str(self.label_delay), "used": used, "left_out": self.left_out, "entities": entities}

    def records(self, why: str) -> list[ControlRecord]:
        """Returns the control records that make this model live."""
        return [*self.merchant_risk, *release_records(self.bundle, None, why)]


def is_before(time_ms: int, step: Step) -> bool:
    """Returns whether a step belongs before this time. Labels always do, since none is used before it is reported."""
    if isinstance(step, Transactions):
        return bool(times_ms(step.batch)[0] < time_ms)
    return not isinstance(step, Boundary) or step.time_ms <= time_ms


def feature_schema(settings: Settings) -> pa.Schema:
    features = ((name, pa.float64()) for name in ("amount", *settings.features.names))
    return pa.schema([("transaction_id", pa.string()), *features, ("partial_history", pa.bool_())])


def compute_features(stream: Stream, settings: Settings, on_rows: OnRows) -> Iterator[pa.RecordBatch]:
    """Yields every transaction's features as batches of `feature_schema`, with nulls for missing values."""
    schema = feature_schema(settings)
    with TemporaryDirectory() as folder:
        driver = Driver(settings, Path(folder), precise=True, keyed=False)
        reporter, driver.archived_columns = (
            driver.retrainer.outcomes,
            needed_columns(settings.feature_set.daily_entities),
        )
        for scored in driver.run(timeline(stream, settings.label_delay.ms), on_rows):
            batch = scored.rows.batch
            driver.history.drop_before(reporter.start_ms(times_ms(batch)[0]))
            values = (to_numpy(batch[name]) for name in schema.names[1:-1])
            columns = [pa.array(column, mask=np.isnan(column)) for column in values]
            yield pa.record_batch([batch["transaction_id"], *columns, batch["partial_history"]], schema=schema)


def require_labels(stream: Stream) -> None:
    if not stream.labelled:
        raise CannotTrain(stream.why_unlabelled)


def train_on(
    driver: Driver, stream: Stream, as_of_ms: int, start_ms: int | None = None, search: bool = True
) -> FirstModel:
    """Trains on what the driver has seen, with the labels reported by `as_of_ms`."""
    from fraudstream_retrainer.training.discovery.selection import select_features

    require_labels(stream)
    chosen = select_features(driver.trainer, driver.trainer.examples(as_of_ms, start_ms), driver.settings.entities)
    trained = chosen.trainer.train(chosen.examples, as_of_ms, search)
    snapshot = driver.retrainer.snapshot(trained.bundle, driver.retrainer.state.closed_until_ms)
    unused = {name.removeprefix(ATTRIBUTE_PREFIX): why for name, why in trained.left_out.items()}
    return FirstModel(trained.bundle, snapshot, stream.left_out | chosen.left_out | unused, driver.settings.label_delay)


def train_file(
    stream: Stream,
    settings: Settings,
    folder: Path,
    as_of_ms: int,
    on_rows: OnRows,
    keep: bool = False,
    search: bool = True,
) -> FirstModel:
    """Trains on the rows before `as_of_ms`. With `keep`, their archive is left in `folder`.

    Without `search`, XGBoost keeps its default hyperparameters.
    """
    require_labels(stream)
    settings = training_settings(stream, settings)
    driver = Driver(settings, folder)
    steps = takewhile(lambda step: is_before(as_of_ms, step), timeline(stream, settings.label_delay.ms, (as_of_ms,)))
    deque(driver.run(steps, on_rows), maxlen=0)
    model = train_on(driver, stream, as_of_ms, search=search)
    if keep:
        driver.flush()
    return model


def chosen_version(registry: ModelRegistry, version: str | None = None) -> str | None:
    """Returns the version given, or else the live model's, or else the newest, or None if there is no model."""
    live, entries = registry.live(), registry.list_models()
    return version or (live.model if live else entries[-1].version if entries else None)


def load_model(registry: ModelRegistry, version: str | None = None) -> tuple[Model, list[ControlRecord]]:
    """Returns the model of `chosen_version`, and the control records that make it live."""
    if not (version := chosen_version(registry, version)):
        raise BadBundle(f"There is no model in {registry.folder}. Make one with `fraudstream train FILE`.")
    model, live = Model(registry.bundle(version)), registry.live()
    thresholds = live.thresholds if live and live.model == version else None
    return model, [*registry.merchant_risk(version), *release_records(model.bundle, None, "score", thresholds)]


def scoring_path(settings: Settings, model: Model, records: list[ControlRecord]) -> FastPath:
    """Returns a fast path that scores with this model, and computes only the features that it takes."""
    features = settings.features.with_features(list(model.features.names))
    path = FastPath(settings.model_copy(update={"features": features, "entities": model.inputs.entities}))
    if not has_same_key(records, path.keys):
        raise BadBundle(
            f"The fraud history of {model.version} was hashed under another card key, so none of it would be found. "
            "Give the key with which it was trained in FRAUDSTREAM_CARDS__KEY, or train again."
        )
    path.publish(records)
    return path


def score_stream(stream: Stream, path: FastPath, on_rows: OnRows, history: Stream | None = None) -> Iterator[Scored]:
    """Yields the stream's decisions, after the earlier rows of `history` have filled the windows."""
    in_force = path.controls.releases.latest()
    assert in_force
    require_inputs(stream, in_force.model.bundle)
    if history:
        require_inputs(history, in_force.model.bundle, windows_only=True)
        # A history that overlaps the stream holds the rows of the stream's first instant too.
        first = next(stream.batches())
        first_ids = first["transaction_id"].filter(times_ms(first) == stream.times[0]).to_pylist()
        for rows in history.batches():
            earlier = rows.select(TRANSACTIONS.names).filter(times_ms(rows) <= stream.times[0])
            path.features(earlier.filter(~np.isin(to_numpy(earlier["transaction_id"]), first_ids)))
    for rows in stream.batches():
        if len(features := path.features(rows.select(TRANSACTIONS.names))):
            yield path.decide(features)
        on_rows(len(rows))
