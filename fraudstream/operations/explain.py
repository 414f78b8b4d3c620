"""A past decision with all that lay behind it, computed again from the log."""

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
from fraudstream.settings import Settings
from fraudstream_aggregator.recovery.backfill import card_transactions, history_before
from fraudstream_core.control.records import readable_control
from fraudstream_core.kafka import headers
from fraudstream_core.kafka.records import Record
from fraudstream_core.kafka.transport import Transport
from fraudstream_core.pan.key_check import checked_tokens
from fraudstream_retrainer.deployment.registry import ModelRegistry
from fraudstream_retrainer.store.archive import Archive
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_schemas.codecs.arrow import InvalidBatch, read_batch
from fraudstream_schemas.codecs.json import to_structs
from fraudstream_schemas.columns import TRANSACTIONS, one_batch, times_ms
from fraudstream_schemas.control import ControlRecord, Lists, MerchantChanges, Release, Rules, to_chunks
from fraudstream_schemas.errors import FraudstreamError
from fraudstream_schemas.events import Decision, Reason, Transaction
from fraudstream_schemas.time import DAY_MS
from fraudstream_scorer.explain.reasons import top_reasons
from fraudstream_scorer.model.inputs import Inputs

_READINGS = 3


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
    # The most alike of the payments before it whose outcome is known.
    nearest_cases: list[PastCase]
    matches: bool
    # Each value that came out differently, as it was `recorded` and as it is `recomputed`.
    differences: dict[str, dict[str, Any]]


def explain(kafka: Transport[Settings], transaction_id: str) -> Explanation:
    settings = kafka.settings
    archive = DataDir(settings.home).history(settings.label_delay.ms).transactions
    row = _decided_row(kafka, archive, transaction_id)
    recorded, time_ms = row.to_pylist()[0], int(times_ms(row)[0])
    earlier = _earlier_payments(kafka, archive, row)

    path = FastPath(settings)
    path.publish(_controls_behind(kafka, recorded))
    if not path.controls.releases.latest():
        path.publish(_copied_release(DataDir(settings.home).registry, recorded["release"]))
    if not (in_force := path.controls.releases.latest()):
        raise NoDecision(
            f"The release {recorded['release']} of {recorded['model']} cannot be loaded from Kafka or the home folder"
        )
    features = path.features(pa.concat_batches([earlier, row.select(TRANSACTIONS.names).cast(TRANSACTIONS)]))[-1:]
    again = path.decide(features, explain=False).rows.batch.to_pylist()[0]

    names = [name for name in settings.features.names if recorded.get(name) is not None]
    differences = {
        name: {"recorded": _plain(recorded[name]), "recomputed": _plain(again[name])}
        for name in (*names, "score", "decision", "decided_by", "rules")
        if _plain(recorded[name]) != _plain(_as_stored(again[name], row[name].type))
    }
    in_window = (times_ms(earlier) > time_ms - settings.features.horizon_ms) & (times_ms(earlier) <= time_ms)
    return Explanation(
        next(to_structs(Transaction, row)),
        next(to_structs(Decision, row)),
        {name: _plain(recorded[name]) for name in names},
        top_reasons(in_force.model, row.select(TRANSACTIONS.names), in_force.model.matrix(row))[0],
        list(to_structs(Transaction, earlier.filter(in_window))),
        _nearest_cases(settings, in_force.model.inputs, row),
        not differences,
        differences,
    )


def _nearest_cases(settings: Settings, inputs: Inputs, row: pa.RecordBatch) -> list[PastCase]:
    for _ in range(_READINGS):
        # The retrainer may merge the files that were listed, and then leaves them alone for a while.
        with suppress(FileNotFoundError):
            cases = past_cases(settings, inputs, int(times_ms(row)[0]))
            return cases.nearest(row) if cases else []
    return []


