"""Reads and writes model.json: XGBoost's own JSON, or a tree of predictors with their arrays."""

from dataclasses import fields, is_dataclass
from typing import Any, Literal

import msgspec
import numpy as np

from fraudstream_scorer.inference.composites import Cascade, Preprocessed, Preprocessor, Stack
from fraudstream_scorer.inference.dense import Linear, Network, SupportVectors
from fraudstream_scorer.inference.ensembles import Boosted, Forest
from fraudstream_scorer.inference.knn import KnnClassifier, KnnOverride
from fraudstream_scorer.inference.predictor import Predictor
from fraudstream_scorer.inference.trees import Trees

# The only classes that a model file can name. Nothing is imported by name, so loading a file runs no code of its own.
PREDICTOR_TYPES: dict[str, type[Predictor]] = {
    **{kind.__name__: kind for kind in (Boosted, Cascade, Forest, Linear, Network, Stack, SupportVectors)},
    "Neighbours": KnnClassifier,
    "Prepared": Preprocessed,
    "Reviewed": KnnOverride,
}
_STORED_TYPES: dict[Any, str] = {kind: name for name, kind in PREDICTOR_TYPES.items()} | {Preprocessor: "Columns"}
# The fields that have another name in the file.
_STORED_FIELDS = {
    "preprocessor": "columns",
    "first_stage": "screen",
    "threshold": "gate",
    "second_stage": "dear",
    "knn": "precedents",
}


class _StoredArray(msgspec.Struct):
    dtype: Literal["<f4", "<f8", "<i4", "|u1", "|b1"]
    shape: list[int]
    data: bytes


def serialize(predictor: Predictor, names: list[str]) -> bytes:
    return msgspec.json.encode({"feature_names": names, "model": _encode(predictor)})


def deserialize(model: bytes) -> tuple[Predictor, list[str]]:
    """Returns the validated predictor and the names of its inputs."""
    document = msgspec.json.decode(model)
    if "learner" in document:
        names = document["learner"]["feature_names"]
        predictor: Predictor = Boosted(Trees.parse(document["learner"]), len(names))
    else:
        names, predictor = document["feature_names"], _decode(Predictor, document["model"])
    predictor.validate(len(names))
    return predictor, names


def _encode(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return {"dtype": value.dtype.str, "shape": value.shape, "data": value.tobytes()}
    if isinstance(value, list | tuple):
        return [_encode(item) for item in value]
    if is_dataclass(value):
        members = {_STORED_FIELDS.get(each.name, each.name): getattr(value, each.name) for each in fields(value)}
        return {"type": _STORED_TYPES[type(value)]} | {name: _encode(member) for name, member in members.items()}
    return value


def _decode(wanted: Any, value: Any) -> Any:
    if wanted is not Predictor:
        array = msgspec.convert(value, _StoredArray)
        return np.frombuffer(array.data, array.dtype).reshape(array.shape).copy()
    if value["type"] not in PREDICTOR_TYPES:
        raise ValueError(f"it has a part of the type {value['type']!r:.60}, which is not listed")
    renamed = {name: value[stored] for name, stored in _STORED_FIELDS.items() if stored in value}
    return msgspec.convert(value | renamed, PREDICTOR_TYPES[value["type"]], dec_hook=_decode)
