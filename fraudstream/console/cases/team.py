"""The team's figures: who worked how many alerts and how fast, the money stopped, and precision by rule and model."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any, Self

import numpy as np
from sqlalchemy import Connection, func, select

from fraudstream.console.db.tables import alerts, cases, labels


@dataclass(frozen=True)
class Work:
    """Alerts that got a verdict. The times run from when the console stored the alert, where that is known."""

    alerts: int
    frauds: int
    median_ms: float | None
    slow_ms: float | None


@dataclass(frozen=True)
class Results:
    """Alerts by their latest label, from an analyst or the bank. Amounts leave out refunds."""

    alerts: int = 0
    frauds: int = 0
    genuine: int = 0
    fraud_declined: float = 0
    fraud_reviewed: float = 0
    genuine_declined: float = 0

    def __add__(self, other: Self) -> Self:
        return type(self)(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))

    @property
    def precision(self) -> float | None:
        return self.frauds / known if (known := self.frauds + self.genuine) else None


def work(connection: Connection, since_ms: int) -> tuple[Work, dict[str, Work]]:
    """Returns the whole team's work since a time of the wall clock, and each user's, the busiest first."""
    columns = alerts.c.verdict_by, alerts.c.verdict, alerts.c.verdict_ms - alerts.c.stored_ms
    by_user: dict[str, list[Any]] = defaultdict(list)
    for who, *verdict in connection.execute(select(*columns).where(alerts.c.verdict_ms >= since_ms)):
        by_user[who].append(verdict)
    busiest = sorted(by_user.items(), key=lambda each: -len(each[1]))
    return _work([each for _, given in busiest for each in given]), {who: _work(given) for who, given in busiest}


def results(
    connection: Connection, since_ms: int, matured_ms: int, rules_since: Mapping[str, int]
) -> tuple[dict[str, Results], dict[str, Results]]:
    """Returns the results of the alerts since an event time: by the rule or list that decided, and else by the model.

    `rules_since` has the version from which each of today's rules has been as it is. Earlier alerts count apart.
    A review from before `matured_ms` that has no label counts as genuine. A decline could bring no chargeback.
    """
    is_fraud, amount, declined = labels.c.is_fraud, func.sum(alerts.c.amount), alerts.c.declined
    sums = (is_fraud & declined, is_fraud & ~declined, ~is_fraud & declined)
    is_genuine = ~func.coalesce(is_fraud, declined | (alerts.c.event_ms >= matured_ms))
    deciders = alerts.c.decided_by, alerts.c.rules, alerts.c.model
    query = (
        select(*deciders, func.count(), func.count().filter(is_fraud), func.count().filter(is_genuine))
        .add_columns(*(func.coalesce(amount.filter(each, alerts.c.amount > 0), 0) for each in sums))
        .outerjoin_from(alerts, labels, labels.c.transaction_id == alerts.c.transaction_id)
        .where(alerts.c.event_ms >= since_ms)
        .group_by(*deciders)
    )
    by_rule: dict[str, Results] = defaultdict(Results)
    by_model: dict[str, Results] = defaultdict(Results)
    for decided_by, version, model, *figures in connection.execute(query):
        if decided_by is None:
            by_model[model] += Results(*figures)
        else:
            is_earlier = (version or 0) < rules_since.get(decided_by, 0)
            by_rule[f"{decided_by}, as it was earlier" if is_earlier else decided_by] += Results(*figures)
    return dict(sorted(by_rule.items())), dict(sorted(by_model.items(), reverse=True))


def oldest_open_ms(connection: Connection) -> int | None:
    return connection.scalar(select(func.min(cases.c.opened_ms)).where(cases.c.is_open == True))  # noqa: E712


def _work(verdicts: list[Any]) -> Work:
    waits = [wait_ms for _, wait_ms in verdicts if wait_ms is not None]
    median_ms, slow_ms = np.percentile(waits, [50, 90]).tolist() if waits else (None, None)
    return Work(len(verdicts), sum(is_fraud for is_fraud, _ in verdicts), median_ms, slow_ms)
