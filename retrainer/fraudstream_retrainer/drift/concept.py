"""Detects concept drift from the labels: a rise in missed frauds, or an outage of the label feed."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from fraudstream_core.hashing import ABSENT
from fraudstream_retrainer.drift.segments import NO_SEGMENT, segment_names
from fraudstream_retrainer.store.history import DayIndex, History
from fraudstream_schemas.columns import Array
from fraudstream_schemas.time import DAY_MS, WEEK_MS, day_start

_LOOKBACK_MS = 60 * DAY_MS
_MIN_DAYS, _NEWEST_DAYS = 7, 3
# Page-Hinkley's delta: a daily excess under this many standard deviations is ignored.
_ALLOWANCE = 1.0
# A segment with fewer misses in the newest days is not tested.
_SEGMENT_MISSES = 3
# The rows of an array of misses. Their segments' codes come last.
_REPORTED, _TIME, _POSITION, _CARD, _MERCHANT, _SEGMENTS = range(6)
_COMPROMISED_SHARE = 0.03
# How unlikely a run of days without labels must be, by the share of days that had none before it.
_SILENCE_CHANCE = 1e-4


def labels_stopped(history: History, now_ms: int) -> str | None:
    """Describes the current run of days without labels, if it is too long to be chance."""
    if not len(days := history.feed_days(0, now_ms)):
        return None
    recent = days[days > days[-1] - _LOOKBACK_MS]
    span, silent = min(days[-1] - days[0] + DAY_MS, _LOOKBACK_MS) // DAY_MS, (now_ms - days[-1]) // DAY_MS - 1
    # Days without payments owe no labels.
    due_days = len(history.days(recent[-1] + DAY_MS - history.label_delay_ms, now_ms - history.label_delay_ms))
    if ((span - len(recent) + 1) / (span + 2)) ** min(silent, due_days) >= _SILENCE_CHANCE:
        return None
    return f"no label for {silent} days, after labels on {len(recent)} of the {span} days before"


def fraud_changed(history: History, since_ms: int, now_ms: int, alarm: float, broken: Collection[int]) -> str | None:
    """Describes a recent rise in missed frauds among payments after `since_ms`, overall or in one segment.

    It is recomputed from the history each day, so it has no state to lose in a restart.
    """
    days = list(_days_of_misses(history, max(since_ms, now_ms - _LOOKBACK_MS), now_ms, broken))
    if len(days) < _MIN_DAYS + _NEWEST_DAYS:
        return None
    if detail := _page_hinkley([day.counts() for day in days], alarm):
        return detail
    newest = np.concatenate([day.misses for day in days[-_NEWEST_DAYS:]], axis=1)
    for dimension, codes in enumerate(newest[_SEGMENTS:]):
        for code, example, count in zip(*np.unique(codes, return_index=True, return_counts=True), strict=True):
            if code == NO_SEGMENT or count < _SEGMENT_MISSES:
                continue
            if detail := _page_hinkley([day.counts((dimension, code)) for day in days], alarm):
                row = history.rows(day_start(newest[_TIME, example]), newest[_POSITION, [example]])
                return f"{segment_names(row, history.categories)[dimension]}, {detail}"
    return None


def _page_hinkley(counts: list[tuple[int, int]], alarm: float) -> str | None:
    """Describes a rise that a Page-Hinkley test finds in the last days, given each day's incidents and payments."""
    from river.drift import PageHinkley

    incidents, traffic = np.array(counts).T
    # More payments may bring more misses, so a day busier than most has its misses scaled down.
    scaled = incidents / np.maximum(1, traffic / max(1, np.quantile(traffic, 0.75)))
    # The Anscombe transform gives counts a standard deviation near 1, or more if thefts come in waves.
    levels = 2 * np.sqrt(scaled + 3 / 8)
    levels /= max(1, np.abs(np.diff(levels[:-_NEWEST_DAYS])).mean() * np.sqrt(np.pi) / 2)
    # The detector's running mean would soon follow a rise, unless it has had many usual days.
    levels = np.r_[np.full(_LOOKBACK_MS // DAY_MS, levels[:-_NEWEST_DAYS].mean()), levels]
    detector = PageHinkley(min_instances=_MIN_DAYS, delta=_ALLOWANCE, threshold=alarm, mode="up")
    for day, level in enumerate(levels.tolist()):
        detector.update(level)
        # The last few days, since today's figures can move a crossing a little into the past.
        if detector.drift_detected and day >= len(levels) - _NEWEST_DAYS:
            return f"missed frauds were reported on {incidents[-1]} cards in a day, against {np.median(incidents):.0f}"
    return None


class _DailyMisses(NamedTuple):
    """The misses newly reported on a day, and the payments whose labels were due on it."""

    misses: Array
    due: DayIndex

    def counts(self, segment: tuple[int, int] | None = None) -> tuple[int, int]:
        """Returns the number of incidents (the fewer of distinct cards and merchants) and of payments."""
        misses, payments = self.misses, len(self.due.ids)
        if segment:
            dimension, code = segment
            misses = misses[:, misses[_SEGMENTS + dimension] == code]
            payments = int(np.count_nonzero(self.due.segments[dimension] == code))
        # One theft hits many merchants and one bad terminal many cards, but a new kind of fraud does both.
        return min(len(set(misses[_CARD].tolist())), len(set(misses[_MERCHANT].tolist()))), payments


def _days_of_misses(history: History, start_ms: int, now_ms: int, broken: Collection[int]) -> Iterator[_DailyMisses]:
    """Yields the newly reported misses of each day on which labels came."""
    indexes, parts = {}, []
    for index, frauds, reported in history.fraud_reports(start_ms, now_ms):
        if index.allowed.any() and (day := day_start(index.times[0])) not in broken:
            indexes[day] = index
            cards, merchants = index.cards[frauds], index.merchants[frauds]
            columns = reported, index.times[frauds], frauds, cards, np.where(merchants == ABSENT, cards, merchants)
            parts.append(np.vstack([*columns, index.segments[:, frauds]])[:, index.allowed[frauds]])
    if not parts:
        return
    misses = np.concatenate(parts, axis=1)
    reported, times, _, cards, merchants = misses[:_SEGMENTS]
    # A backlog of late labels must not look like a wave of fraud.
    prompt = reported - times <= max(history.label_delay_ms, np.median(reported - times) if len(times) else 0) + DAY_MS
    for day in history.feed_days(start_ms, now_ms).tolist():
        if due := indexes.get(day_start(day - history.label_delay_ms)):
            last_week = (reported < day) & (reported >= day - WEEK_MS)
            known = _compromised_merchants(cards[last_week], merchants[last_week], due.merchants)
            new = prompt & (reported >= day) & (reported < day + DAY_MS) & ~np.isin(merchants, known)
            yield _DailyMisses(misses[:, new], due)


def _compromised_merchants(cards: Array, merchants: Array, days_merchants: Array) -> Array:
    """Returns the merchants with many misses in a week for their size, which merchant features handle unaided."""
    pairs = np.unique(cards ^ merchants, return_index=True)[1]
    suspects, victims = np.unique(merchants[pairs], return_counts=True)
    suspects, victims = suspects[victims > 1], victims[victims > 1]
    paid = np.sort(days_merchants[np.isin(days_merchants, suspects)])
    payments_a_day = np.searchsorted(paid, suspects, side="right") - np.searchsorted(paid, suspects)
    return suspects[victims >= _COMPROMISED_SHARE * 7 * payments_a_day]
