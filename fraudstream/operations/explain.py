"""Finds a past decision with its features, reasons and history, and computes it again from the log."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fraudstream.investigation.past_cases import PastCase, past_cases
from fraudstream.offline.driver import FastPath
from fraudstream.operations.entity_history import EntityHistories, EntityHistory
from fraudstream.settings import Settings
from fraudstream_aggregator.features.definitions import WindowedFeature
from fraudstream_aggregator.recovery.backfill import card_transactions, history_before
from fraudstream_core.control.records import try_decode_control
from fraudstream_core.kafka import headers
from fraudstream_core.kafka.records import Record
from fraudstream_core.kafka.transport import Transport
from fraudstream_core.pan.key_check import checked_tokens
from fraudstream_retrainer.deployment.registry import ModelRegistry
from fraudstream_retrainer.store.archive import Archive
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_schemas.codecs.arrow import InvalidBatch, read_batch
from fraudstream_schemas.codecs.json import to_structs
from fraudstream_schemas.columns import TRANSACTIONS, one_batch, times_ms, with_column
from fraudstream_schemas.control import ControlRecord, Lists, OutcomeChanges, Release, Rules, to_chunks
from fraudstream_schemas.errors import FraudstreamError
from fraudstream_schemas.events import Decision, Reason, Transaction
from fraudstream_schemas.time import DAY_MS
from fraudstream_scorer.explain.reasons import top_reasons
from fraudstream_scorer.model.inputs import Inputs

_READ_ATTEMPTS = 3


class NoDecision(FraudstreamError):
    pass


@dataclass(frozen=True)
class Explanation:
    transaction: Transaction
    decision: Decision
    features: dict[str, float | None]
    reasons: list[Reason]
    # The card's payments that came earlier in the log and lie within its longest window.
    earlier_payments: list[Transaction]
    # The most similar earlier payments whose outcome is known.
    nearest_cases: list[PastCase]
    # What lies behind the features on entities, by the entity's name.
    entities: dict[str, EntityHistory]
    matches: bool
    # Each value that came out differently, as it was `recorded` and as it is `recomputed`.
    differences: dict[str, dict[str, Any]]


def explain(kafka: Transport[Settings], transaction_id: str) -> Explanation:
    settings = kafka.settings
    history = DataDir(settings.home).history(settings.label_delay.ms)
    archive = history.transactions
    row = _decided_row(kafka, archive, transaction_id)
    recorded, time_ms = row.to_pylist()[0], int(times_ms(row)[0])
    earlier = _earlier_payments(kafka, archive, row)

    path = FastPath(settings)
    path.publish(_controls_as_of(kafka, recorded))
    if not path.controls.releases.latest():
        path.publish(_cached_release(DataDir(settings.home).registry, recorded["release"]))
    if not (release := path.controls.releases.latest()):
        raise NoDecision(
            f"The release {recorded['release']} of {recorded['model']} cannot be loaded from Kafka or the home folder"
        )
    names = [name for name in path.requests.current.names if recorded.get(name) is not None]
    computed = path.requests.current.with_names(names)
    if any(each.entity not in ("card", "merchant") for each in computed.windowed):
        checked_tokens(kafka).check_key(needed=True)
    histories = EntityHistories(kafka, history, computed, row)
    features = path.features(pa.concat_batches([earlier, row.select(TRANSACTIONS.names).cast(TRANSACTIONS)]))[-1:]
    values = histories.windows(path.keys)
    # The control topic keeps the reported frauds of only the last few days.
    if any(_is_nan(features, each) and not _is_nan(row, each) for each in computed.report_features):
        values |= histories.reported(path.keys)
    for name, value in values.items():
        features = with_column(features, name, pa.array([value], features[name].type))
    # A rule may test the flag, which depends on what the worker held.
    features = with_column(features, "partial_history", row["partial_history"])
    # A worker that had yet to begin a feature decided without it.
    features = features.drop_columns(
        list(set(path.requests.current.names).intersection(features.schema.names) - {*names})
    )
    recomputed = path.decide(features, explain=False).rows.batch.to_pylist()[0]

    differences = {
        name: {"recorded": _nan_to_none(recorded[name]), "recomputed": _nan_to_none(recomputed[name])}
        for name in (*names, "score", "decision", "decided_by", "rules")
        if _nan_to_none(recorded[name]) != _nan_to_none(_as_stored(recomputed[name], row[name].type))
    }
    in_window = (times_ms(earlier) > time_ms - settings.features.horizon_ms) & (times_ms(earlier) <= time_ms)
    return Explanation(
        next(to_structs(Transaction, row)),
        next(to_structs(Decision, row)),
        {name: _nan_to_none(recorded[name]) for name in names},
        top_reasons(release.model, row.select(TRANSACTIONS.names), release.model.matrix(row))[0],
        list(to_structs(Transaction, earlier.filter(in_window))),
        _nearest_cases(settings, release.model.inputs, row),
        histories.by_entity(),
        not differences,
        differences,
    )


def _nearest_cases(settings: Settings, inputs: Inputs, row: pa.RecordBatch) -> list[PastCase]:
    for _ in range(_READ_ATTEMPTS):
        # The retrainer may merge the files that were listed, and then leaves them alone for a while.
        with suppress(FileNotFoundError):
            cases = past_cases(settings, inputs, int(times_ms(row)[0]))
            return cases.nearest(row) if cases else []
    return []


def _decided_row(kafka: Transport[Settings], archive: Archive, transaction_id: str) -> pa.RecordBatch:
    """Returns the transaction's row with its features and decision, from the archive or the features topic."""
    tokens = checked_tokens(kafka)
    for stored_id in tokens.stored_ids(transaction_id):
        with closing(kafka.read_all(kafka.topics.features)) as records:
            archived = archive.where("transaction_id", stored_id, reversed(archive.days()))
            for rows in chain(archived, _scored_rows(records, stored_id)):
                # Rows that were imported from a training file have no decision.
                if "release" in rows.schema.names and len(decided := rows.filter(rows["release"].is_valid())):
                    return tokens.tokenise(one_batch(pa.table(decided[:1])))
    raise NoDecision(
        f"There is no decision on {transaction_id!r} in {kafka.topics.features} or in the archive. "
        "If it was refused, `fraudstream dead-letters list` says why."
    )


