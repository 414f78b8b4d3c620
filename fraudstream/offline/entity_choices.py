"""Applies the user's choice of entities to a file, whose own column names may stand for fields."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

import pyarrow as pa

from fraudstream.offline.driver import settings_for_stream
from fraudstream.settings import Settings
from fraudstream_aggregator.features.entities import BUILT_IN, OWN_FIELDS, Entity
from fraudstream_core.mapping.layouts import name_key
from fraudstream_producer.stream import Stream
from fraudstream_retrainer.training.discovery.candidates import history_group, name_for, window_groups
from fraudstream_schemas.columns import ATTRIBUTE_PREFIX
from fraudstream_schemas.errors import BadSetting
from fraudstream_scorer.model.bundle import Bundle

_MAX_NAMED = 60


def training_settings(stream: Stream, settings: Settings) -> Settings:
    """Returns `settings_for_stream`, with columns named as a payment names them. It refuses an unknown name."""
    settings = settings_for_stream(stream, settings)
    if not stream.sources:
        return settings
    columns, entities = _key_columns(stream), entity_fields(stream, settings.entities)
    exclude = tuple(_excluded(stream, settings, columns, name) for name in settings.training.exclude)
    training, features = settings.training.model_copy(update={"exclude": exclude}), settings.features
    if "outcome" in stream.fields and training.discover:
        features = features.with_features([*features.names, "card_declined_count_24h"])
    return settings.model_copy(update={"entities": entities, "training": training, "features": features})


def entity_fields(stream: Stream, declarations: Mapping[str, Sequence[str]]) -> dict[str, tuple[str, ...]]:
    """Returns the declarations with their columns named as a payment names them. It refuses an unknown column."""
    columns = _key_columns(stream)

    def declaration(name: str, entity: Entity) -> tuple[str, ...]:
        return Entity(tuple(_column(stream, columns, each, f"The entity {name}") for each in entity.fields)).declaration

    return {name: declaration(name, Entity.of(*fields)) for name, fields in declarations.items()}


def feature_settings(stream: Stream, settings: Settings, entities: Iterable[str], bundle: Bundle | None) -> Settings:
    """Returns settings that also name all that training tries for these entities, and the model's entity features."""
    settings = training_settings(stream, settings)
    groups = (group for name in entities for group in (history_group(name), *window_groups(name, stream.fields)))
    features = settings.feature_set.with_names([*settings.features.names, *(n for each in groups for n in each.names)])
    if bundle:
        of_model = bundle.manifest.feature_set
        features |= of_model.with_names(each.name for each in of_model.report_features + of_model.entity_features)
    unusable = set() if settings.label_delay.ms else {each.name for each in features.report_features}
    names = [name for name in features.names if name in settings.features.names or name not in unusable]
    update = {"features": settings.features.with_features(names), "entities": features.request().entities}
    return settings.model_copy(update=update)


def _key_columns(stream: Stream) -> dict[str, str]:
    """Returns the fields and attributes that an entity can be made of, by their own names and by their columns'."""
    read = {header: source.removeprefix(ATTRIBUTE_PREFIX) for header, source in stream.sources.items()}
    usable = {header: name for header, name in read.items() if name in OWN_FIELDS or name != stream.sources[header]}
    # The issuer prefix has no column of its own where it is taken from the card number.
    present = stream.fields | stream.absent | ({"bin"} if any(map(_has_bins, islice(stream.batches(), 1))) else set())
    fields = [field for field in OWN_FIELDS if field in present]
    return {name: name for name in (*fields, *usable.values())} | usable


def _has_bins(rows: pa.RecordBatch) -> bool:
    return bool(rows["bin"].null_count < len(rows))


def _column(stream: Stream, columns: dict[str, str], given: str, subject: str) -> str:
    if found := columns.get(given) or {name_key(name): column for name, column in columns.items()}.get(name_key(given)):
        # An attribute keeps the user's spelling, by which the workers' settings will name it too.
        return given if name_key(found) == name_key(given) and found not in OWN_FIELDS else found
    why = next((f" ({why})" for name, why in stream.left_out.items() if name_key(name) == name_key(given)), "")
    raise BadSetting(
        f"{subject} needs the column {given!r}, and {stream.name} has none of that name that can be a key{why}. "
        f"The known ones are {_listed(columns)}."
    )


def _excluded(stream: Stream, settings: Settings, columns: dict[str, str], given: str) -> str:
    entities = [*settings.feature_set.entities, *(name_for(Entity((each,)), BUILT_IN) for each in columns.values())]
    if column := {name_key(name): column for name, column in columns.items()}.get(name_key(given)):
        return column
    # A feature's name begins with its entity's, and so does the name of a combination.
    if given in (*settings.features.names, *stream.fields) or any(f"{given}_".startswith(f"{e}_") for e in entities):
        return given
    raise BadSetting(
        f"There is no entity, column or feature {given!r} to exclude. The entities are "
        f"{_listed(settings.feature_set.entities)}, and the columns of {stream.name} are {_listed(columns)}."
    )


def _listed(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:_MAX_NAMED]) + (f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else "")
