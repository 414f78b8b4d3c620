"""Fills the windows from a file or from the archive."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing

import pyarrow as pa

from fraudstream.settings import Settings
from fraudstream_aggregator.recovery.backfill import Backfill
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_schemas.errors import BadFile
from fraudstream_schemas.time import DAY_MS


def warm(kafka: Kafka, batches: Iterable[pa.RecordBatch], on_rows: Callable[[int], None]) -> dict[str, int]:
    rows = 0
    with closing(Backfill(kafka)) as warmer:
        for batch in batches:
            warmer.add(batch)
            rows += len(batch)
            on_rows(len(batch))
        warmer.finish()
    return {"warmed": warmer.rows, "in_the_log_or_without_a_card": rows - warmer.rows}


def archived_days(settings: Settings) -> Iterator[pa.RecordBatch]:
    """The archive's latest days, as far back as cards remember."""
    history = DataDir(settings.home).history(settings.label_delay.ms)
    if not (days := history.transactions.days()):
        raise BadFile(f"The archive in {settings.home} is empty. Give a FILE to warm the windows from.")
    return map(history.rows, days[-(settings.features.retention_ms // DAY_MS + 3) :])
