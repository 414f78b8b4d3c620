"""Holds a time series for each of many keys, in which a sum over any span of time takes a few steps.

An entry is a row of `pool`: a time, and then numbers that add up. A key's entries are the leaves of a B+ tree, whose
inner entries hold a child's first time and its totals. Most keys have one small leaf. A node is named by one integer,
with its first row, its height and its size. `table` is a hash table that gives each key's root.

Entries are never deleted one by one. `compact` copies those that have not expired.
"""

import numpy as np

from fraudstream_aggregator.state.layout import NEVER
from fraudstream_core.hashing import ABSENT
from fraudstream_core.kernels import inlined, kernel, prefetch
from fraudstream_schemas.columns import Array

# The first columns of an entry. The low half of COUNTS is the number of payments at that time.
TIME, COUNTS = range(2)
LOW_HALF = 2**32 - 1
FOREVER = -NEVER
# The columns of `table`.
KEY, ROOT = range(2)
# Row 0 of a pool holds no entry, but the number of rows in use and the number of keys.
_USED, _KEYS = range(2)

# The most entries in a node. An inner node has as many rows again, whose first column names the children.
_FANOUT = 16
# An insertion splits at most one node on each level, and no tree that fits in memory has 16 levels.
_ROWS_PER_INSERTION = 16 * 2 * _FANOUT
# How many rows ahead a kernel asks for the memory that it will read.
LOOKAHEAD = 8


class Series:
    """The arrays that hold all keys' entries, each of `width` numbers including the time."""

    def __init__(self, width: int) -> None:
        self._width = width
        self.clear()

    def clear(self) -> None:
        self.table, self.pool = np.zeros((4, 2), np.int64), np.zeros((1, self._width), np.int64)
        self.pool[0, _USED] = 1
        self._compacted_until, self._compacted_rows = NEVER, 0

    @property
    def rows(self) -> Array:
        return self.pool[1 : self.pool[0, _USED]]

    @property
    def bytes_used(self) -> int:
        return self.table.nbytes + self.rows.nbytes

    @property
    def has_doubled(self) -> bool:
        return len(self.rows) > 2 * self._compacted_rows

    def reserve(self, insertions: int) -> None:
        """Enlarges the arrays until `has_room` holds."""
        used, keys = self.pool[0, :2].tolist()
        if len(self.pool) < (needed := used + insertions * _ROWS_PER_INSERTION):
            pool = np.empty((2 * needed, self._width), np.int64)
            pool[:used] = self.pool[:used]
            self.pool = pool
        if len(self.table) < (size := _table_size(keys + insertions)):
            self.table = _rehashed(self.table, size)

    def compact(self, expired_until: int) -> None:
        """Drops the entries up to this time, and the keys that have no others."""
        if expired_until > self._compacted_until:
            pool = np.empty_like(self.pool)
            _copy_later(self.table, self.pool, expired_until, pool)
            self.pool = pool
            self.table = _rehashed(self.table, _table_size(int(pool[0, _KEYS])))
            self._compacted_until, self._compacted_rows = expired_until, len(self.rows)