def _decided_row(kafka: Transport[Settings], archive: Archive, transaction_id: str) -> pa.RecordBatch:
    tokens = checked_tokens(kafka)
    for stored_id in tokens.stored_ids(transaction_id):
        with closing(kafka.read_all(kafka.topics.features)) as messages:
            archived = archive.where("transaction_id", stored_id, reversed(archive.days()))
            for rows in chain(archived, _mentioning(messages, stored_id)):
                # A seed's rows were never decided.
                if "release" in rows.schema.names and len(decided := rows.filter(rows["release"].is_valid())):
                    return tokens.rows(one_batch(pa.table(decided[:1])))
    raise NoDecision(
        f"There is no decision on {transaction_id!r} in {kafka.topics.features} or in the archive. "
        "If it was refused, `fraudstream dead-letters list` says why."
    )


def _mentioning(messages: Iterable[Record], transaction_id: str) -> Iterator[pa.RecordBatch]:
    wanted = transaction_id.encode()
    for message in messages:
        if wanted in (message.value or b"") and headers.numbers(message).get(headers.SCORED):
            with suppress(InvalidBatch):
                batch = read_batch(message.value)
                yield batch.filter(pc.equal(batch["transaction_id"], transaction_id))


def _earlier_payments(kafka: Transport[Settings], archive: Archive, row: pa.RecordBatch) -> pa.RecordBatch:
    """From the history and the log, and from the archive for what retention has taken from the log."""
    card_id, transaction_id = row["card_id"][0].as_py(), row["transaction_id"][0].as_py()
    payments: dict[str, dict[str, Any]] = {}

    def gather(batches: Iterable[pa.RecordBatch | pa.Table]) -> None:
        for batch in batches if card_id else ():
            for payment in batch.filter(pc.equal(batch["card_id"], card_id)).select(TRANSACTIONS.names).to_pylist():
                if payments.setdefault(payment["transaction_id"], payment)["transaction_id"] == transaction_id:
                    return

    log_starts = kafka.offsets(kafka.topics.transactions, end=False)
    archived: Iterable[pa.Table] = ()
    if any(log_starts.values()):
        time_ms, reach_ms = times_ms(row)[0], kafka.settings.features.horizon_ms + DAY_MS
        days = [day for day in archive.days() if time_ms - reach_ms < day <= time_ms]
        archived = archive.where("card_id", card_id, days)
    history = (batch for source, start in log_starts.items() for batch in history_before(kafka, source, start))
    gather(chain(history, archived, card_transactions(kafka, card_id)))
    payments.pop(transaction_id, None)
    return pa.RecordBatch.from_pylist(list(payments.values()), TRANSACTIONS)


def _controls_behind(kafka: Transport[Settings], decision: dict[str, Any]) -> Iterator[ControlRecord]:
    """The control topic without what came after the versions that the decision names."""
    merchants_complete = decision["merchant_risk"] is None
    for record in filter(None, map(readable_control, kafka.read_all(kafka.topics.control))):
        if isinstance(record, MerchantChanges):
            if not merchants_complete:
                yield record
            merchants_complete |= record.version == decision["merchant_risk"]
        elif isinstance(record, Rules | Lists):
            if record.version <= (decision["rules"] or 0):
                yield record
        elif not isinstance(record, Release) or record.id == decision["release"]:
            yield record


def _copied_release(registry: ModelRegistry, release_id: str) -> list[ControlRecord]:
    """The home folder keeps the releases that have left the control topic."""
    for release in registry.cached_history().releases:
        if release.id == release_id and registry.has_bundle(release.model):
            return [*to_chunks(release.blob, registry.read_bundle(release.model).zipped()), release]
    return []


def _as_stored(value: Any, stored: pa.DataType) -> Any:
    """A feature may have been stored with fewer digits than it is computed with now."""
    return pa.scalar(value, stored).as_py() if pa.types.is_floating(stored) else value


def _plain(value: Any) -> Any:
    return None if isinstance(value, float) and math.isnan(value) else value
