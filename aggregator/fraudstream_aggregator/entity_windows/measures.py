"""The Numba kernel that computes one entity's features for each record, and then applies the record's changes.

Every measure is a difference of two totals of the key's series, so it costs the same wherever the record's time lies.
That holds for distinct counts too. A value's payments under one key form *sessions*, which a gap as long as the window
ends. The value is in a window if one of its sessions overlaps the window, and at most one can. So the distinct count is
the number of sessions that end after the window's start, less those that begin after its end. A second series, for
each pair of a key and a value, finds the neighbours of a payment, whose sessions it may join.
"""

import math

from fraudstream_aggregator.entity_windows import ledger, series
from fraudstream_aggregator.entity_windows.series import COUNTS, FOREVER, LOOKAHEAD, LOW_HALF, ROOT, TIME
from fraudstream_aggregator.features.definitions import EntityMeasure
from fraudstream_aggregator.state.layout import AMOUNT_SCALE, NEVER
from fraudstream_core.hashing import ABSENT, mix
from fraudstream_core.kernels import inlined, kernel
from fraudstream_schemas.columns import Array
from fraudstream_schemas.time import SECOND_MS

# The columns of a key's entry. The high half of COUNTS is the declined attempts. From SESSIONS on, each distinct count
# has a column, with the sessions that end at that time in its low half, and those that begin in its high half.
SUM, SESSIONS = 2, 3
PAIR_WIDTH = 2
_END, _BEGINNING = 1, 2**32

# The columns of a plan, which has a row for each of the entity's features: its row in the output, its measure and its
# window. A distinct count also has the event's column with the value that it counts, and its own column of an entry.
OUTPUT, MEASURE, WINDOW_MS, VALUE_COLUMN, SESSION_COLUMN = range(5)


@kernel
def apply(
    plan: Array,
    key_column: int,
    expired_until: int,
    table: Array,
    pool: Array,
    pair_table: Array,
    pair_pool: Array,
    originals: Array,
    events: Array,
    changes: Array,
    values: Array,
    first_row: int,
) -> int:
    """Fills in `values` from a row on, and returns the next row. It stops early if the arrays are full.

    The plan must begin with the distinct counts, in the order of the values that they count.
    """
    distinct_counts, pairs = pool.shape[1] - SESSIONS, (pair_table, pair_pool)
    for row in range(first_row, len(events)):
        if not (series.has_room(table, pool, 1) and series.has_room(pair_table, pair_pool, distinct_counts)):
            return row
        far, near = min(row + 2 * LOOKAHEAD, len(events) - 1), min(row + LOOKAHEAD, len(events) - 1)
        series.prefetch_slot(table, events[far, key_column])
        series.prefetch_root(table, pool, events[near, key_column])
        for feature in range(distinct_counts):
            column = plan[feature, VALUE_COLUMN]
            series.prefetch_slot(pair_table, _pair(events, far, key_column, column))
            series.prefetch_root(pair_table, pair_pool, _pair(events, near, key_column, column))

        original = changes[row, ledger.ORIGINAL]
        if original and originals[original, key_column] != ABSENT and originals[original, TIME] > expired_until:
            root = table[series.slot_of(table, originals[original, key_column]), ROOT]
            lost = -changes[row, ledger.LOST_COUNT], -changes[row, ledger.LOST_AMOUNT]
            series.update(pool, root, originals[original, TIME], COUNTS, lost)
            if lost[0]:
                _count_values(plan, key_column, expired_until, pool, root, pairs, originals, original, -1)

        key, time, counts = events[row, key_column], events[row, TIME], changes[row, ledger.ADDED_COUNTS]
        if key == ABSENT:
            continue
        slot = series.slot_of(table, key)
        _measure(plan, expired_until, pool, table[slot, ROOT], events, row, values)
        if counts and time > expired_until:
            root = series.insert(table, pool, slot, key, time)
            series.update(pool, root, time, COUNTS, (counts, changes[row, ledger.ADDED_AMOUNT]))
            if counts & LOW_HALF:
                _count_values(plan, key_column, expired_until, pool, root, pairs, events, row, 1)
    return len(events)