def _table_size(keys: int) -> int:
    """Returns the smallest power of two that these keys fill to less than three quarters."""
    return 1 << (4 * keys // 3).bit_length()


@inlined
def has_room(table: Array, pool: Array, insertions: int) -> bool:
    rows, keys = pool[0, _USED] + insertions * _ROWS_PER_INSERTION, pool[0, _KEYS] + insertions
    return bool(rows <= len(pool) and 4 * keys < 3 * len(table))


@inlined
def slot_of(table: Array, key: int) -> int:
    """Returns the row of `table` that holds the key, or would. The root of a key without entries is 0."""
    mask = len(table) - 1
    slot = key & mask
    while table[slot, KEY] != ABSENT and table[slot, KEY] != key:
        slot = (slot + 1) & mask
    return slot


@inlined
def prefetch_slot(table: Array, key: int) -> None:
    prefetch(table, key & (len(table) - 1))


@inlined
def prefetch_root(table: Array, pool: Array, key: int) -> None:
    root = table[slot_of(table, key), ROOT]
    for row in range(first_row(root), first_row(root) + _size(root) + 2, 2):
        prefetch(pool, row)


@inlined
def later_totals(pool: Array, node: int, time: int, columns: tuple[int, int, int]) -> tuple[int, int, int]:
    """Returns the totals of three columns over the entries that are later than `time`."""
    one = two = three = 0
    while True:
        first = first_row(node)
        entry = first + _size(node) - 1
        while entry >= first and pool[entry, TIME] > time:
            one += pool[entry, columns[0]]
            two += pool[entry, columns[1]]
            three += pool[entry, columns[2]]
            entry -= 1
        if entry < first or _height(node) == 0:
            return one, two, three
        node = pool[entry + _FANOUT, 0]


@inlined
def nearest_payment(pool: Array, node: int, time: int, later: bool) -> int:
    """Returns the time of the last payment up to `time`, or `NEVER`; or else of the first later one, or `FOREVER`."""
    step, fallback = 1 if later else -1, 0
    while True:
        first, end, inner = first_row(node), first_row(node) + _size(node), _height(node) > 0
        containing = _last_until(pool, node, time)
        entry = containing + step if later or inner else containing
        while first <= entry < end and pool[entry, COUNTS] & LOW_HALF == 0:
            entry += step
        if first <= entry < end:
            if not inner:
                return int(pool[entry, TIME])
            # This child has the answer, unless the child that contains the time has a nearer one.
            fallback = pool[entry + _FANOUT, 0]
        if inner and containing >= first and pool[containing, COUNTS] & LOW_HALF:
            node = pool[containing + _FANOUT, 0]
        elif fallback:
            node, fallback = fallback, 0
        else:
            return FOREVER if later else NEVER


@inlined
def update(pool: Array, node: int, time: int, column: int, changes: tuple[int, ...]) -> None:
    """Adds to the entry at this time, which must exist, in the columns from this one on."""
    while True:
        entry = _last_until(pool, node, time)
        for index in range(len(changes)):
            pool[entry, column + index] += changes[index]
        if _height(node) == 0:
            return
        node = pool[entry + _FANOUT, 0]


@inlined
def insert(table: Array, pool: Array, slot: int, key: int, time: int) -> int:
    """Gives the key an entry of zeros at this time, unless it has one at that time. Returns the key's root."""
    node = table[slot, ROOT]
    if node == 0:
        table[slot, KEY], node = key, _node(_allocate(pool, 1), 0, 0)
        pool[0, _KEYS] += 1
    elif _size(node) == _FANOUT:
        first = _allocate(pool, 2 * _FANOUT)
        _summarise(pool, node, first)
        node = _node(first, _height(node) + 1, 1)
    elif _height(node) == 0 and _size(node) == _leaf_rows(_size(node)):
        if pool[max(_last_until(pool, node, time), first_row(node)), TIME] == time:
            return int(node)
        first = _allocate(pool, 2 * _size(node))
        _move(pool, first_row(node), _size(node), pool, first)
        node = _node(first, 0, _size(node))
    table[slot, ROOT] = node

    # Full nodes are split on the way down, so that a parent always has room. A node's size is in its name.
    holder, row, column = table, slot, ROOT
    while _height(node) > 0:
        entry = max(_last_until(pool, node, time), first_row(node))
        if _size(pool[entry + _FANOUT, 0]) == _FANOUT:
            _split_child(pool, node, entry, time)
            holder[row, column] += 1
            entry += time >= pool[entry + 1, TIME]
        pool[entry, TIME] = min(pool[entry, TIME], time)
        holder, row, column, node = pool, entry + _FANOUT, 0, pool[entry + _FANOUT, 0]
    entry = _last_until(pool, node, time)
    if entry < first_row(node) or pool[entry, TIME] != time:
        _move(pool, entry + 1, first_row(node) + _size(node) - entry - 1, pool, entry + 2)
        _clear(pool, entry + 1, time)
        holder[row, column] += 1
    return int(table[slot, ROOT])


@inlined
def _split_child(pool: Array, parent: int, entry: int, time: int) -> None:
    child, following = pool[entry + _FANOUT, 0], first_row(parent) + _size(parent) - entry - 1
    first, height = first_row(child), _height(child)
    # Entries that come in time order leave full nodes behind them.
    kept = _FANOUT - 1 if following == 0 and time >= pool[first + _FANOUT - 1, TIME] else _FANOUT // 2
    sibling = _allocate(pool, _node_rows(height))
    for part in range(0, _node_rows(height), _FANOUT):
        _move(pool, first + part + kept, _FANOUT - kept, pool, sibling + part)
    for part in (0, _FANOUT):
        _move(pool, entry + part + 1, following, pool, entry + part + 2)
    _summarise(pool, _node(first, height, kept), entry)
    _summarise(pool, _node(sibling, height, _FANOUT - kept), entry + 1)


@kernel
def _copy_later(table: Array, pool: Array, time: int, to_pool: Array) -> None:
    """Builds each key's tree anew in `to_pool`, from its entries that are later than `time`."""
    to_pool[0, _USED], to_pool[0, _KEYS] = 1, 0
    for slot in range(len(table)):
        prefetch(pool, first_row(table[min(slot + 4 * LOOKAHEAD, len(table) - 1), ROOT]))
        first, count, next_leaf_at = to_pool[0, _USED], 0, time if table[slot, ROOT] else FOREVER
        while next_leaf_at != FOREVER:
            node, leaf_at, next_leaf_at = table[slot, ROOT], next_leaf_at, FOREVER
            while _height(node) > 0:
                entry = max(_last_until(pool, node, leaf_at), first_row(node))
                if entry + 1 < first_row(node) + _size(node):
                    next_leaf_at = pool[entry + 1, TIME]
                node = pool[entry + _FANOUT, 0]
            start = _last_until(pool, node, time) + 1
            later = first_row(node) + _size(node) - start
            _move(pool, start, later, to_pool, first + count)
            count += later
        if count:
            table[slot, ROOT] = _build_tree(to_pool, count)
            to_pool[0, _KEYS] += 1
        else:
            table[slot, KEY] = ABSENT


@inlined
def _build_tree(pool: Array, count: int) -> int:
    """Returns the root of a tree over so many entries, which lie in time order just after the rows in use."""
    first, height = pool[0, _USED], 0
    while count > _FANOUT:
        nodes = (count + _FANOUT - 1) // _FANOUT
        parents = _allocate(pool, nodes * _node_rows(height)) + nodes * _node_rows(height)
        for index in range(nodes):
            child = _node(first + index * _node_rows(height), height, min(_FANOUT, count - index * _FANOUT))
            _summarise(pool, child, parents + index + index // _FANOUT * _FANOUT)
        first, height, count = parents, height + 1, nodes
    return _node(_allocate(pool, _node_rows(height) if height else _leaf_rows(count)), height, count)


@kernel
def _rehashed(table: Array, size: int) -> Array:
    rehashed = np.zeros((size, 2), np.int64)
    for old in range(len(table)):
        if table[old, KEY] != ABSENT:
            slot = slot_of(rehashed, table[old, KEY])
            rehashed[slot, KEY], rehashed[slot, ROOT] = table[old, KEY], table[old, ROOT]
    return rehashed


@inlined
def _summarise(pool: Array, node: int, entry: int) -> None:
    """Writes the inner entry that stands for a node."""
    _clear(pool, entry, pool[first_row(node), TIME])
    for row in range(first_row(node), first_row(node) + _size(node)):
        for column in range(COUNTS, pool.shape[1]):
            pool[entry, column] += pool[row, column]
    pool[entry + _FANOUT, 0] = node


@inlined
def _last_until(pool: Array, node: int, time: int) -> int:
    """Returns the node's last entry that is not later than `time`, or the row before the node if there is none."""
    entry = first_row(node) + _size(node) - 1
    while entry >= first_row(node) and pool[entry, TIME] > time:
        entry -= 1
    return entry


@inlined
def _move(pool: Array, start: int, count: int, to_pool: Array, to_start: int) -> None:
    """Copies rows, the last one first, so that they can shift over themselves."""
    for back in range(count - 1, -1, -1):
        for column in range(pool.shape[1]):
            to_pool[to_start + back, column] = pool[start + back, column]


@inlined
def _clear(pool: Array, entry: int, time: int) -> None:
    pool[entry, TIME] = time
    for column in range(COUNTS, pool.shape[1]):
        pool[entry, column] = 0


@inlined
def _allocate(pool: Array, rows: int) -> int:
    pool[0, _USED] += rows
    return int(pool[0, _USED] - rows)


@inlined
def _leaf_rows(size: int) -> int:
    """Returns the rows of a leaf that is a root, which double as it grows."""
    rows = 1
    while rows < size:
        rows *= 2
    return rows


@inlined
def _node_rows(height: int) -> int:
    return 2 * _FANOUT if height else _FANOUT


@inlined
def _node(first: int, height: int, size: int) -> int:
    return first << 16 | height << 8 | size


@inlined
def first_row(node: int) -> int:
    return node >> 16


@inlined
def _height(node: int) -> int:
    return node >> 8 & 255


@inlined
def _size(node: int) -> int:
    return node & 255
