"""Remembers each recent transaction by its card and id, to tell what each record changes in the windows.

A repeat changes nothing. A reversal, or a purchase that replaces a pre-authorisation, changes an earlier payment. If
that payment has not come yet, its entry is made at once and holds the change until it does.
"""

from fraudstream_aggregator.entity_windows import series
from fraudstream_aggregator.entity_windows.series import LOOKAHEAD, ROOT, TIME
from fraudstream_aggregator.state.layout import DECLINED, WHOLE_AMOUNT
from fraudstream_aggregator.state.watermark import NOW, advance
from fraudstream_core.hashing import ABSENT
from fraudstream_core.kernels import inlined, kernel
from fraudstream_schemas.columns import PREAUTHORISATION, PURCHASE, REVERSAL, Array
from fraudstream_schemas.limits import MAX_AHEAD_MS

# The columns of an event, after TIME: its role in `layout.roles`, its amount without a sign, and a key for each entity.
ROLE, AMOUNT, KEYS = range(1, 4)
# Its last two are the fingerprints of its card and id, and of its card and the id that it names.
ID, NAMED_ID = -2, -1
# An entry has an event's columns but for the last two, with what is left of the amount, and flags in place of the role.
_FLAGS = ROLE
_SEEN, _COUNTED, _REPLACEABLE, _REPLACED, _REVERSED = 1, 2, 4, 8, 16

# The columns of a change: the entry of an earlier payment, or 0, and what that payment loses; what the record adds.
ORIGINAL, LOST_COUNT, LOST_AMOUNT, ADDED_COUNTS, ADDED_AMOUNT = range(5)
CHANGE_FIELDS = 5
ONE_DECLINED = 2**32
INSERTIONS_PER_EVENT = 2


@kernel
def record(
    table: Array, pool: Array, clock: Array, expired_until: int, events: Array, changes: Array, first_row: int
) -> int:
    """Fills in `changes`, which must be zeros, from a row on. Returns the next row, early if the arrays are full."""
    for row in range(first_row, len(events)):
        if not series.has_room(table, pool, INSERTIONS_PER_EVENT):
            return row
        series.prefetch_slot(table, events[min(row + LOOKAHEAD, len(events) - 1), ID])
        time, role, named = events[row, TIME], events[row, ROLE], events[row, NAMED_ID]
        advance(clock, time)
        # A reversal is remembered from its arrival on, since its own date may be long before its original's.
        arrival = max(time, clock[NOW] + MAX_AHEAD_MS, expired_until + 1)
        kept_from, entry = arrival if role == REVERSAL else time, 0
        if kept_from > expired_until:
            entry = _entry(table, pool, events[row, ID], kept_from, expired_until)
            if pool[entry, _FLAGS] & _SEEN:
                continue
            pool[entry, TIME] = kept_from
            _add(pool, entry, events, row, changes)

        if named != ABSENT and named != events[row, ID] and role in (PURCHASE, REVERSAL):
            original = _entry(table, pool, named, arrival, expired_until)
            if not pool[original, _FLAGS] & _SEEN:
                pool[original, TIME] = max(pool[original, TIME], arrival)
            elif role == REVERSAL:
                pool[entry, TIME] = max(kept_from, pool[original, TIME])
            _cancel(pool, original, events, row, changes)
    return len(events)


@inlined
def _add(pool: Array, entry: int, events: Array, row: int, changes: Array) -> None:
    role = events[row, ROLE]
    pool[entry, _FLAGS] |= _SEEN
    if role == DECLINED:
        changes[row, ADDED_COUNTS] = ONE_DECLINED
    elif role in (PURCHASE, PREAUTHORISATION):
        pool[entry, _FLAGS] |= _COUNTED | (_REPLACEABLE if role == PREAUTHORISATION else 0)
        pool[entry, AMOUNT] += events[row, AMOUNT]
        for column in range(KEYS, pool.shape[1]):
            pool[entry, column] = events[row, column]
        changes[row, ADDED_COUNTS], changes[row, ADDED_AMOUNT] = _contribution(pool, entry)


@inlined
def _cancel(pool: Array, original: int, events: Array, row: int, changes: Array) -> None:
    count_before, amount_before = _contribution(pool, original)
    if events[row, ROLE] == REVERSAL:
        pool[original, _FLAGS] |= _REVERSED
        pool[original, AMOUNT] = max(pool[original, AMOUNT] - (events[row, AMOUNT] or WHOLE_AMOUNT), -WHOLE_AMOUNT)
    else:
        pool[original, _FLAGS] |= _REPLACED
    count, amount = _contribution(pool, original)
    changes[row, ORIGINAL] = original if count_before else 0
    changes[row, LOST_COUNT], changes[row, LOST_AMOUNT] = count_before - count, amount_before - amount


@inlined
def _entry(table: Array, pool: Array, identity: int, time: int, expired_until: int) -> int:
    """Returns a transaction's entry, which is blank if it is new or has expired."""
    slot = series.slot_of(table, identity)
    entry = series.first_row(table[slot, ROOT] or series.insert(table, pool, slot, identity, time))
    if pool[entry, TIME] <= expired_until:
        pool[entry, _FLAGS] = pool[entry, AMOUNT] = 0
    return entry


@inlined
def _contribution(pool: Array, entry: int) -> tuple[int, int]:
    """Returns what the payment now adds to a count and to a sum."""
    flags, amount = pool[entry, _FLAGS], pool[entry, AMOUNT]
    cancelled = (flags & _REVERSED and amount <= 0) or (flags & _REPLACEABLE and flags & _REPLACED)
    return (1, amount) if flags & _COUNTED and not cancelled else (0, 0)
