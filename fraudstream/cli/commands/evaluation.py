"""Commands that measure models on a labelled file: backtest, rehearse and compare."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from fraudstream.cli.context import card_tokens, data_dir, load_settings
from fraudstream.cli.file_options import ReadsFiles, read_stream
from fraudstream.cli.model_options import (
    IMBALANCE_HELP,
    MODEL_HELP,
    Cascade,
    Discover,
    Entities,
    Exclude,
    Grids,
    ModelName,
    Rfecv,
    entity_flags,
    training_flags,
)
from fraudstream.cli.outputs import require_safe_outputs
from fraudstream.cli.tables import format_value, table
from fraudstream.cli.terminal import AsJson, File, LabelDelay, Out, progress, show, stderr, stdout
from fraudstream_schemas.errors import BadSetting
from fraudstream_schemas.time import DAY_MS, to_date

app = typer.Typer()

_SEVERAL = " Repeat it or use commas for several, or say all."
SplitBy = Annotated[Literal["time", "stratified"], typer.Option(help="Test on the last fifth, or on a random one.")]
_POLICIES = "never, monthly, psi, daily or auto, each with or without +online; separated by commas."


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
    entity: Entities = None,
    exclude: Exclude = None,
    discover: Discover = None,
    report: Annotated[Path | None, typer.Option(help="Also write a self-contained HTML page.")] = None,
    top_cards: Annotated[int, typer.Option(min=1, help="The k of card precision: cards checked a day.")] = 100,
    as_json: AsJson = False,
) -> None:
    """Run the live loop over a labelled file, in process, and measure its decisions."""
    from fraudstream.evaluation import backtest as evaluation
    from fraudstream.evaluation.reports.backtest import figures, write_report
    from fraudstream.offline.output import DECISIONS, decision_rows, open_writer

    training = training_flags(model=model, cascade=cascade, exclude=exclude, discover=discover)
    policy = retrain and {"policy": retrain}
    settings = load_settings(label_delay=label_delay, retrain=policy, training=training, entities=entity_flags(entity))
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


@app.command(cls=ReadsFiles)
def rehearse(
    file: Annotated[Path | None, typer.Argument(help="A labelled file. Without one, the simulator.")] = None,
    scenario: Annotated[str, typer.Option(help="A name, such as steady or holiday, or a TOML file.")] = "new-fraud",
    policies: Annotated[str, typer.Option("--policies", "--policy", help=_POLICIES)] = "never,psi,auto",
    seed: Annotated[int | None, typer.Option(min=0, help="Another draw of the same scenario.")] = None,
    live_from: Annotated[str | None, typer.Option(help="The first model's date, or a share like 40%.")] = None,
    label_delay: LabelDelay = None,
    entity: Entities = None,
    exclude: Exclude = None,
    discover: Discover = None,
    report: Annotated[Path | None, typer.Option(help="An HTML page to write, with timelines.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run retraining policies side by side on one stream, and compare what each loses."""
    from fraudstream.evaluation import rehearsal
    from fraudstream.evaluation.reports.rehearsal import event_log, write_rehearsal
    from fraudstream_producer.simulator.scenarios import SCENARIOS, scenario_named

    training, plan = training_flags(exclude=exclude, discover=discover), scenario_named(scenario)
    settings = load_settings(label_delay=label_delay, training=training, entities=entity_flags(entity))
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


