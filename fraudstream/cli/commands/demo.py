"""The demo command."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from fraudstream.cli.file_options import ReadsFiles, read_stream
from fraudstream.cli.terminal import AsJson, show, stderr, stop_on_signal
from fraudstream_schemas.errors import Unreachable

app = typer.Typer()

# Slow enough to watch the simulated drift unfold.
_SIMULATED_RATE = 10_000


@app.command(cls=ReadsFiles)
def demo(
    file: Annotated[Path | None, typer.Argument(help="A labelled file. Without one, simulated drift.")] = None,
    rate: Annotated[float | None, typer.Option(min=0.001, help="Transactions a second.")] = None,
    keep: Annotated[bool, typer.Option("--keep", help="Keep the servers up at the end, until Ctrl-C.")] = False,
    console: Annotated[bool, typer.Option("--console", help="Keep it open in the console, with a link.")] = False,
    as_json: AsJson = False,
) -> None:
    """Run the whole system on local servers: train, warm the windows, and replay."""
    from fraudstream.cli.demo_view import live_view
    from fraudstream.operations.demo.runner import Demo
    from fraudstream.settings import load_settings
    from fraudstream_producer.simulator.scenarios import scenario_named, simulate
    from fraudstream_schemas.time import day_start

    settings, scenario = load_settings(), scenario_named("new-fraud")
    pages = None
    if console:
        from fraudstream.operations.demo.console import DemoConsole

        pages = DemoConsole(settings)
    stream = read_stream(file) if file else simulate(scenario)
    start_ms = stream.time_at_share(0.8) if file else day_start(stream.time_at_share(0.5))
    run = Demo(stream, settings, start_ms, rate or (None if file else _SIMULATED_RATE))
    with ExitStack() as stack:
        with live_view(run.state):
            summary = run.run(stack, None if file else scenario.onset_ms)
        show(summary, as_json)
        if pages:
            if not run.state.addresses:
                raise Unreachable("The console needs Kafka and Redis, which could not be started here")
            stderr.print(pages.open(run.settings, stack), soft_wrap=True)
        if (keep or console) and run.state.addresses:
            stderr.print("Kafka is at {kafka} and Redis at {redis}, until Ctrl-C.".format(**run.state.addresses))
            stop_on_signal().wait()
