"""The features that need only the transaction itself: its amount, and its time in the bank's zone."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_schemas.columns import REFUND, REVERSAL, Array, kind_codes, times_ms, to_numpy
from fraudstream_schemas.time import DAY_MS, MINUTE_MS, WEEK_MS

MINUTES_A_DAY = DAY_MS // MINUTE_MS
_DAYS, _MINUTES = np.divmod(np.arange(WEEK_MS // MINUTE_MS), MINUTES_A_DAY)
_ANGLES = _MINUTES * (2 * np.pi * MINUTE_MS / DAY_MS)
# Each feature's value at every minute of the week. Time begins on a Thursday, and so does this week.
CALENDAR = {
    "hour_sin": np.sin(_ANGLES),
    "hour_cos": np.cos(_ANGLES),
    "is_night": (_MINUTES >= 22 * 60) | (_MINUTES < 6 * 60),
    "is_weekend": np.isin(_DAYS, (2, 3)),
}


def minutes_of_week(batch: pa.RecordBatch, zone: str) -> Array:
    """Returns each row's index into `CALENDAR`, by the clocks of this zone."""
    times = times_ms(batch)
    if zone != "UTC":
        times = to_numpy(pc.local_timestamp(pa.array(times, pa.timestamp("ms", zone)))).view(np.int64)
    return times // MINUTE_MS % len(_MINUTES)


def signed_amounts(batch: pa.RecordBatch) -> Array:
    """Returns the amounts, with those of refunds and reversals negative whichever sign they were sent with."""
    amounts = to_numpy(batch["amount"])
    if "kind" not in batch.schema.names or batch["kind"].null_count == len(batch):
        return amounts
    return np.where(np.isin(kind_codes(batch), (REFUND, REVERSAL)), -np.abs(amounts), amounts)


def transaction_features(batch: pa.RecordBatch, names: list[str], zone: str) -> list[Array]:
    minutes = minutes_of_week(batch, zone)
    return [CALENDAR[name][minutes] if name in CALENDAR else np.log1p(signed_amounts(batch).clip(0)) for name in names]