def _scored_rows(records: Iterable[Record], transaction_id: str) -> Iterator[pa.RecordBatch]:
    wanted = transaction_id.encode()
    for record in records:
        if wanted in (record.value or b"") and headers.numbers(record).get(headers.SCORED):
            with suppress(InvalidBatch):
                batch = read_batch(record.value)
                yield batch.filter(pc.equal(batch["transaction_id"], transaction_id))


def _earlier_payments(kafka: Transport[Settings], archive: Archive, row: pa.RecordBatch) -> pa.RecordBatch:
    """Returns the card's payments before this one: from the history topic, the archive and the log, in that order."""
    card_id, transaction_id = row["card_id"][0].as_py(), row["transaction_id"][0].as_py()
    log_starts = kafka.offsets(kafka.topics.transactions, end=False)
    archived: Iterable[pa.Table] = ()
    if any(log_starts.values()):
        time_ms, reach_ms = times_ms(row)[0], kafka.settings.features.horizon_ms + DAY_MS
        days = [day for day in archive.days() if time_ms - reach_ms < day <= time_ms]
        archived = archive.where("card_id", card_id, days)
    history = (batch for source, start in log_starts.items() for batch in history_before(kafka, source, start))
    batches = chain(history, archived, card_transactions(kafka, card_id)) if card_id else ()
    own = (batch.filter(pc.equal(batch["card_id"], card_id)).select(TRANSACTIONS.names) for batch in batches)
    payments: dict[str, dict[str, Any]] = {}
    for payment in chain.from_iterable(batch.to_pylist() for batch in own):
        if payment["transaction_id"] == transaction_id:
            break
        payments.setdefault(payment["transaction_id"], payment)
    return pa.RecordBatch.from_pylist(list(payments.values()), TRANSACTIONS)


def _controls_as_of(kafka: Transport[Settings], decision: dict[str, Any]) -> Iterator[ControlRecord]:
    """Yields the control records up to the versions of the model, rules and merchant risk that the decision names."""
    merchants_complete = decision["merchant_risk"] is None
    for record in filter(None, map(try_decode_control, kafka.read_all(kafka.topics.control))):
        if isinstance(record, OutcomeChanges):
            if not merchants_complete:
                yield record
            merchants_complete |= record.version == decision["merchant_risk"]
        elif isinstance(record, Rules | Lists):
            if record.version <= (decision["rules"] or 0):
                yield record
        elif not isinstance(record, Release) or record.id == decision["release"]:
            yield record


def _cached_release(registry: ModelRegistry, release_id: str) -> list[ControlRecord]:
    """Returns the records of a release that has left the control topic, from the home folder's copy."""
    for release in registry.cached_history().releases:
        if release.id == release_id and registry.has_bundle(release.model):
            return [*to_chunks(release.blob, registry.read_bundle(release.model).zipped()), release]
    return []


def _is_nan(row: pa.RecordBatch, feature: WindowedFeature) -> bool:
    return math.isnan(row[feature.name][0].as_py())


def _as_stored(value: Any, stored: pa.DataType) -> Any:
    """Rounds a number to the precision in which it was stored."""
    return pa.scalar(value, stored).as_py() if pa.types.is_floating(stored) else value


def _nan_to_none(value: Any) -> Any:
    return None if isinstance(value, float) and math.isnan(value) else value
