"""Commands that need Kafka: sandbox, run and replay."""

from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fraudstream.cli.context import connect, load_settings
from fraudstream.cli.file_options import ReadsFiles, read_stream
from fraudstream.cli.logs import log_as_json
from fraudstream.cli.terminal import AsJson, LabelDelay, progress, show, stderr, stop_on_signal
from fraudstream_schemas.errors import BadSetting, Unreachable

app = typer.Typer()


class Role(StrEnum):
    aggregator = "aggregator"
    scorer = "scorer"
    retrainer = "retrainer"
    console = "console"


@app.command()
def sandbox(
    kafka_port: Annotated[int | None, typer.Option(min=1, max=65535, help="By default a free one.")] = None,
    redis_port: Annotated[int | None, typer.Option(min=1, max=65535, help="By default a free one.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run local Kafka and Redis, with the topics made, until interrupted."""
    from fraudstream.sandbox import servers

    with servers.sandbox(kafka_port, redis_port) as running:
        addresses = running.addresses
        connect(load_settings().on_sandbox(**addresses), make_topics=True)
        stop = stop_on_signal()
        show(addresses, as_json, "export FRAUDSTREAM_KAFKA={kafka} FRAUDSTREAM_REDIS={redis}".format(**addresses))
        stderr.print("Kafka and Redis are ready. Ctrl-C stops them and deletes their data.")
        while not stop.wait(0.5):
            for server in (running.kafka, running.redis):
                if not server.child.running:
                    raise Unreachable(f"{server.name} has stopped: {server.child.log_tail()}")


@app.command()
def run(
    roles: Annotated[list[Role], typer.Argument(help="Named together, aggregator and scorer are fused.")],
    skip_gap: Annotated[bool, typer.Option("--skip-gap", help="Go on past records that Kafka deleted.")] = False,
    metrics: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Serve /metrics and /health.")] = None,
    log_json: Annotated[bool, typer.Option("--log-json", help="Log one JSON object a line.")] = False,
) -> None:
    """Run roles until interrupted."""
    if log_json:
        log_as_json()
    stop = stop_on_signal()
    from fraudstream.run.roles import run_roles

    run_roles(load_settings(), set(roles), stop, skip_gap, metrics)


@app.command(cls=ReadsFiles)
def replay(
    file: Annotated[Path | None, typer.Argument(help="Transactions as CSV, Parquet or JSON Lines.")] = None,
    scenario: Annotated[str | None, typer.Option(help="A simulated stream, instead of a file.")] = None,
    rate: Annotated[float | None, typer.Option(min=0.001, help="Transactions a second.")] = None,
    speed: Annotated[float | None, typer.Option(min=0.001, help="A multiple of real time.")] = None,
    warm: Annotated[bool, typer.Option("--warm", help="Only fill the windows, with no decisions.")] = False,
    label_delay: LabelDelay = None,
    as_json: AsJson = False,
) -> None:
    """Send transactions to Kafka, and their labels after the delay."""
    from fraudstream.offline.driver import settings_for_stream
    from fraudstream.operations.warm import require_fit_to_send
    from fraudstream_aggregator.recovery.backfill import Backfill
    from fraudstream_producer.pacing import Pace
    from fraudstream_producer.service import Replay
    from fraudstream_producer.simulator.scenarios import scenario_named, simulate

    if (file is None) == (scenario is None):
        raise BadSetting("Give either a FILE or --scenario NAME")
    if rate and speed:
        raise BadSetting("Give either --rate or --speed")
    stream = read_stream(file) if file else simulate(scenario_named(scenario or ""))
    settings = settings_for_stream(stream, load_settings(label_delay=label_delay))
    kafka = connect(settings, make_topics=True)
    if file:
        require_fit_to_send(kafka, stream, windows_only=warm)
    decide_from_ms = int(stream.times[-1]) + 1 if warm else 0
    with progress("Replaying", len(stream)) as advance:
        replay = Replay(kafka, Backfill, Pace(rate, speed), 0, decide_from_ms, advance)
        sent = replay.run(stream, settings.label_delay.ms)
    show(asdict(sent) | {"set_aside": stream.skipped.count}, as_json)
