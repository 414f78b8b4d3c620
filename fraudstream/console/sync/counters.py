"""Counters of decisions, alerts and each rule's hits, taken from the scored batches of the features topic."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
from sqlalchemy import Connection, delete, func, insert, select

from fraudstream.console.db.database import upsert
from fraudstream.console.db.tables import counters, stream_clock
from fraudstream_schemas.columns import Array, times_ms
from fraudstream_schemas.control import Rule
from fraudstream_schemas.time import DAY_MS, HOUR_MS, SECOND_MS, wall_clock_ms

# Counters are bucketed by day of event time, except for RATE, which follows the wall clock.
DECISIONS, ALERTS, RATE = "decisions", "alerts", "rate"
RATE_STEP_MS = 5 * SECOND_MS
COLUMNS = ["event_time", "decision", "decided_by", "shadow", "rules"]
# The event times of the latest payments, each as a bucket of its own. The stream clock is their median.
_LATEST, _LATEST_PAYMENTS = "latest", 21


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
        # A name may be another rule's in another version of the rules.
        hits = [f"{name}@{group['rules'] or 0}" for name in (group["decided_by"], *shadows) if name]
        for name in (DECISIONS, *([ALERTS] if group["decision"] != "allow" else []), *hits):
            totals[name, group["day"]] += group["count_all"]

    new = upsert(connection, counters)
    added = {"total": counters.c.total + new.excluded.total}
    increments = [{"name": name, "start_ms": start_ms, "total": total} for (name, start_ms), total in totals.items()]
    connection.execute(new.on_conflict_do_update(index_elements=["name", "start_ms"], set_=added), increments)
    connection.execute(delete(counters).where(counters.c.name == RATE, counters.c.start_ms < wall_clock_ms() - HOUR_MS))
    _advance_clock(connection, times)


def _advance_clock(connection: Connection, times: Array) -> None:
    """Sets the clock by the latest payments of all. No order of arrival changes that, nor do a few mistyped dates."""
    is_latest = counters.c.name == _LATEST
    kept = connection.execute(delete(counters).where(is_latest).returning(counters.c.start_ms, counters.c.total))
    earlier = np.array([time_ms for time_ms, payments in kept for _ in range(payments)], np.int64)
    latest = np.sort(np.concatenate([earlier, times]))[-_LATEST_PAYMENTS:].tolist()
    rows = [{"name": _LATEST, "start_ms": time_ms, "total": total} for time_ms, total in Counter(latest).items()]
    connection.execute(insert(counters), rows)
    clock = {"time_ms": latest[len(latest) // 2]}
    if len(latest) < _LATEST_PAYMENTS:
        # Until there are enough, a late payment would be among them.
        clock["time_ms"] = max(clock["time_ms"], connection.scalar(select(stream_clock.c.time_ms)) or 0)
    new = upsert(connection, stream_clock).values(id=1, **clock)
    connection.execute(new.on_conflict_do_update(index_elements=["id"], set_=clock))


def series(connection: Connection, name: str, start_ms: int, end_ms: int) -> dict[int, int]:
    """Returns one counter's totals by the start of their time bucket."""
    in_range = counters.c.name == name, counters.c.start_ms.between(start_ms, end_ms)
    query = select(counters.c.start_ms, counters.c.total).where(*in_range).order_by("start_ms")
    return dict(connection.execute(query).all())


def hits(connection: Connection, rules: Iterable[Rule] = ()) -> Counter[str]:
    """Returns the totals of `list:NAME`, `rule:NAME` and `shadow:NAME`. Each of the `rules` counts from its `since`."""
    since, found = {f"{kind}:{rule.name}": rule.since for rule in rules for kind in ("rule", "shadow")}, Counter[str]()
    query = select(counters.c.name, func.sum(counters.c.total)).where(counters.c.name.contains(":")).group_by("name")
    for counter, total in connection.execute(query):
        name, _, version = counter.partition("@")
        if int(version or 0) >= since.get(name, 0):
            found[name] += int(total)
    return found
