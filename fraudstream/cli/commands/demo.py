"""The demo command."""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from fraudstream.cli.context import load_settings
from fraudstream.cli.file_options import ReadsFiles, read_stream
from fraudstream.cli.terminal import AsJson, show, stderr, stop_on_signal
from fraudstream.operations.demo.kernels import compile_in_background
from fraudstream_schemas.errors import Unreachable
from fraudstream_schemas.time import DAY_MS

app = typer.Typer()

# The simulated demo replays ten days before the new fraud and thirty after.
_DAYS_BEFORE, _DAYS_AFTER = 10, 30
# It trains on a small sample and looks for no entities, so that its first alert comes soon.
_QUICK_TRAINING = {"max_genuine_rows": 30_000, "discover": False}


@app.command(cls=ReadsFiles)
def demo(
    context: typer.Context,
    file: Annotated[Path | None, typer.Argument(help="A labelled file. Without one, simulated drift.")] = None,
    rate: Annotated[float | None, typer.Option(min=0.001, help="Transactions a second.")] = None,
    keep: Annotated[bool, typer.Option("--keep", help="Keep the servers up at the end, until Ctrl-C.")] = False,
    console: Annotated[bool, typer.Option("--console", help="Keep it open in the console, with a link.")] = False,
    as_json: AsJson = False,
) -> None:
    """Run the whole system on local servers: train, warm the windows, and replay."""
    started_at, compiler = time.monotonic(), context.with_resource(compile_in_background())
    from fraudstream.cli.demo_view import live_view, print_summary
    from fraudstream.offline.driver import settings_for_stream
    from fraudstream.operations.demo.runner import Demo
    from fraudstream_producer.simulator.scenarios import scenario_named, simulate
    from fraudstream_producer.stream import Stream

    settings = load_settings()
    if console:
        # A missing extra or a port in use is reported before the demo runs.
        from fraudstream.operations.demo.console import console_address, open_console

        address = console_address(settings)
    if file:
        stream, onset_ms = read_stream(file), None
        start_ms = stream.time_at_share(0.8)
    else:
        scenario = scenario_named("new-fraud")
        simulated, onset_ms = simulate(scenario), scenario.onset_ms or 0
        stream = Stream.of(scenario.name, simulated.whole()[: simulated.rows_before(onset_ms + _DAYS_AFTER * DAY_MS)])
        start_ms = onset_ms - _DAYS_BEFORE * DAY_MS
        unset = _QUICK_TRAINING.keys() - settings.training.model_fields_set
        settings = load_settings(training={name: _QUICK_TRAINING[name] for name in unset})
    settings = settings_for_stream(stream, settings)
    run = Demo(stream, settings, start_ms, rate, search=file is not None)
    with ExitStack() as stack:
        with live_view(state := run.state):
            summary = state.summary(run.run(stack, compiler.wait), onset_ms, settings.label_delay.ms)
            state.enter("Done")
        if as_json:
            show(summary, as_json)
        else:
            print_summary(summary, onset_ms)
        first = f"The first alert came after {state.first_alert_at - started_at:.0f} s. " if state.alerts else ""
        stderr.print(f"\n{first}The demo took {time.monotonic() - started_at:.0f} s.")
        if console:
            if not state.addresses:
                raise Unreachable("The console needs Kafka and Redis, which could not be started here")
            stderr.print(open_console(run.detector, address), soft_wrap=True)
        if (keep or console) and state.addresses:
            stderr.print("Kafka is at {kafka} and Redis at {redis}, until Ctrl-C.".format(**state.addresses))
            stop_on_signal().wait()