@app.command(cls=ReadsFiles)
def compare(
    file: File,
    model: Annotated[list[str] | None, typer.Option(metavar="NAME", help=MODEL_HELP + _SEVERAL)] = None,
    imbalance: Annotated[list[str] | None, typer.Option(metavar="WAY", help=IMBALANCE_HELP + _SEVERAL)] = None,
    split: SplitBy = "time",
    repeats: Annotated[int, typer.Option(min=1, help="How many stratified splits to average.")] = 1,
    rfecv: Rfecv = None,
    grids: Grids = None,
    cascade: Cascade = None,
    entity: Entities = None,
    exclude: Exclude = None,
    discover: Discover = None,
    report: Annotated[Path, typer.Option(help="The HTML page to write.")] = Path("comparison.html"),
    resume: Annotated[bool, typer.Option(help="Keep what an earlier run on the same rows has finished.")] = True,
    label_delay: LabelDelay = None,
    as_json: AsJson = False,
) -> None:
    """Train every model on a labelled file, and rank them on rows that they have not seen."""
    from fraudstream.evaluation.comparison import ranking
    from fraudstream.evaluation.comparison.splits import FeatureTable
    from fraudstream.evaluation.reports.comparison import figures, write_report
    from fraudstream_core.mapping.layouts import LABEL_LEAKAGE
    from fraudstream_retrainer.training.choices import IMBALANCES, MODELS

    if repeats > 1 and split == "time":
        raise BadSetting("There is only one split by time, so --repeats needs --split stratified")
    flags = training_flags(rfecv=rfecv, grids=grids, cascade=cascade, exclude=exclude, discover=discover)
    settings = load_settings(label_delay=label_delay, training=flags, entities=entity_flags(entity))
    require_safe_outputs({"--report": report}, [file], settings)
    candidates = [
        load_settings(training=flags | training_flags(model=name, imbalance=way)).training
        for name in _names(model or ["all"], MODELS)
        for way in _names(imbalance or [], IMBALANCES) or (None,)
    ]
    stream = read_stream(file)
    with data_dir(settings).staging_folder() as staging:
        with progress("Features", len(stream)) as advance:
            featured = FeatureTable(stream, settings, staging, advance)
        splits = [featured.by_time()] if split == "time" else featured.stratified(repeats)
        with progress("Models", len(candidates) * repeats) as advance:
            folder = settings.home / "comparisons"
            comparison = ranking.compare(splits, candidates, folder, resume, advance)
    result: dict[str, Any] = figures(comparison, stream.left_out) | {"report": str(report)}
    leaks = [f"Left out {name}: {why}." for name, why in result["left_out"].items() if why.startswith(LABEL_LEAKAGE)]
    for line in (*leaks, *result["warnings"]):
        stderr.print(format_value(line), soft_wrap=True)
    write_report(report, file.name, comparison, result)
    if as_json:
        show(result, as_json)
    else:
        _print_ranking(result)


def _names(given: list[str], every: tuple[str, ...]) -> list[str]:
    """Returns the names in an option that may be repeated, hold commas, or say `all`."""
    names = [name.strip() for each in given for name in each.split(",")]
    return list(every if "all" in names else dict.fromkeys(names))


def _print_ranking(result: dict[str, Any]) -> None:
    rows = (
        {
            "model": row["model"] + " *" * row["sampled"],
            "imbalance": row["imbalance"],
            "AUC PR": f"{row['average_precision']:.3f}",
            "95% interval": "-".join(f"{end:.2f}" for end in row["intervals"]["average_precision"]),
            "AUC ROC": f"{row['auc_roc']:.3f}",
            "F1": f"{row['f1']:.2f}",
            "train s": f"{row['training_seconds']:.0f}",
            "ms 1 row": f"{row['latency_ms_1_row']:.2f}",
            "ms 1,000": f"{row['latency_ms_1000_rows']:.1f}",
        }
        for row in result["results"]
    )
    stdout.print(table(list(rows), stdout.width))
    for row in result["results"]:
        if row["notes"]:
            stdout.print(f"{'* ' * row['sampled']}{row['model']}: {'; '.join(row['notes'])}.", soft_wrap=True)
    stdout.print("\nChosen on the validation rows, and then tested:")
    for name in ("chosen", "failures"):
        if result[name]:
            stdout.print(table(result[name], stdout.width))
    stdout.print(f"The report is {format_value(result['report'])}.")
    stdout.print("`fraudstream train FILE --model NAME --promote` puts a model live.")
