"""Refuses a file that lacks what a model takes, since its scores would be wrong with no sign of it."""

import shlex
from collections.abc import Collection

import numpy as np

from fraudstream_core.pan.card_secrets import is_card_secret
from fraudstream_producer.stream import Stream
from fraudstream_schemas.columns import ATTRIBUTE_PREFIX, unpack_attributes, unpack_texts
from fraudstream_schemas.errors import BadFile
from fraudstream_scorer.model.bundle import Bundle, Manifest

# A field that no row has is refused if its missing rate in training makes that less likely than this.
_MIN_CHANCE = 0.01
# In a file with fewer rows, a blank column is just some missing values, as in a payment on the topic.
_MIN_BLANK_ROWS = 100
_MAX_NAMED = 12


def require_inputs(stream: Stream, bundle: Bundle, windows_only: bool = False) -> None:
    """Raises `BadFile` if no row has a field that the model takes, unless the user has declared it absent.

    With `windows_only`, the rows will only fill the windows, and need only the fields that those keep.
    """
    inputs, model = bundle.manifest.inputs, f"the model {bundle.version}"
    if inputs.needs_card and _lacking(stream, ["card_id"]):
        raise BadFile(
            f"{stream.name} has no card_id, and {model} was trained with cards. Say which with --column card_id=NAME."
        )
    windows = inputs.feature_set.card_features + inputs.feature_set.entity_features
    names = [each.name for each in windows] if windows_only else inputs.names
    rates = _missing_rates(bundle.manifest, names)
    expected = [field for field, rate in rates.items() if rate ** len(stream) < _MIN_CHANCE]
    allowed = set(stream.absent)
    if len(stream) < _MIN_BLANK_ROWS:
        allowed |= stream.fields | {ATTRIBUTE_PREFIX + name for name, why in stream.left_out.items() if why == "empty"}
    if not (lacking := _lacking(stream, [field for field in expected if field not in allowed], inputs.names)):
        return
    named, more = lacking[:_MAX_NAMED], f" and {len(lacking) - _MAX_NAMED} more" if len(lacking) > _MAX_NAMED else ""
    mapped, absent = (" ".join(f"--column {shlex.quote(f'{field}={to}')}" for field in named) for to in ("NAME", ""))
    numbers = {field for field in lacking if field.startswith(ATTRIBUTE_PREFIX) and field in inputs.names}
    as_text = {header: "not a number" for header, source in stream.sources.items() if source in numbers}
    unused = ", ".join(f"{name!r} ({why})" for name, why in list((as_text | stream.left_out).items())[:_MAX_NAMED])
    raise BadFile(
        f"{stream.name} has no values for {', '.join(named)}{more}, which {model} takes. "
        f"Name the column with {mapped}, or say that there is none with {absent}."
        + (f" Columns that were not read: {unused}." if unused else "")
    )


def _missing_rates(manifest: Manifest, names: list[str]) -> dict[str, float]:
    """Returns, for each field behind these inputs, an upper bound on the share of training rows that lacked it."""
    rates: dict[str, float] = {}
    required = manifest.inputs.required_fields()
    for name in names:
        # An input whose window was still filling has no reference, but the check rows are a sample of it too.
        if reference := manifest.reference.get(name):
            rate = reference.shares[-1]
        else:
            rate = float(np.mean([row.inputs[name] is None for row in manifest.check_rows]))
        for field in required[name]:
            # The reader drops a card's secrets, so no file can supply one.
            if not is_card_secret(field.removeprefix(ATTRIBUTE_PREFIX)):
                rates[field] = min(rate, rates.get(field, 1))
    return rates


def _lacking(stream: Stream, fields: Collection[str], numeric: Collection[str] = ()) -> list[str]:
    """Returns the fields that no row has. It stops reading once each has been seen, usually in the first batch."""
    lacking = list(fields)
    for rows in stream.batches():
        attributes = [field for field in lacking if field.startswith(ATTRIBUTE_PREFIX)]
        values = unpack_attributes(rows["attributes"], [name.removeprefix(ATTRIBUTE_PREFIX) for name in attributes])
        empty = {field for field, row in zip(attributes, values, strict=True) if np.isnan(row).all()}
        # Text will do for an attribute that is only an entity's field.
        keys = sorted(empty.difference(numeric))
        texts = unpack_texts(rows, [name.removeprefix(ATTRIBUTE_PREFIX) for name in keys])
        empty -= {field for field, column in zip(keys, texts, strict=True) if column.null_count < len(rows)}
        empty |= {field for field in lacking if field in rows.schema.names and rows[field].null_count == len(rows)}
        lacking = [field for field in lacking if field in empty]
        if not lacking:
            break
    return lacking
