"""The console's SVG charts. A function returns None if there is nothing to draw."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from markupsafe import Markup

from fraudstream.console.cases.card_history import Payment
from fraudstream.console.cases.queries import StoredAlert
from fraudstream.console.health.figures import Day
from fraudstream.evaluation.reports.charts import Series, bar_chart, date, line_chart, number, percent
from fraudstream_schemas.columns import times_ms, to_numpy
from fraudstream_schemas.drift import DriftReport
from fraudstream_schemas.events import Reason
from fraudstream_schemas.time import DAY_MS, HOUR_MS, MINUTE_MS, to_datetime, to_ms

_SIZE, _WIDE = (580, 230), 760
_DRAWN_PAYMENTS, _DRAWN_FEATURES = 300, 8
_SCORE_BINS = (0, 0.001, 0.01, 0.1, 0.25, 0.5, 0.75, 1)


def reasons(given: Sequence[Reason]) -> Markup | None:
    bars = {reason.text: reason.contribution for reason in given if reason.contribution}
    return bar_chart(bars, label="{:+.2f}".format, width=_WIDE) if bars else None


def timeline(payments: Sequence[Payment], alerts: Sequence[StoredAlert]) -> Markup:
    payments = payments[-_DRAWN_PAYMENTS:]
    times = [to_ms(each.alert.event_time) for each in alerts]
    amounts = [each.alert.transaction.amount for each in alerts]
    others = Series("other payments", [each.time_ms for each in payments], [each.amount for each in payments], "dots")
    return _time_chart([others, Series("alerts", times, amounts, "dots")], "Amount", size=(_WIDE, 220))


def daily(title: str, counts: Mapping[int, int]) -> Markup:
    days = sorted(counts)
    return line_chart([Series(title, days, [counts[day] for day in days])], "", title, date, size=_SIZE)


def rate(rates: Mapping[int, float]) -> Markup | None:
    if not any(rates.values()):
        return None
    minutes = [(start - max(rates)) / MINUTE_MS for start in rates]
    series = Series("rate", minutes, list(rates.values()))
    return line_chart([series], "Minutes ago", "Decisions a second", lambda ago: number(abs(ago)), size=_SIZE)


def budget(days: Sequence[Day]) -> Markup | None:
    starts = [day.start_ms for day in days]
    series = [Series("alerts", starts, [day.alerts / day.decisions for day in days])]
    if any(day.budget for day in days):
        series.append(Series("budget", starts, [day.budget for day in days], "dashed"))
    return line_chart(series, "", "Share of decisions", date, percent, size=_SIZE) if days else None


def precision(days: Sequence[Day]) -> Markup | None:
    starts = [day.start_ms for day in days]
    series = [
        Series("matured", starts, [day.precision if day.matured else None for day in days]),
        Series("so far", starts, [None if day.matured else day.precision for day in days], "dashed"),
    ]
    known = any(day.precision is not None for day in days)
    return line_chart(series, "", "Alerts that were fraud", date, percent, size=_SIZE) if known else None


def drift(report: DriftReport) -> Markup | None:
    highest = sorted(report.feature_psi.items(), key=lambda item: -item[1])[:_DRAWN_FEATURES]
    return bar_chart(dict(highest), "Highest PSI by feature", "{:.3f}".format, _SIZE[0]) if highest else None


def score_histogram(rows: pa.Table) -> Markup:
    counts, _ = np.histogram(to_numpy(rows["score"]), _SCORE_BINS)
    labels = [f"{low:g} to {high:g}" for low, high in pairwise(_SCORE_BINS)]
    return bar_chart(dict(zip(labels, counts.tolist(), strict=True)), "Rows by score", width=_SIZE[0])


def alerts_over_time(rows: pa.Table) -> Markup:
    times = times_ms(rows)
    unit, step = ("a day", DAY_MS) if np.ptp(times) > 3 * DAY_MS else ("an hour", HOUR_MS)
    starts, step_of = np.unique(times // step * step, return_inverse=True)
    alerts = np.bincount(step_of, to_numpy(pc.not_equal(rows["decision"], "allow")))
    return _time_chart([Series("alerts", starts.tolist(), alerts.tolist())], f"Alerts {unit}", size=_SIZE)


def _time_chart(series: Sequence[Series], title: str, size: tuple[int, int]) -> Markup:
    """Draws series over time, with dates on the axis, or times of day if they span three days or less."""
    times = [time for each in series for time in each.x]
    if max(times) - min(times) > 3 * DAY_MS:
        return line_chart(series, "", title, date, size=size)
    unit, spec = (HOUR_MS, "%a %H:%M") if max(times) - min(times) > 6 * HOUR_MS else (MINUTE_MS, "%H:%M:%S")
    scaled = [Series(each.name, [time / unit for time in each.x], each.y, each.style) for each in series]
    return line_chart(scaled, "", title, lambda time: to_datetime(round(time * unit)).strftime(spec), size=size)
