"""Fills the windows from a file or from the archive, and checks a file before it is sent."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress

import pyarrow as pa

from fraudstream.offline.input_check import require_inputs
from fraudstream.settings import Settings
from fraudstream_aggregator.recovery.backfill import Backfill
from fraudstream_core.control.records import read_index
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.pan.key_check import checked_tokens
from fraudstream_producer.stream import Stream
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_schemas.errors import BadBundle, BadFile
from fraudstream_schemas.time import DAY_MS
from fraudstream_scorer.service import read_bundle


def warm(kafka: Kafka, batches: Iterable[pa.RecordBatch], on_rows: Callable[[int], None]) -> dict[str, int]:
    rows = 0
    with closing(Backfill(kafka)) as backfill:
        for batch in batches:
            backfill.add(batch)
            rows += len(batch)
            on_rows(len(batch))
        backfill.finish()
    return {"warmed": backfill.rows, "in_the_log_or_without_a_card": rows - backfill.rows}


def archived_days(settings: Settings) -> Iterator[pa.RecordBatch]:
    """Returns a batch for each of the archive's latest days, as far back as the cards' windows reach."""
    history = DataDir(settings.home).history(settings.label_delay.ms)
    if not (days := history.transactions.days()):
        raise BadFile(f"The archive in {settings.home} is empty. Give a FILE to warm the windows from.")
    return map(history.rows, days[-(settings.features.retention_ms // DAY_MS + 3) :])


def require_fit_to_send(kafka: Kafka, stream: Stream, windows_only: bool) -> None:
    """Raises if this machine's card key is not the detector's, or the file lacks an input of the live model."""
    checked_tokens(kafka).check_key()
    if live := read_index(kafka).history().live:
        with suppress(BadBundle):  # The workers say that it is damaged, and score with the model before it.
            require_inputs(stream, read_bundle(kafka, live), windows_only)
