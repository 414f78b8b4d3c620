"""What the demo prints: a live view while it runs, and a summary at the end."""

import time
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from rich.console import Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from fraudstream.cli.tables import format_value, labelled, table
from fraudstream.cli.terminal import stderr, stdout
from fraudstream.evaluation.policy_metrics import first_alarms
from fraudstream.operations.demo.state import DemoState
from fraudstream_retrainer.deployment.registry import ModelRecord
from fraudstream_schemas.drift import DriftReport
from fraudstream_schemas.events import Alert
from fraudstream_schemas.time import to_datetime

_STATUS_STYLES = {"stable": "green", "watching": "yellow", "alarm": "bold red"}
_PHASES = {"before": "Before the new fraud", "during": "Until retraining", "after": "After retraining"}


def live_view(state: DemoState) -> AbstractContextManager[Any]:
    """Redraws a panel on a terminal. Anywhere else, it prints each stage and the first alert as they come."""
    if stderr.is_terminal:
        return Live(LivePanel(state), console=stderr, refresh_per_second=4)
    state.on_stage = stderr.print
    state.on_first_alert = lambda alert: stderr.print(
        "First alert: card {}, amount {}, score {}: {}".format(*_alert_cells(alert))
    )
    return nullcontext()


class LivePanel:
    """Draws the state in a panel that fits 24 lines. What is too long for its line is cut."""

    def __init__(self, state: DemoState) -> None:
        self._state = state
        self._decision_counts = deque([(time.monotonic(), 0)], maxlen=12)

    def __rich__(self) -> RenderableType:
        state, latest = self._state, self._state.latest_decision
        self._decision_counts.append((time.monotonic(), state.decisions))
        (then, earlier), (now, _) = self._decision_counts[0], self._decision_counts[-1]
        rate = (state.decisions - earlier) / max(now - then, 1e-3)
        figures = Table.grid(Column(style="bold", width=10), Column(ratio=1, no_wrap=True), padding=(0, 2), expand=True)
        figures.add_row("Servers", "  ".join(state.addresses.values()) or "-")
        figures.add_row("Event time", str(latest.event_time)[:16] if latest else "-")
        figures.add_row("Decisions", f"{state.decisions:,} of {state.transactions:,}, at {rate:,.0f} a second")
        figures.add_row("Alerts", f"{state.alerts:,} ({state.alerts / max(1, state.decisions):.2%})")
        for report in state.drift[-1:]:
            figures.add_row("Drift", Text(report.kind or report.status, _STATUS_STYLES.get(report.status, "")))
            figures.add_row("PSI", _psi(report))
        for alarm in first_alarms(state.drift)[-2:]:
            figures.add_row("Diagnosis", format_value(f"{alarm.window_end:%Y-%m-%d} {alarm.kind}: {alarm.detail}"))
        figures.add_row("Model", latest.model if latest else "-")
        for model in state.models[-3:]:
            figures.add_row("", Text(f"{model.trained_at:%Y-%m-%d} {_retraining(model)}", "cyan"))
        why = Column("Why", ratio=1, no_wrap=True)
        alerts = Table("Card", "Amount", "Score", why, box=None, pad_edge=False, expand=True)
        for alert in reversed(state.latest_alerts):
            alerts.add_row(*_alert_cells(alert))
        body = Group(figures, ProgressBar(state.transactions, state.decisions), "", alerts)
        return Panel(body, title=Text(f"fraudstream: {state.stage}"), title_align="left", border_style="blue")


def print_summary(summary: dict[str, Any], onset_ms: int | None) -> None:
    """Prints the totals, the events in the order of event time, and how well fraud was caught in each phase."""
    where = "over Kafka and Redis" if summary["bus"] == "kafka" else "in process"
    kind = "transactions" if onset_ms is None else "simulated transactions"
    stdout.print(f"\nDecided {summary['decisions']:,} {kind} {where}.\n")
    events = [] if onset_ms is None else [(to_datetime(onset_ms), "A new kind of fraud begins")]
    events += [
        (each["day"], "Drift alarm ({diagnosis}): {detail}. Response: {response}".format(**each))
        for each in summary["diagnoses"]
    ]
    events += [(model.trained_at, _retraining(model)) for model in summary["models"]]
    if events:
        events.sort(key=lambda event: event[0])
        stdout.print(labelled((f"{day:%Y-%m-%d}", format_value(words)) for day, words in events), "")
    periods = {_PHASES[name]: measures for name, measures in summary.get("phases", {}).items()} | {"All": summary}
    rows = [
        {"period": period, "frauds": measures["frauds"], "alerts": measures["alerts"]}
        | {
            name: None if measures[name] is None else f"{measures[name]:.2f}"
            for name in ("recall", "precision", "average_precision")
        }
        for period, measures in periods.items()
    ]
    stdout.print(table(rows, stdout.width))


def _alert_cells(alert: Alert) -> tuple[str, ...]:
    reasons = "; ".join(reason.text for reason in alert.reasons)
    return format_value(alert.card_id), f"{alert.transaction.amount:,.2f}", f"{alert.score:.2f}", format_value(reasons)


def _retraining(model: ModelRecord) -> str:
    return f"Retrained ({model.trigger}), {'promoted' if model.promoted else 'refused'} {model.version}"


def _psi(report: DriftReport) -> str:
    """Returns the population stability index of the score, and of the input that has moved most."""
    highest = sorted(report.feature_psi.items(), key=lambda item: item[1])[-1:]
    indices = [("score", report.score_psi), *highest]
    return format_value([f"{name} {psi:.3f}" for name, psi in indices if psi is not None])
