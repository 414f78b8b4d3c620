"""Reports a rehearsal as an HTML page of timelines."""

from collections.abc import Callable, Mapping
from pathlib import Path

from markupsafe import Markup

from fraudstream.evaluation.policy_metrics import PolicyResult
from fraudstream.evaluation.rehearsal import RehearsalData
from fraudstream.evaluation.reports import charts
from fraudstream_schemas.columns import Array
from fraudstream_schemas.time import to_ms

Results = Mapping[str, PolicyResult]

_MAX_MARKERS = 8


def write_rehearsal(path: Path, data: RehearsalData, results: Results) -> None:
    lost = _series(results, lambda each: each.daily(each.lost).cumsum())
    false_alerts = _series(results, lambda each: each.daily(each.false_alerts))
    panels = [
        charts.line_chart(series, "", title, charts.date, markers=_onset(data))
        for title, series in (("Money lost to fraud so far", lost), ("False alerts a day", false_alerts))
    ]
    figures = {policy: result.figures() for policy, result in results.items()}
    logs = {policy: event_log(result) for policy, result in results.items()}
    timeline = timeline_chart(data, results)
    charts.write_page(path, "rehearsal.html", data=data, figures=figures, timeline=timeline, panels=panels, logs=logs)


def timeline_chart(data: RehearsalData, results: Results) -> Markup:
    """Draws each policy's recall over time, marked with the last policy's alarms."""
    alarms = [(to_ms(report.window_end), f"alarm: {report.kind}") for report in [*results.values()][-1].alarms()]
    markers = _onset(data) + alarms[:_MAX_MARKERS]
    title, series = "Frauds stopped, over the 7 days before", _series(results, PolicyResult.recall)
    return charts.line_chart(series, "", title, charts.date, charts.percent, markers, (900, 320))


def event_log(result: PolicyResult) -> list[dict[str, str]]:
    """Returns the alarms, new models and rollbacks in time order."""
    events = []
    for report in result.alarms():
        events.append((report.window_end, f"alarm: {report.kind}", f"{report.detail}. Response: {report.response}"))
    events += [(report.window_end, "rollback", report.response) for report in result.rollbacks()]
    for model in result.models:
        events.append((model.trained_at, "promoted" if model.promoted else "refused", f"{model.trigger}: {model.why}"))
    events.sort(key=lambda event: event[0])
    return [{"day": f"{time:%Y-%m-%d}", "event": event, "why": why} for time, event, why in events]


def _onset(data: RehearsalData) -> list[tuple[int, str]]:
    return [(data.onset_ms, "onset")] if data.onset_ms and data.onset_ms >= data.start_ms else []


def _series(results: Results, values: Callable[[PolicyResult], Array]) -> list[charts.Series]:
    return [charts.Series(policy, each.days.tolist(), values(each).tolist()) for policy, each in results.items()]
