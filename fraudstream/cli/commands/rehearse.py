"""The rehearse command."""

from pathlib import Path
from typing import Annotated

import typer

from fraudstream.cli.context import load_settings
from fraudstream.cli.file_options import ReadsFiles, read_stream
from fraudstream.cli.outputs import require_safe_outputs
from fraudstream.cli.terminal import AsJson, LabelDelay, progress, show
from fraudstream_schemas.time import DAY_MS, to_date

app = typer.Typer()

_POLICIES = "never, monthly, psi, daily or auto, each with or without +online; separated by commas."


@app.command(cls=ReadsFiles)
def rehearse(
    file: Annotated[Path | None, typer.Argument(help="A labelled file. Without one, the simulator.")] = None,
    scenario: Annotated[str, typer.Option(help="A name, such as steady or holiday, or a TOML file.")] = "new-fraud",
    policies: Annotated[str, typer.Option("--policies", "--policy", help=_POLICIES)] = "never,psi,auto",
    seed: Annotated[int | None, typer.Option(min=0, help="Another draw of the same scenario.")] = None,
    live_from: Annotated[str | None, typer.Option(help="The first model's date, or a share like 40%.")] = None,
    label_delay: LabelDelay = None,
    report: Annotated[Path | None, typer.Option(help="An HTML page to write, with timelines.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run retraining policies side by side on one stream, and compare what each loses."""
    from dataclasses import replace

    from fraudstream.evaluation import rehearsal
    from fraudstream.evaluation.reports.rehearsal import event_log, write_rehearsal
    from fraudstream_producer.simulator.scenarios import SCENARIOS, scenario_named

    settings, plan = load_settings(label_delay=label_delay), scenario_named(scenario)
    scenario_file = None if scenario in SCENARIOS else Path(scenario)
    require_safe_outputs({"--report": report}, [file, scenario_file], settings)
    names = list(dict.fromkeys(name.strip() for name in policies.split(",")))
    stream = read_stream(file) if file else None
    if stream and scenario in SCENARIOS:
        plan = plan.fitted_to(stream.span_ms // DAY_MS + 1)
    data = rehearsal.RehearsalData.of(plan if seed is None else plan.model_copy(update={"seed": seed}), stream)
    if live_from:
        data = replace(data, start_ms=data.stream.parse_time(live_from))

    rows, shared = len(data.stream), data.stream.rows_before(data.start_ms)
    with progress("Rehearsal", shared + len(names) * (rows - shared)) as advance:
        results = rehearsal.rehearse(data, settings, names, advance)
    figures = {name: result.figures() for name, result in results.items()}
    summary = {
        "scenario": data.name,
        "transactions": rows,
        "live_from": to_date(data.start_ms),
        "onset": data.onset_ms and to_date(data.onset_ms),
        "report": report and str(report),
    }
    if as_json:
        show(summary | {"policies": figures, "events": {name: event_log(each) for name, each in results.items()}}, True)
    else:
        # A column for each policy, which fits a terminal where a column for each measure would not.
        measures = {
            measure.replace("_", " "): {name: figures[name][measure] for name in names} for measure in figures[names[0]]
        }
        show(summary | {"measure": measures, "events": event_log(results[names[-1]])}, False)
    if report:
        write_rehearsal(report, data, results)
