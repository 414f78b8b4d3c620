"""A model's file: XGBoost's own JSON, or JSON that names listed parts and holds their arrays."""

from dataclasses import fields, is_dataclass
from typing import Any, Literal

import msgspec
import numpy as np

from fraudstream_scorer.inference.composites import Cascade, Prepared, Stack
from fraudstream_scorer.inference.dense import Linear, Network, SupportVectors
from fraudstream_scorer.inference.ensembles import Boosted, Forest
from fraudstream_scorer.inference.knn import Neighbours, Reviewed
from fraudstream_scorer.inference.predictor import Predictor
from fraudstream_scorer.inference.trees import Trees

# All that a file can make. A name in it is looked up here, and is never imported.
PREDICTOR_TYPES: dict[str, type[Predictor]] = {
    kind.__name__: kind
    for kind in (Boosted, Cascade, Forest, Linear, Neighbours, Network, Prepared, Reviewed, Stack, SupportVectors)
}


class _StoredArray(msgspec.Struct):
    dtype: Literal["<f4", "<f8", "<i4", "|u1", "|b1"]
    shape: list[int]
    data: bytes


def serialize(part: Predictor, names: list[str]) -> bytes:
    return msgspec.json.encode({"feature_names": names, "model": _plain(part)})


def deserialize(model: bytes) -> tuple[Predictor, list[str]]:
    """The checked part, and the names of its inputs."""
    document = msgspec.json.decode(model)
    if "learner" in document:
        names = document["learner"]["feature_names"]
        part: Predictor = Boosted(Trees.parse(document["learner"]), len(names))
    else:
        names, part = document["feature_names"], _revived(Predictor, document["model"])
    part.check(len(names))
    return part, names


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return {"dtype": value.dtype.str, "shape": value.shape, "data": value.tobytes()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if is_dataclass(value):
        return {"type": type(value).__name__} | {
            each.name.replace("second_stage", "dear"): _plain(getattr(value, each.name)) for each in fields(value)
        }
    return value


def _revived(wanted: Any, value: Any) -> Any:
    if wanted is not Predictor:
        array = msgspec.convert(value, _StoredArray)
        return np.frombuffer(array.data, array.dtype).reshape(array.shape).copy()
    if value["type"] not in PREDICTOR_TYPES:
        raise ValueError(f"it has a part of the type {value['type']!r:.60}, which is not listed")
    value = {key.replace("dear", "second_stage"): each for key, each in value.items()}
    return msgspec.convert(value, PREDICTOR_TYPES[value["type"]], dec_hook=_revived)
