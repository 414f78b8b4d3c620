"""The archived payments that come before an uploaded file, without which its cards would all look new."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.hashing import fingerprints
from fraudstream_producer.stream import Stream
from fraudstream_retrainer.store.history import History
from fraudstream_schemas.columns import ROWS, TRANSACTIONS, batch_with_nulls, one_batch, times_ms
from fraudstream_schemas.time import DAY_MS


def earlier_payments(history: History, stream: Stream, reach_ms: int) -> Stream | None:
    """Returns the archived payments of the stream's cards, in the `reach_ms` before its first row."""
    cards = np.concatenate([fingerprints(rows["card_id"].drop_null().unique()) for rows in stream.batches()])
    first_ms, found = int(stream.times[0]), []
    for day in history.days(first_ms - reach_ms, first_ms):
        index = history.day_index(day)
        if (chosen := np.isin(index.cards, cards) & (index.times < first_ms)).any():
            rows = history.rows(day, chosen)
            found.append(
                batch_with_nulls(ROWS, {name: rows[name] for name in TRANSACTIONS.names if name in rows.schema.names})
            )
    if not found:
        return None
    # Whatever the archive lacks, the live decisions lacked too.
    return replace(Stream.of("The archive", one_batch(pa.Table.from_batches(found))), absent=frozenset(ROWS.names))


def short_history_note(stream: Stream, archived_days: int, reach_ms: int, decisions: pa.Table) -> str:
    """Says how many alerts came before the cards had the history that the model expects. Empty if none did."""
    full_ms = int(stream.times[0]) + reach_ms - archived_days * DAY_MS
    alert_times = times_ms(decisions.filter(pc.field("decision") != "allow"))
    if not (early := int((alert_times < full_ms).sum())):
        return ""
    before = f"The archive has only {archived_days} of those days" if archived_days else "Nothing is known of the time"
    return (
        f"{early:,} of the {len(alert_times):,} alerts may be false for lack of history. The model compares a payment "
        f"with its card's last {reach_ms // DAY_MS} days. {before} before the file, so at its start an ordinary "
        "amount, merchant or device looks new. Begin the file earlier."
    )
