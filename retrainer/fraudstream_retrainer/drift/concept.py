"""Watches the labels as they arrive: whether they still do, and how much fraud the model let through."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fraudstream_core.hashing import ABSENT
from fraudstream_retrainer.drift.monitor import WEEK_MS
from fraudstream_retrainer.drift.segments import NO_SEGMENT, segment_names
from fraudstream_retrainer.store.history import DayIndex, History
from fraudstream_schemas.columns import Array
from fraudstream_schemas.time import DAY_MS, day_start

_REACH_MS = 60 * DAY_MS
_MIN_DAYS, _NEWEST_DAYS = 7, 3
# A daily excess under this many standard deviations is let pass.
_ALLOWANCE = 1.0
# A segment with fewer misses in the newest days is not tested.
_SEGMENT_MISSES = 3
# The rows of an array of misses. Their segments' codes come last.
_REPORTED, _TIME, _PLACE, _CARD, _MERCHANT, _SEGMENTS = range(6)
_COMPROMISED_SHARE = 0.03
# How unlikely a run of days without labels must be, by the share of days that had none before it.
_SILENCE_CHANCE = 1e-4


def labels_stopped(history: History, now_ms: int) -> str | None:
    if not len(days := history.feed_days(0, now_ms)):
        return None
    recent = days[days > days[-1] - _REACH_MS]
    span, silent = min(days[-1] - days[0] + DAY_MS, _REACH_MS) // DAY_MS, (now_ms - days[-1]) // DAY_MS - 1
    # Days without payments owe no labels.
    owed = len(history.days(recent[-1] + DAY_MS - history.label_delay_ms, now_ms - history.label_delay_ms))
    if ((span - len(recent) + 1) / (span + 2)) ** min(silent, owed) >= _SILENCE_CHANCE:
        return None
    return f"no label for {silent} days, after labels on {len(recent)} of the {span} days before"


def fraud_changed(history: History, since_ms: int, now_ms: int, alarm: float, broken: Collection[int]) -> str | None:
    """Whether missed frauds have just risen among the payments `since_ms`, as a whole or in one segment.

    It starts afresh each day, so it has no state to lose in a restart.
    """
    days = list(_days_of_misses(history, max(since_ms, now_ms - _REACH_MS), now_ms, broken))
    if len(days) < _MIN_DAYS + _NEWEST_DAYS:
        return None
    if detail := _rise([day.figures() for day in days], alarm):
        return detail
    newest = np.concatenate([day.misses for day in days[-_NEWEST_DAYS:]], axis=1)
    for way, codes in enumerate(newest[_SEGMENTS:]):
        for code, example, count in zip(*np.unique(codes, return_index=True, return_counts=True), strict=True):
            if code == NO_SEGMENT or count < _SEGMENT_MISSES:
                continue
            if detail := _rise([day.figures((way, code)) for day in days], alarm):
                return f"{segment_names(_row(history, *newest[[_TIME, _PLACE], example]))[way]}, {detail}"
    return None


def _rise(figures: list[tuple[int, int]], alarm: float) -> str | None:
    """A Page-Hinkley test on each day's spread of misses and its payments."""
    from river.drift import PageHinkley

    spread, traffic = np.array(figures).T
    # More payments may bring more misses, so a day busier than most has its misses scaled down.
    scaled = spread / np.maximum(1, traffic / max(1, np.quantile(traffic, 0.75)))
    # Counts have a standard deviation near 1 after this transform, or more if thefts come in waves.
    levels = 2 * np.sqrt(scaled + 3 / 8)
    levels /= max(1, np.abs(np.diff(levels[:-_NEWEST_DAYS])).mean() * np.sqrt(np.pi) / 2)
    # The detector's running mean would soon follow a rise, unless it has had many usual days.
    levels = np.r_[np.full(_REACH_MS // DAY_MS, levels[:-_NEWEST_DAYS].mean()), levels]
    detector = PageHinkley(min_instances=_MIN_DAYS, delta=_ALLOWANCE, threshold=alarm, mode="up")
    for day, level in enumerate(levels.tolist()):
        detector.update(level)
        # The last few days, since today's figures can move a crossing a little into the past.
        if detector.drift_detected and day >= len(levels) - _NEWEST_DAYS:
            return f"missed frauds were reported on {spread[-1]} cards in a day, against {np.median(spread):.0f}"
    return None


class _Day(NamedTuple):
    """The misses newly reported on a day, and the payments whose labels were due on it."""

    misses: Array
    due: DayIndex

    def figures(self, segment: tuple[int, int] | None = None) -> tuple[int, int]:
        """How widely the misses were spread, and the number of payments."""
        misses, payments = self.misses, len(self.due.ids)
        if segment:
            way, code = segment
            misses = misses[:, misses[_SEGMENTS + way] == code]
            payments = int(np.count_nonzero(self.due.segments[way] == code))
        # One theft hits many merchants and one bad terminal many cards, but a new kind of fraud does both.
        return min(len(set(misses[_CARD].tolist())), len(set(misses[_MERCHANT].tolist()))), payments


def _days_of_misses(history: History, start_ms: int, now_ms: int, broken: Collection[int]) -> Iterator[_Day]:
    """For each day on which labels came."""
    ledgers, parts = {}, []
    for ledger, frauds, reported in history.fraud_reports(start_ms, now_ms):
        if ledger.allowed.any() and (day := day_start(ledger.times[0])) not in broken:
            ledgers[day] = ledger
            cards, merchants = ledger.cards[frauds], ledger.merchants[frauds]
            columns = reported, ledger.times[frauds], frauds, cards, np.where(merchants == ABSENT, cards, merchants)
            parts.append(np.vstack([*columns, ledger.segments[:, frauds]])[:, ledger.allowed[frauds]])
    if not parts:
        return
    misses = np.concatenate(parts, axis=1)
    reported, times, _, cards, merchants = misses[:_SEGMENTS]
    # A backlog of late labels is old news, not a wave of fraud.
    prompt = reported - times <= max(history.label_delay_ms, np.median(reported - times) if len(times) else 0) + DAY_MS
    for day in history.feed_days(start_ms, now_ms).tolist():
        if due := ledgers.get(day_start(day - history.label_delay_ms)):
            last_week = (reported < day) & (reported >= day - WEEK_MS)
            known = _compromised(cards[last_week], merchants[last_week], due.merchants)
            new = prompt & (reported >= day) & (reported < day + DAY_MS) & ~np.isin(merchants, known)
            yield _Day(misses[:, new], due)


def _row(history: History, time_ms: int, place: int) -> pa.RecordBatch:
    return history.rows(day_start(time_ms), np.array([place]))


def _compromised(cards: Array, merchants: Array, days_merchants: Array) -> Array:
    """The merchants with many misses in a week for their size. Merchant risk answers those with no retraining."""
    pairs = np.unique(cards ^ merchants, return_index=True)[1]
    suspects, victims = np.unique(merchants[pairs], return_counts=True)
    suspects, victims = suspects[victims > 1], victims[victims > 1]
    paid = np.sort(days_merchants[np.isin(days_merchants, suspects)])
    payments_a_day = np.searchsorted(paid, suspects, side="right") - np.searchsorted(paid, suspects)
    return suspects[victims >= _COMPROMISED_SHARE * 7 * payments_a_day]
