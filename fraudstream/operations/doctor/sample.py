"""Checks the newest records by reading them as the workers do."""

import secrets
from collections import Counter
from collections.abc import Iterator

from pydantic import SecretStr

from fraudstream.operations.doctor import contents, records
from fraudstream.operations.doctor.findings import Finding, fault, ok, warning
from fraudstream.operations.doctor.topics import Plans
from fraudstream.settings import Settings
from fraudstream_core.control.listener import ControlListener
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.kafka.records import InputBatch
from fraudstream_core.pan.card_key import CardPolicy
from fraudstream_core.pan.key_check import CheckedTokens, key_fingerprints
from fraudstream_core.pan.masking import masked_record
from fraudstream_core.serde.ingest import IngestSerde
from fraudstream_schemas.validation import ValidatedBatch
from fraudstream_scorer.controls import ScorerControls
from fraudstream_scorer.model.model import Model

# More unreadable records than this share are a wrong setting, not a stray record.
_MAX_STRAY_SHARE = 0.01


class _ReadOnlyTokens(CheckedTokens):
    """Tokenises without making a key file or publishing a fingerprint."""

    def __init__(self, kafka: Kafka) -> None:
        super().__init__(kafka)
        if not self.fingerprint():
            self.key.policy = CardPolicy(key=SecretStr(secrets.token_urlsafe(32)))

    def check_key(self, needed: bool = False) -> None:
        """Does nothing, since `Sample.card_key` reports on the key."""


class Sample:
    def __init__(self, kafka: Kafka[Settings], present: Plans, size: int) -> None:
        self._kafka, self._present, self._size = kafka, present, size
        self._model: Model | None = None

    def card_key(self) -> Iterator[Finding]:
        # With a fingerprint on the bus already, agreeing publishes none.
        if "control" in self._present and key_fingerprints(self._kafka):
            CheckedTokens(self._kafka).check_key(needed=True)
            yield ok("card key", "This machine agrees with the detector.")

    def live_model(self) -> Iterator[Finding]:
        if "control" in self._present:
            with ControlListener(self._kafka, controls := ScorerControls(self._kafka.settings.features)):
                live = controls.releases.latest()
            self._model = live.model if live else None
        if self._model:
            yield ok("model", f"{self._model.version} is live, and the settings declare its features.")
        else:
            detail = "No model that these settings can serve is live, so scorers wait."
            yield fault("model", detail, "Run `fraudstream train FILE --promote`.")

    def transactions(self) -> Iterator[Finding]:
        rekeyed = "rekey_from" in self._kafka.plans
        if not (plan := self._present.get("rekey_from" if rekeyed else "transactions")):
            return
        if not (batch := self._newest(plan.name)):
            yield warning("records", f"{plan.name} is empty.", "Run this again once payments arrive.")
            return
        serde = self._serde()
        rows = serde.transactions(batch)
        yield from _readable("records", plan.name, rows, "columns")
        if len(rows.batch):
            kept = batch.take(rows.positions)
            if not rekeyed:
                yield from records.keys(self._kafka, serde.tokens, rows.batch, kept)
            yield from records.times(rows.batch, kept)
            yield from contents.text_attributes(rows.batch)
            yield from contents.kinds_and_outcomes(rows.batch)
            if plan.name != serde.mapped_topic:
                yield from contents.unread_fields(
                    serde.framing.read_all(serde.framing.values(kept), True, plan.name)[0]
                )
            if not serde.tokens.enabled:
                yield from records.card_numbers(rows.batch)
            if self._model:
                yield from records.fields(self._model, rows.batch)

    def labels(self) -> Iterator[Finding]:
        if not (plan := self._present.get("labels")):
            return
        if batch := self._newest(plan.name):
            rows = self._serde().labels(batch)
            yield from _readable("labels", plan.name, rows, "label_columns")
        else:
            detail = f"{plan.name} is empty, and without labels the model is never retrained."
            yield warning("labels", detail, "Send chargebacks and confirmed frauds to it.")

    def _serde(self) -> IngestSerde:
        serde = IngestSerde(self._kafka)
        serde.tokens = _ReadOnlyTokens(self._kafka)
        return serde

    def _newest(self, topic: str) -> InputBatch:
        firsts, ends = self._kafka.offsets(topic, end=False), self._kafka.offsets(topic)
        # A transaction's marker takes an offset too.
        per_partition = self._size // len(ends) + 2
        starts = {partition: max(first, ends[partition] - per_partition) for partition, first in firsts.items()}
        return InputBatch.of(topic, list(self._kafka.read_all(topic, starts)))


def _readable(check: str, topic: str, rows: ValidatedBatch, setting: str) -> Iterator[Finding]:
    total = len(rows.batch) + len(rows.rejections)
    if not rows.rejections:
        yield ok(check, f"The newest {total:,} records of {topic} can all be read.")
    finding = fault if len(rows.rejections) > _MAX_STRAY_SHARE * total else warning
    examples = {each.cause: each.detail for each in rows.rejections}
    for cause, count in Counter(each.cause for each in rows.rejections).most_common():
        example = (masked_record(examples[cause].encode(errors="replace")) or b"").decode()[:200]
        mend = {
            "malformed": f"Give your fields' {setting} and time format in [mapping]. Avro needs schema_registry.",
            "too_large": "Send smaller records.",
        }.get(cause, "Check time_unit, time_format and time_zone in [mapping], and the producer's clock.")
        detail = f"{count:,} of the newest {total:,} records of {topic} would be dead letters ({cause}: {example})."
        yield finding(check, detail, mend)
