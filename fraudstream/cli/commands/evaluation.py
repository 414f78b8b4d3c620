"""The backtest command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fraudstream.cli.context import card_tokens, load_settings
from fraudstream.cli.file_options import ReadsFiles, read_stream
from fraudstream.cli.model_options import Cascade, ModelName, training_flags
from fraudstream.cli.outputs import require_safe_outputs
from fraudstream.cli.tables import format_value
from fraudstream.cli.terminal import AsJson, File, LabelDelay, Out, progress, show

app = typer.Typer()


@app.command(cls=ReadsFiles)
def backtest(
    file: File,
    test_from: Annotated[str, typer.Option(help="A date, or a share of the rows such as 80%.")],
    out: Out,
    test_until: Annotated[str | None, typer.Option(help="Where the test ends, exclusive.")] = None,
    train_from: Annotated[str | None, typer.Option(help="The first model learns nothing earlier.")] = None,
    label_delay: LabelDelay = None,
    retrain: Annotated[str | None, typer.Option(help="never, monthly, psi, daily or auto.")] = None,
    model: ModelName = None,
    cascade: Cascade = None,
    report: Annotated[Path | None, typer.Option(help="Also write a self-contained HTML page.")] = None,
    top_cards: Annotated[int, typer.Option(min=1, help="The k of card precision: cards checked a day.")] = 100,
    as_json: AsJson = False,
) -> None:
    """Run the live loop over a labelled file, in process, and measure its decisions."""
    from fraudstream.evaluation import backtest as evaluation
    from fraudstream.evaluation.reports.backtest import figures, write_report
    from fraudstream.offline.output import DECISIONS, decision_rows, open_writer

    training = training_flags(model=model, cascade=cascade)
    settings = load_settings(label_delay=label_delay, retrain=retrain and {"policy": retrain}, training=training)
    require_safe_outputs({"--out": out, "--report": report}, [file], settings)
    stream = read_stream(file)
    until_ms, train_from_ms = (stream.parse_time(each) if each else None for each in (test_until, train_from))
    period = evaluation.Period(stream.parse_time(test_from), until_ms, train_from_ms)
    evaluation.require_frauds(stream, period)
    rows = len(stream) if until_ms is None else stream.rows_before(until_ms)
    tokens = card_tokens(settings)
    with open_writer(out, DECISIONS) as writer, progress("Backtest", rows) as advance:
        run = evaluation.backtest(
            stream, settings, period, advance, lambda scored, _: writer.write_batch(decision_rows(scored, tokens))
        )
    result = figures(run, top_cards) | {"out": str(out)}
    if report:
        write_report(report, file.name, run, result)
    show(result if as_json else _with_intervals_as_table(result), as_json)


def _with_intervals_as_table(result: dict[str, Any]) -> dict[str, Any]:
    measures = {
        name.replace("_", " "): {"value": result[name], "95% interval": " to ".join(map(format_value, interval))}
        for name, interval in result["intervals"].items()
    }
    rest = {name: value for name, value in result.items() if name not in (*result["intervals"], "intervals")}
    return {"measure": measures} | rest | {"importance": dict(list(result["importance"].items())[:5])}
