"""A rehearsal as a page of timelines."""

from collections.abc import Callable, Mapping
from pathlib import Path

from markupsafe import Markup

from fraudstream.evaluation.policy_metrics import PolicyResult
from fraudstream.evaluation.rehearsal import RehearsalData
from fraudstream.evaluation.reports import charts
from fraudstream.evaluation.reports.pages import write_page
from fraudstream_schemas.columns import Array
from fraudstream_schemas.time import to_ms

Results = Mapping[str, PolicyResult]

_MAX_MARKS = 8


def write_rehearsal(path: Path, staging: RehearsalData, results: Results) -> None:
    onset = _onset(staging)
    panels = [
        _chart(results, "Money lost to fraud so far", lambda each: each.daily(each.lost).cumsum(), onset),
        _chart(
            results,
            "False alerts a day",
            lambda each: each.daily(each.outcomes.alerted & ~each.outcomes.is_fraud),
            onset,
        ),
    ]
    write_page(
        path,
        "rehearsal.html",
        staging=staging,
        figures={policy: result.figures() for policy, result in results.items()},
        timeline=timeline_chart(staging, results),
        panels=panels,
        stories={policy: event_log(result) for policy, result in results.items()},
    )


def timeline_chart(staging: RehearsalData, results: Results) -> Markup:
    """Detection under each policy, marked with the alarms of the last."""
    alarms = [(to_ms(report.window_end), f"alarm: {report.kind}") for report in [*results.values()][-1].alarms()]
    marks = _onset(staging) + alarms[:_MAX_MARKS]
    title = "Frauds stopped, over the 7 days before"
    return _chart(results, title, PolicyResult.recall, marks, charts.percent, (900, 320))


def event_log(result: PolicyResult) -> list[dict[str, str]]:
    """Alarms, models and rollbacks in order of time."""
    events = [
        (each.window_end, f"alarm: {each.kind}", f"{each.detail}. Response: {each.response}")
        for each in result.alarms()
    ]
    events += [(each.window_end, "rollback", each.response) for each in result.rollbacks()]
    events += [
        (each.trained_at, "promoted" if each.promoted else "refused", f"{each.trigger}: {each.why}")
        for each in result.models
    ]
    events.sort(key=lambda event: event[0])
    return [{"day": f"{time:%Y-%m-%d}", "event": event, "why": why} for time, event, why in events]


def _onset(staging: RehearsalData) -> list[tuple[int, str]]:
    return [(staging.onset_ms, "onset")] if staging.onset_ms and staging.onset_ms >= staging.start_ms else []


def _chart(
    results: Results,
    title: str,
    values: Callable[[PolicyResult], Array],
    marks: list[tuple[int, str]],
    label: charts.Label = charts.number,
    size: tuple[int, int] = (560, 280),
) -> Markup:
    series = [charts.Series(policy, each.days.tolist(), values(each).tolist()) for policy, each in results.items()]
    return charts.line_chart(series, "", title, charts.date, label, marks, size)
