"""The bundle: a model file, and a manifest with everything else that serving the model needs."""

import hashlib
import io
import zipfile
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from fraudstream_aggregator.features.definitions import FeatureSet, respelt
from fraudstream_schemas.columns import Array
from fraudstream_schemas.control import Thresholds
from fraudstream_schemas.errors import BadBundle, require_format
from fraudstream_scorer.inference.trees import probabilities
from fraudstream_scorer.model.inputs import Inputs

# The newest format that can be read. `lowest_format` says which is written.
BUNDLE_FORMAT = 2
MANIFEST_FILE, MODEL_FILE = "manifest.json", "model.json"


class Calibration(Struct, frozen=True):
    """Platt scaling: the score is the logistic function of `slope * margin + intercept`."""

    slope: float = 1.0
    intercept: float = 0.0

    def log_odds(self, margins: Array) -> Array:
        return margins.astype(np.float64) * self.slope + self.intercept

    def scores(self, margins: Array) -> Array:
        return probabilities(margins, self.slope, self.intercept)


class Histogram(Struct, frozen=True):
    """A PSI reference: the share of rows in each bin between the edges, then the share of missing values."""

    edges: list[float]
    shares: list[float]


class Correction(Struct, frozen=True):
    """Log-odds that the online learner adds for each bin of one input, then for a missing value."""

    edges: list[float]
    weights: list[float]


class Case(Struct, frozen=True):
    """A labelled example for a k-NN model, with its inputs in the model's order."""

    inputs: list[float | None]
    is_fraud: bool


class CheckRow(Struct, frozen=True):
    """Inputs and the score that the training library gave them, which the scorer must reproduce on loading."""

    inputs: dict[str, float | None]
    score: float


class Training(Struct, frozen=True):
    """How the model was trained. `as_of` is the event time of training, and `params` is enough to fit it again."""

    as_of: datetime
    first_event: datetime
    last_event: datetime
    rows: int
    frauds: int
    params: dict[str, Any] = msgspec.field(name="recipe")
    validation: dict[str, float]

    @property
    def method(self) -> str:
        """The model's name, as `train --model` takes it."""
        return self.params.get("model", "xgboost")


class Manifest(Struct, frozen=True, omit_defaults=True):
    """The contents of manifest.json. Defaults are not written, so adding a field changes no bundle's version."""

    format: int
    inputs: Inputs
    calibration: Calibration
    thresholds: Thresholds
    reference: dict[str, Histogram]
    check_rows: list[CheckRow]
    training: Training
    # What the online learner has added to the trees, by input. The check rows are scored without it.
    corrections: dict[str, Correction] = {}
    # Cases labelled after training and added to a k-NN model. The check rows are scored without these too.
    cases: list[Case] = []
    # The training settings of these names, which hold for the models that are retrained from this one too.
    discover: bool = True
    exclude: tuple[str, ...] = ()

    @property
    def columns(self) -> dict[str, str]:
        """The feature behind each input whose name has had another meaning since the bundle was written."""
        return respelt(self.inputs.names) if self.format == 1 else {}

    @property
    def feature_set(self) -> FeatureSet:
        """What the workers must compute for this model."""
        columns = self.columns
        return self.inputs.feature_set.with_names(columns.get(name, name) for name in self.inputs.features)


def lowest_format(inputs: Inputs) -> int:
    """Returns 1 if the inputs are only the card's windows and the merchant's daily statistics in UTC, and else 2."""
    features = inputs.feature_set
    daily = all(each.entity == "merchant" and each.is_daily for each in features.label_features)
    return 1 if daily and not features.entity_features and inputs.time_zone == "UTC" else BUNDLE_FORMAT


@dataclass(frozen=True)
class Bundle:
    manifest: Manifest
    model: bytes

    @property
    def version(self) -> str:
        """The training date and a hash of the bundle's contents."""
        digest = hashlib.sha256(msgspec.json.encode(self.manifest) + self.model).hexdigest()
        return f"{self.manifest.training.as_of:%Y%m%d}-{digest[:8]}"

    def files(self) -> dict[str, bytes]:
        return {MANIFEST_FILE: msgspec.json.format(msgspec.json.encode(self.manifest)), MODEL_FILE: self.model}

    @classmethod
    def from_files(cls, name: str, files: dict[str, bytes]) -> "Bundle":
        try:
            format_version = int(msgspec.json.decode(files[MANIFEST_FILE])["format"])
            require_format(f"The bundle {name}", format_version, BUNDLE_FORMAT)
            return cls(msgspec.json.decode(files[MANIFEST_FILE], type=Manifest), files[MODEL_FILE])
        except KeyError as missing:
            raise BadBundle(f"The bundle {name} has no {missing}") from None
        except (msgspec.DecodeError, TypeError, ValueError) as error:
            raise BadBundle(f"The manifest of bundle {name} is damaged: {error}") from error

    def zipped(self) -> bytes:
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, data in self.files().items():
                archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
        return buffer.getvalue()

    @classmethod
    def unzipped(cls, name: str, data: bytes) -> "Bundle":
        try:
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                return cls.from_files(name, {member: archive.read(member) for member in archive.namelist()})
        except zipfile.BadZipFile as error:
            raise BadBundle(f"The bundle {name} is damaged: {error}") from error