@inlined
def _measure(plan: Array, expired_until: int, pool: Array, root: int, events: Array, row: int, values: Array) -> None:
    """Writes the entity's features of one row. A value left as NaN is missing."""
    time = events[row, TIME]
    totalled_from, counts, total, sessions = NEVER, 0, 0, 0
    for feature in range(len(plan)):
        measure, value = plan[feature, MEASURE], math.nan
        start = min(time, max(time - plan[feature, WINDOW_MS], expired_until))
        if measure == EntityMeasure.SECONDS_SINCE_LAST:
            last = series.nearest_payment(pool, root, time, False)
            if last > start:
                value = (time - last) / SECOND_MS
        elif start != totalled_from or measure == EntityMeasure.DISTINCT:
            columns = COUNTS, SUM, plan[feature, SESSION_COLUMN]
            since = series.later_totals(pool, root, start, columns)
            after = series.later_totals(pool, root, time, columns)
            totalled_from, counts, total = start, since[0] - after[0], since[1] - after[1]
            sessions = (since[2] & LOW_HALF) - (after[2] >> 32)

        if measure == EntityMeasure.COUNT:
            value = counts & LOW_HALF
        elif measure == EntityMeasure.DECLINED_COUNT:
            value = counts >> 32
        elif measure == EntityMeasure.AMOUNT_SUM:
            value = total / AMOUNT_SCALE
        elif measure == EntityMeasure.DISTINCT and events[row, plan[feature, VALUE_COLUMN]] != ABSENT:
            # Where a window reaches into what has expired, sessions may have lost their beginnings.
            value = max(0, min(sessions, counts & LOW_HALF))
        values[plan[feature, OUTPUT], row] = value


@inlined
def _count_values(
    plan: Array,
    key_column: int,
    expired_until: int,
    pool: Array,
    root: int,
    pairs: tuple[Array, Array],
    payments: Array,
    row: int,
    sign: int,
) -> None:
    """Adds a payment to the sessions of each value that is counted, or with a `sign` of -1 takes it out of them."""
    pair_table, pair_pool = pairs
    time, previous, following = payments[row, TIME], NEVER, FOREVER
    for feature in range(pool.shape[1] - SESSIONS):
        value_column = plan[feature, VALUE_COLUMN]
        if payments[row, value_column] == ABSENT:
            continue
        if feature == 0 or value_column != plan[feature - 1, VALUE_COLUMN]:
            pair = _pair(payments, row, key_column, value_column)
            pair_root = series.insert(pair_table, pair_pool, series.slot_of(pair_table, pair), pair, time)
            # The neighbours are found while the payment itself is not counted.
            if sign < 0:
                series.update(pair_pool, pair_root, time, COUNTS, (sign,))
            previous = series.nearest_payment(pair_pool, pair_root, time, False)
            following = series.nearest_payment(pair_pool, pair_root, time, True)
            if sign > 0:
                series.update(pair_pool, pair_root, time, COUNTS, (sign,))
            previous = previous if previous > expired_until else NEVER

        window_ms, column = plan[feature, WINDOW_MS], plan[feature, SESSION_COLUMN]
        begins, ends = previous <= time - window_ms, following >= time + window_ms
        # If its neighbours are a window apart, the payment extends the session of each that it is near.
        apart = following - window_ms >= previous
        series.update(pool, root, time, column, (sign * (begins * _BEGINNING + ends * _END),))
        if apart and not begins:
            series.update(pool, root, previous, column, (-sign * _END,))
        if apart and not ends:
            series.update(pool, root, following, column, (-sign * _BEGINNING,))


@inlined
def _pair(payments: Array, row: int, key_column: int, value_column: int) -> int:
    return mix(mix(payments[row, key_column] + value_column) + payments[row, value_column])
