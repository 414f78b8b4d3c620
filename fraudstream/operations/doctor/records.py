"""Checks the keys, times and fields of a sample of transactions. No finding quotes a value."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream.operations.doctor.findings import Finding, fault, ok, warning
from fraudstream_aggregator.features.entities import field_values
from fraudstream_aggregator.recovery.log import RecoveryLog
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.kafka.config import PARTITIONERS
from fraudstream_core.kafka.records import InputBatch
from fraudstream_core.pan.card_numbers import CardNumbers
from fraudstream_core.pan.key_check import CheckedTokens
from fraudstream_schemas.columns import ATTRIBUTE_PREFIX, Array, times_ms, to_numpy, unpack_attributes
from fraudstream_schemas.time import HOUR_MS
from fraudstream_scorer.model.inputs import SHARES
from fraudstream_scorer.model.model import Model

# Fewer records say nothing about a field's usual values.
_MIN_RECORDS = 30
# A share or a median that differs from training by this factor is a fault.
_MAX_RATIO = 8
# For each field, the words in the names of the inputs that are missing without it.
_READ_BY = {
    "merchant_id": ("merchant_",),
    "category": ("category",),
    "channel": ("channel",),
    "country": ("country",),
    "currency": ("currency",),
    "device_id": ("device",),
    "lat": ("travel_speed",),
    "lon": ("travel_speed",),
}


def keys(kafka: Kafka, tokens: CheckedTokens, batch: pa.RecordBatch, records: InputBatch) -> Iterator[Finding]:
    """Checks that each card keeps to one partition, and to the one that our producers would choose."""
    topic, by_card = kafka.topics.transactions, dict[str, set[int]]()
    counted = _after_cutover(kafka, records)
    for card, record, is_counted in zip(batch["card_id"].to_pylist(), records, counted, strict=True):
        if card and is_counted:
            by_card.setdefault(card, set()).add(record.partition)
    if not by_card:
        return
    rekey = f'Key each payment by its card, or set rekey_from = "{topic}" and give topics.transactions another name.'
    if split := sum(len(partitions) > 1 for partitions in by_card.values()):
        detail = (
            f"{split:,} of {len(by_card):,} cards came on several partitions, and are scored on part of their history."
        )
        yield fault("keys", detail, rekey)
        return
    count, seen = len(kafka.partitions(topic)), [partition for (partition,) in by_card.values()]
    if tokens.partitions_for(list(by_card), count) == seen:
        yield ok("keys", f"Each of {len(by_card):,} cards keeps to the partition that we would give it.")
        return
    plain = [key.encode() for key in tokens.partition_keys(list(by_card))]
    detail = "Cards are not on the partitions that `warm`, `replay` and the HTTP API would give them."
    for name, partitioner in PARTITIONERS.items():
        if [partitioner(key, count) for key in plain] == seen:
            mend = f'Set partitioner = "{name}_random" in [bus.client], as your producers have it.'
            yield warning("keys", detail, mend)
            return
    if keyless := records.keys.null_count:
        yield fault("keys", f"{keyless:,} of {len(records):,} records have no key, so cards will be split.", rekey)
    else:
        yield warning("keys", f"{detail} The key is not the card's id, or it has another partitioner.", rekey)


def _after_cutover(kafka: Kafka, records: InputBatch) -> list[bool]:
    """Returns whether each record came after cards had moved to any new partitions. Until then, a card may use two."""
    recovery = RecoveryLog.if_exists(kafka)
    if not recovery or not (growth := recovery.growth()):
        return [True] * len(records)
    cutover = dict(enumerate(recovery.cutover(growth) or ()))
    return [record.offset >= cutover.get(record.partition, np.inf) for record in records]


def times(batch: pa.RecordBatch, records: InputBatch) -> Iterator[Finding]:
    """Warns if payments all lag or lead Kafka's timestamps by the same few hours, which suggests a time zone."""
    hours = (times_ms(batch) - records.timestamps_ms) / HOUR_MS
    low, middle, high = np.quantile(hours, [0.25, 0.5, 0.75])
    if 0.45 < abs(middle) < 14.1 and high - low < 0.1:
        detail = f"Payments are dated {abs(middle):.1f} hours {'after' if middle > 0 else 'before'} they reached Kafka."
        yield warning("times", detail, "If their times are local and name no zone, set time_zone in [mapping].")


