"""The demo's view in the terminal."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from fraudstream.cli.terminal import stderr
from fraudstream.evaluation.policy_metrics import first_alarms
from fraudstream.operations.demo.runner import DemoState
from fraudstream_schemas.drift import DriftReport

_STATUS_STYLES = {"stable": "green", "watching": "yellow", "alarm": "bold red"}


@contextmanager
def live_view(state: DemoState) -> Iterator[None]:
    """Where there is no terminal to redraw, the last view is printed at the end."""
    with Live(_View(state), console=stderr, refresh_per_second=4):
        yield


class _View:
    def __init__(self, state: DemoState) -> None:
        self._state = state
        self._samples = deque([(time.monotonic(), 0)], maxlen=12)

    def __rich__(self) -> RenderableType:
        state = self._state
        self._samples.append((time.monotonic(), state.decisions))
        (then, earlier), (now, _) = self._samples[0], self._samples[-1]
        figures = Table.grid(padding=(0, 2))
        figures.add_column(style="bold")
        figures.add_row("Servers", "  ".join(state.addresses.values()) or "none")
        figures.add_row("Event time", str(state.latest.event_time)[:16] if state.latest else "-")
        figures.add_row("Decisions", f"{state.decisions:,} of {state.total:,}")
        figures.add_row("Rate", f"{(state.decisions - earlier) / max(now - then, 1e-3):,.0f} a second")
        figures.add_row("Alerts", f"{state.alerts:,} ({state.alerts / max(1, state.decisions):.2%})")
        figures.add_row("Drift", _drift(state.drift[-1]) if state.drift else "-")
        for alarm in first_alarms(state.drift)[-2:]:
            diagnosis = Text(f"{alarm.window_end:%Y-%m-%d} {alarm.kind}: ", _STATUS_STYLES["alarm"])
            figures.add_row("Diagnosis", diagnosis.append(f"{alarm.detail}; {alarm.response}", "not bold default"))
        figures.add_row("Model", state.latest.model if state.latest else "-")
        for entry in state.models[-3:]:
            verdict = "promoted" if entry.promoted else "refused"
            figures.add_row("", Text(f"{entry.trained_at:%Y-%m-%d} {verdict} ({entry.trigger}): {entry.why}", "cyan"))

        alerts = Table("Card", "Amount", "Score", box=None, header_style="bold", expand=True)
        alerts.add_column("Why", ratio=1, no_wrap=True)
        for alert in reversed(state.latest_alerts):
            why = "; ".join(reason.text for reason in alert.reasons)
            alerts.add_row(
                Text(alert.card_id or "-"),
                f"{alert.transaction.amount:,.2f}",
                f"{alert.score:.2f}",
                Text(why),
            )
        body = Group(figures, ProgressBar(state.total, state.decisions), "", alerts)
        return Panel(body, title=Text(f"fraudstream: {state.stage}"), title_align="left", border_style="blue")


def _drift(report: DriftReport) -> Text:
    words = Text(report.kind or report.status, _STATUS_STYLES.get(report.status, ""))
    if report.score_psi is not None:
        words.append(f"  PSI of the score {report.score_psi:.3f}", "default")
    if report.feature_psi:
        name = max(report.feature_psi, key=report.feature_psi.__getitem__)
        words.append(f"  highest {name} {report.feature_psi[name]:.3f}", "default")
    return words
