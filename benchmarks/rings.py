"""Rings of cards, and honest habits that resemble them, planted in any traffic."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream.investigation.links.payments import COLUMNS
from fraudstream_schemas.columns import ROWS
from fraudstream_schemas.time import DAY_MS, MINUTE_MS


class Planter:
    """Adds payments to traffic, and remembers which ring each card was given to."""

    def __init__(self, traffic: pa.RecordBatch, seed: int) -> None:
        # A transfer cannot name a card whose id is a short number.
        cards = pc.binary_join_element_wise("card", traffic["card_id"], ":")
        self._traffic = pa.table(traffic.select(COLUMNS)).set_column(COLUMNS.index("card_id"), "card_id", cards)
        self.rng = np.random.default_rng(seed)
        self._rows = self._traffic.to_pandas()
        self.times = traffic["event_time"].to_numpy().view(np.int64)
        self.cards = self._rows.card_id.unique().to_numpy()
        self._free = list(self.rng.permutation(self.cards))
        self._added: list[pd.DataFrame] = []
        self._names = 0
        self.rings: dict[str, str] = {}

    def name(self, kind: str) -> str:
        self._names += 1
        return f"{kind}-{self._names}x"

    def ring(self, shape: str, size: int, new: bool = False) -> np.ndarray:
        cards = [self.name("card") if new else self._free.pop() for _ in range(size)]
        self.rings |= dict.fromkeys(cards, self.name(shape))
        return np.array(cards)

    def usual(self, column: str, count: int) -> np.ndarray:
        """Samples a column of the traffic, so that planted payments have its own hours, amounts and merchants."""
        rows = self.rng.integers(0, len(self._rows), count)
        if column == "event_time":
            return self.times[rows] + 1000 * self.rng.integers(-1800, 1800, count)
        return self._rows[column].iloc[rows].to_numpy()

    def pay(self, cards: np.ndarray, **given: object) -> None:
        columns = {name: self.usual(name, len(cards)) for name in ("event_time", "amount", "merchant_id")}
        self._added.append(pd.DataFrame(columns | {"card_id": cards, "device_id": None, "is_fraud": False} | given))

    def together(self, cards: np.ndarray, minutes: float, spread: float, **given: object) -> None:
        """One occasion: the cards pay within some minutes, and their amounts differ by up to `spread`."""
        times = self.usual("event_time", 1) + self.rng.integers(0, minutes * MINUTE_MS, len(cards)) // 1000 * 1000
        amounts = (1 + self.usual("amount", 1)) * (1 + spread * (self.rng.random(len(cards)) - 0.5))
        self.pay(cards, **{"event_time": times, "amount": amounts} | given)

    def some(self, cards: np.ndarray, share: float) -> np.ndarray:
        return cards[self.rng.random(len(cards)) < share]

    def table(self) -> pa.Table:
        if not self._added:
            return self._traffic
        added = pd.concat(self._added, ignore_index=True)
        added = added.assign(transaction_id="planted-" + added.index.astype(str), amount=added.amount.round(2))
        planted = pa.table({name: pa.array(added[name]).cast(ROWS.field(name).type) for name in COLUMNS})
        return pa.concat_tables([self._traffic, planted]).sort_by("event_time")


def lockstep(planter: Planter, cards: np.ndarray) -> None:
    """Five times, all pay one ordinary merchant within 10 minutes and 4%."""
    for merchant in planter.usual("merchant_id", 5):
        planter.together(cards, 10, 0.04, merchant_id=merchant)


def scattered(planter: Planter, cards: np.ndarray) -> None:
    """Eight times, all pay different merchants within 5 minutes and 1%."""
    for _ in range(8):
        planter.together(cards, 5, 0.01)


def one_device(planter: Planter, cards: np.ndarray) -> None:
    """Each pays twice from one device."""
    planter.pay(np.tile(cards, 2), device_id=planter.name("device"))


def shell_merchants(planter: Planter, cards: np.ndarray) -> None:
    """Each pays four merchants that nobody else uses."""
    for _ in range(4):
        planter.pay(cards, merchant_id=planter.name("shell"))


def circle(planter: Planter, cards: np.ndarray) -> None:
    """Three times, a sum goes from card to card and back to the first, less fees."""
    for amount in planter.rng.uniform(200, 900, 3):
        planter.pay(cards, merchant_id=np.roll(cards, 1), amount=amount * planter.rng.uniform(0.96, 1, len(cards)))


def shifts(planter: Planter, cards: np.ndarray) -> None:
    """Ten times, a random 60% pay one ordinary merchant within 30 minutes and 8%."""
    for merchant in planter.usual("merchant_id", 10):
        planter.together(planter.some(cards, 0.6), 30, 0.08, merchant_id=merchant)


def same_sum(planter: Planter, cards: np.ndarray) -> None:
    """Six times, a random 90% pay different merchants the very same sum within 40 minutes."""
    for _ in range(6):
        planter.together(planter.some(cards, 0.9), 40, 0)


def device_pool(planter: Planter, cards: np.ndarray) -> None:
    """Each pays three times, from any of three devices."""
    devices = [planter.name("device") for _ in range(3)]
    planter.pay(np.tile(cards, 3), device_id=planter.rng.choice(devices, 3 * len(cards)))


def leaky_shells(planter: Planter, cards: np.ndarray) -> None:
    """A random 80% pay each of six small merchants, and so do three outsiders."""
    for _ in range(6):
        planter.pay(
            np.r_[planter.some(cards, 0.8), planter.rng.choice(planter.cards, 3)], merchant_id=planter.name("shell")
        )


def refunds(planter: Planter, cards: np.ndarray) -> None:
    """Four times, each pays one merchant and is refunded 95%."""
    merchant, amounts = planter.name("shell"), planter.rng.uniform(100, 500, 4 * len(cards))
    for share in (1, -0.95):
        planter.pay(np.tile(cards, 4), merchant_id=merchant, amount=share * amounts)


def bust_out(planter: Planter, cards: np.ndarray) -> None:
    """New cards shop apart, then three times pay one of two small merchants within 20 minutes and 6%."""
    planter.pay(np.tile(cards, 8))
    for merchant in planter.rng.choice([planter.name("shell"), planter.name("shell")], 3):
        planter.together(cards, 20, 0.06, merchant_id=merchant)


Shape = Callable[[Planter, np.ndarray], None]
# The search was developed against the first shapes. The others were held out to evaluate it.
DEVELOPMENT: tuple[Shape, ...] = (lockstep, scattered, one_device, shell_merchants, circle)
HELD_OUT: tuple[Shape, ...] = (shifts, same_sum, device_pool, leaky_shells, refunds, bust_out)


def plant(planter: Planter, shapes: tuple[Shape, ...], each: int, sizes: tuple[int, int] = (4, 15)) -> None:
    for shape in shapes * each:
        size = planter.rng.integers(*sizes, endpoint=True)
        shape(planter, planter.ring(shape.__name__, size, new=shape is bust_out))


def add_lookalikes(planter: Planter) -> None:
    """Adds honest look-alikes: a popular merchant, a kiosk, subscriptions, split bills, households and more."""
    rng, cards = planter.rng, planter.cards
    planter.pay(rng.choice(cards, len(planter.times) // 10), merchant_id="everything-store")
    planter.pay(planter.some(cards, 0.6), device_id="kiosk")
    for subscribers in (planter.some(cards, 0.3), rng.choice(cards, min(40, len(cards) // 3), replace=False)):
        merchant, days = planter.name("subscription"), rng.integers(0, 3, len(subscribers))
        for month_ms in range(planter.times[0], planter.times[-1], 30 * DAY_MS):
            planter.pay(subscribers, merchant_id=merchant, amount=9.99, event_time=month_ms + days * DAY_MS)
    for merchant in planter.usual("merchant_id", len(cards) // 20):
        planter.together(rng.choice(cards, 4, replace=False), 2, 0, merchant_id=merchant)
    for couple in rng.permutation(cards)[: len(cards) // 10 * 2].reshape(-1, 2):
        planter.pay(np.tile(couple, 2), device_id=planter.name("tablet"))
    shoppers, amounts = rng.choice(cards, len(cards)), planter.usual("amount", len(cards))
    for sign in (1, -1):
        planter.pay(shoppers, merchant_id="everything-store", amount=sign * amounts)
    friends = np.array([card for card in cards if card not in planter.rings])
    if len(friends):
        planter.pay(rng.choice(friends, 3 * len(friends)), merchant_id=rng.choice(friends, 3 * len(friends)))


@dataclass(frozen=True)
class PairScores:
    """Precision and recall over pairs of cards, so that a merged or split ring lowers them."""

    precision: float
    recall: float
    recall_by_shape: dict[str, float]


def judge(rings: dict[str, str], groups: dict[str, int]) -> PairScores:
    def pairs(cards: pd.DataFrame, *columns: str) -> int:
        sizes = cards.groupby(list(columns)).size()
        return int((sizes * (sizes - 1) // 2).sum())

    def recall(cards: pd.DataFrame) -> float:
        return pairs(cards, "ring", "group") / max(1, pairs(cards, "ring"))

    cards = pd.DataFrame({"ring": pd.Series(rings, dtype=str), "group": pd.Series(groups, dtype=float)})
    by_shape = {str(shape): recall(part) for shape, part in cards.groupby(cards.ring.str.split("-").str[0])}
    return PairScores(pairs(cards, "ring", "group") / max(1, pairs(cards, "group")), recall(cards), by_shape)
