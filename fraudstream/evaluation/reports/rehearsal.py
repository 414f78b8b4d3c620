"""Reports a rehearsal as an HTML page of timelines."""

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

_MAX_MARKERS = 8


def write_rehearsal(path: Path, data: RehearsalData, results: Results) -> None:
    onset = _onset(data)
    panels = [
        _chart(results, "Money lost to fraud so far", lambda each: each.daily(each.lost).cumsum(), onset),
        _chart(results, "False alerts a day", lambda each: each.daily(each.false_alerts), onset),
    ]
    write_page(
        path,
        "rehearsal.html",
        data=data,
        figures={policy: result.figures() for policy, result in results.items()},
        timeline=timeline_chart(data, results),
        panels=panels,
        event_logs={policy: event_log(result) for policy, result in results.items()},
    )


def timeline_chart(data: RehearsalData, results: Results) -> Markup:
    """Draws each policy's recall over time, marked with the last policy's alarms."""
    alarms = [(to_ms(report.window_end), f"alarm: {report.kind}") for report in [*results.values()][-1].alarms()]
    markers = _onset(data) + alarms[:_MAX_MARKERS]
    title = "Frauds stopped, over the 7 days before"
    return _chart(results, title, PolicyResult.recall, markers, charts.percent, (900, 320))


def event_log(result: PolicyResult) -> list[dict[str, str]]:
    """Returns the alarms, new models and rollbacks in time order."""
    events = []
    for report in result.alarms():
        events.append((report.window_end, f"alarm: {report.kind}", f"{report.detail}. Response: {report.response}"))
    for report in result.rollbacks():
        events.append((report.window_end, "rollback", report.response))
    for model in result.models:
        events.append((model.trained_at, "promoted" if model.promoted else "refused", f"{model.trigger}: {model.why}"))
    events.sort(key=lambda event: event[0])
    return [{"day": f"{time:%Y-%m-%d}", "event": event, "why": why} for time, event, why in events]


def _onset(data: RehearsalData) -> list[tuple[int, str]]:
    return [(data.onset_ms, "onset")] if data.onset_ms and data.onset_ms >= data.start_ms else []


def _chart(
    results: Results,
    title: str,
    values: Callable[[PolicyResult], Array],
    markers: list[tuple[int, str]],
    label: charts.Formatter = charts.number,
    size: tuple[int, int] = (560, 280),
) -> Markup:
    series = [charts.Series(policy, each.days.tolist(), values(each).tolist()) for policy, each in results.items()]
    return charts.line_chart(series, "", title, charts.date, label, markers, size)