def card_numbers(batch: pa.RecordBatch) -> Iterator[Finding]:
    """Warns if nearly all card ids pass the Luhn check, which one in ten other long ids does by chance."""
    cards = batch["card_id"].drop_null().unique()
    if len(cards) >= 5 and (CardNumbers.of(cards).lengths > 0).mean() > 0.9:
        detail = "The card ids look like real numbers, and with cards.tokenise = false they are stored as they come."
        yield warning("card numbers", detail, "Unless they are tokens of the same form, remove that setting.")


def fields(model: Model, batch: pa.RecordBatch) -> Iterator[Finding]:
    findings = [*_missing_fields(model, batch), *(_unusual_values(model, batch) if len(batch) >= _MIN_RECORDS else ())]
    yield from findings or [ok("fields", f"They are as {model.version} knows them from training.")]


def _missing_fields(model: Model, batch: pa.RecordBatch) -> Iterator[Finding]:
    names, reference = model.inputs.names, model.bundle.manifest.reference
    if model.inputs.needs_card and (cardless := batch["card_id"].null_count):
        finding = fault if cardless > len(batch) / 100 else warning
        detail = f"{cardless:,} of {len(batch):,} payments have no card_id, and would be dead letters."
        yield finding("fields", detail, "Name the card's field in [mapping] columns.")

    shares = {
        field: (1 - batch[field].null_count / len(batch), [n for n in names if any(word in n for word in words)])
        for field, words in _READ_BY.items()
    }
    shares |= {name: (float(np.mean(~np.isnan(values))), [name]) for name, values in _attributes(model, batch).items()}
    for name, needed in model.inputs.required_fields().items():
        for field in (field for field in needed if field not in (*_READ_BY, name)):
            missing = field_values(batch, field.removeprefix(ATTRIBUTE_PREFIX)).null_count
            shares.setdefault(field, (1 - missing / len(batch), []))[1].append(name)
    for field, (share, inputs) in shares.items():
        usual = max((1 - reference[name].shares[-1] if name in reference else 0 for name in inputs), default=0)
        if usual * len(batch) >= _MIN_RECORDS / 3 and share < usual / _MAX_RATIO:
            detail = f"{field} is in {share:.0%} of payments. The model uses it, and had it in {usual:.0%} or more."
            yield fault("fields", detail, "Name the field in [mapping] columns, or train without it.")


def _unusual_values(model: Model, batch: pa.RecordBatch) -> Iterator[Finding]:
    usual, now = float(np.median(model.inputs.amount_quantiles)), float(np.median(to_numpy(batch["amount"])))
    if usual > 0 and now > 0 and not 1 / _MAX_RATIO < now / usual < _MAX_RATIO:
        detail = f"The median amount is {now / usual:.2g} times that in training."
        mend = "Set minor_units in [mapping], so that the topic and the training file give the same unit."
        yield fault("fields", detail, mend)
    for name, known in model.inputs.shares.items():
        values = pc.ascii_lower(batch[SHARES[name]].drop_null())
        if name in model.inputs.names and len(values) >= _MIN_RECORDS and sum(known.values()) > 0.5:
            unseen = 1 - to_numpy(pc.is_in(values, pa.array(list(known), pa.string()))).mean()
            if unseen > 0.8:
                detail = f"{unseen:.0%} of payments have a {SHARES[name]} that the model has never seen."
                yield fault("fields", detail, "Spell the codes on the topic as in the training file, or train again.")


def _attributes(model: Model, batch: pa.RecordBatch) -> dict[str, Array]:
    names = [name for name in model.inputs.names if name.startswith(ATTRIBUTE_PREFIX)]
    values = unpack_attributes(batch["attributes"], [name.removeprefix(ATTRIBUTE_PREFIX) for name in names])
    return dict(zip(names, values, strict=True))
