"""The processor time and memory of the entity windows, on generated payments."""

import time

import numpy as np
import pyarrow as pa

from fraudstream_aggregator.entity_windows.windows import EntityWindows
from fraudstream_aggregator.features.definitions import FeatureSet
from fraudstream_aggregator.features.entities import EntityKeys
from fraudstream_schemas.columns import TIME, TRANSACTIONS, Array, batch_with_nulls, pack_texts
from fraudstream_schemas.time import DAY_MS

ROWS, START_MS = 1_000_000, 20_000 * DAY_MS
MEASURES = ("count_1h", "count_24h", "amount_sum_24h", "distinct_cards_24h")
ALL = ("device", "merchant", "email")
KEYS = EntityKeys(lambda: bytes(32))


def payments(span_ms: int, late_ms: int = 0, hot_share: float = 0, devices: int = 100_000) -> pa.RecordBatch:
    """Each card has its own device and e-mail address, except in the `hot_share`, which has one key of each entity."""
    rng = np.random.default_rng(0)
    cards, hot = rng.permutation(ROWS) % devices, rng.random(ROWS) < hot_share

    def texts(numbers: Array) -> pa.Array:
        return pa.array(numbers).cast(pa.string())

    times = START_MS + np.arange(ROWS) * span_ms // ROWS - rng.integers(0, late_ms + 1, ROWS)
    columns = {
        "transaction_id": texts(np.arange(ROWS)),
        "event_time": pa.array(times, TIME),
        "amount": rng.lognormal(3, 1, ROWS).round(2),
        "card_id": texts(cards),
        "merchant_id": texts(np.where(hot, -1, rng.integers(0, 5_000, ROWS))),
        "device_id": texts(np.where(hot, -1, cards)),
        "texts": pack_texts({"email": texts(np.where(hot, -1, cards))}, ROWS),
    }
    return batch_with_nulls(TRANSACTIONS, columns)


def measure(
    case: str,
    batch: pa.RecordBatch,
    entities: tuple[str, ...] = ALL,
    batch_rows: int = 5_000,
    max_bytes: int | None = None,
) -> None:
    features = FeatureSet.of([f"{entity}_{each}" for entity in entities for each in MEASURES], {"email": ["email"]})
    windows = EntityWindows(features, 2 * DAY_MS, max_bytes)
    events, seconds = windows.events(batch, KEYS), []
    EntityWindows(features, 0, max_bytes=1).apply(events[:5_000])  # Loads the kernels.
    for start in range(0, len(events), batch_rows):
        began = time.thread_time()
        windows.apply(events[start : start + batch_rows])
        seconds.append(time.thread_time() - began)
    figures = f"{sum(seconds) / len(events) * 1e6:.2f} | {max(seconds) * 1e3:.0f} | {windows.bytes_used / 1e6:.0f}"
    print(f"| {case} | {figures} |")


def main() -> None:
    print("| Case | µs a record | Longest batch, ms | MB |\n|---|---|---|---|")
    measure("A day", payments(DAY_MS))
    measure("A day, within 160 MB", payments(DAY_MS), max_bytes=160_000_000)
    measure("A month, so that payments expire", payments(30 * DAY_MS))
    measure("A hot key, at 10,000 records a second", payments(100_000, hot_share=0.1))
    measure("The same with 5 s of jitter", payments(100_000, 5_000, 0.1))
    measure("A hot key, and a day in any order", payments(1, DAY_MS, 0.1))
    measure("A million devices, and no other entity", payments(DAY_MS, devices=ROWS), ("device",))
    measure("Batches of one", payments(DAY_MS)[:20_000], batch_rows=1)


if __name__ == "__main__":
    main()
