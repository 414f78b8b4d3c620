"""Counters of decisions, alerts and each rule's hits, taken from the scored batches of the features topic."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from sqlalchemy import Connection, delete, func, select

from fraudstream.console.db.database import upsert
from fraudstream.console.db.tables import counters, stream_clock
from fraudstream_schemas.columns import times_ms
from fraudstream_schemas.time import DAY_MS, HOUR_MS, SECOND_MS, wall_clock_ms

# Counters are bucketed by day of event time, except for RATE, which follows the wall clock.
DECISIONS, ALERTS, RATE = "decisions", "alerts", "rate"
RATE_STEP_MS = 5 * SECOND_MS
COLUMNS = ["event_time", "decision", "decided_by", "shadow"]


def count(connection: Connection, batches: Sequence[tuple[int, pa.RecordBatch]]) -> None:
    """Adds scored batches to the counters, and sets the stream clock. Each comes with its decision time in ms."""
    totals: Counter[tuple[str, int]] = Counter()
    for decided_ms, batch in batches:
        totals[RATE, decided_ms // RATE_STEP_MS * RATE_STEP_MS] += len(batch)
    rows = pa.Table.from_batches([batch for _, batch in batches])
    times = times_ms(rows)
    groups = rows.append_column("day", [times // DAY_MS * DAY_MS]).group_by(["day", *COLUMNS[1:]], use_threads=False)
    for group in groups.aggregate([([], "count_all")]).to_pylist():
        shadows = [f"shadow:{name}" for name in (group["shadow"] or "").split()]
        for name in filter(None, (DECISIONS, group["decision"] != "allow" and ALERTS, group["decided_by"], *shadows)):
            totals[name, group["day"]] += group["count_all"]

    new = upsert(connection, counters)
    added = {"total": counters.c.total + new.excluded.total}
    increments = [{"name": name, "start_ms": start_ms, "total": total} for (name, start_ms), total in totals.items()]
    connection.execute(new.on_conflict_do_update(index_elements=["name", "start_ms"], set_=added), increments)
    connection.execute(delete(counters).where(counters.c.name == RATE, counters.c.start_ms < wall_clock_ms() - HOUR_MS))
    # The median, so that one mistyped year does not move the clock.
    clock = {"time_ms": int(np.median(times))}
    new = upsert(connection, stream_clock).values(id=1, **clock)
    connection.execute(new.on_conflict_do_update(index_elements=["id"], set_=clock))


def series(connection: Connection, name: str, start_ms: int, end_ms: int) -> dict[int, int]:
    """Returns one counter's totals by the start of their time bucket."""
    in_range = counters.c.name == name, counters.c.start_ms.between(start_ms, end_ms)
    query = select(counters.c.start_ms, counters.c.total).where(*in_range).order_by("start_ms")
    return dict(connection.execute(query).all())


def totals(connection: Connection) -> dict[str, int]:
    return dict(connection.execute(select(counters.c.name, func.sum(counters.c.total)).group_by("name")).all())
