"""The compare command."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from fraudstream.cli.context import data_dir, load_settings
from fraudstream.cli.file_options import ReadsFiles, read_stream
from fraudstream.cli.model_options import IMBALANCE_HELP, MODEL_HELP, Cascade, Grids, Rfecv, training_flags
from fraudstream.cli.outputs import require_safe_outputs
from fraudstream.cli.tables import format_value, table
from fraudstream.cli.terminal import AsJson, File, LabelDelay, progress, show, stderr, stdout
from fraudstream_schemas.errors import BadSetting

app = typer.Typer()

_SEVERAL = " Repeat it or use commas for several, or say all."
SplitBy = Annotated[Literal["time", "stratified"], typer.Option(help="Test on the last fifth, or on a random one.")]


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
    report: Annotated[Path, typer.Option(help="The HTML page to write.")] = Path("comparison.html"),
    resume: Annotated[bool, typer.Option(help="Keep what an earlier run on the same rows has finished.")] = True,
    label_delay: LabelDelay = None,
    as_json: AsJson = False,
) -> None:
    """Train every model on a labelled file, and rank them on rows that they have not seen."""
    from fraudstream.evaluation.comparison import ranking
    from fraudstream.evaluation.comparison.splits import FeatureTable
    from fraudstream.evaluation.reports.comparison import figures, write_report
    from fraudstream.offline.driver import settings_for_stream
    from fraudstream_core.mapping.layouts import LABEL_LEAKAGE
    from fraudstream_retrainer.training.choices import IMBALANCES, MODELS

    if repeats > 1 and split == "time":
        raise BadSetting("There is only one split by time, so --repeats needs --split stratified")
    settings = load_settings(label_delay=label_delay)
    require_safe_outputs({"--report": report}, [file], settings)
    flags = training_flags(rfecv=rfecv, grids=grids, cascade=cascade)
    candidates = [
        load_settings(training=flags | training_flags(model=name, imbalance=way)).training
        for name in _names(model or ["all"], MODELS)
        for way in _names(imbalance or [], IMBALANCES) or (None,)
    ]
    stream = read_stream(file)
    settings = settings_for_stream(stream, settings)
    with data_dir(settings).staging_folder() as staging:
        with progress("Features", len(stream)) as advance:
            featured = FeatureTable(stream, settings, staging, advance)
        splits = [featured.by_time()] if split == "time" else featured.stratified(repeats)
        with progress("Models", len(candidates) * repeats) as advance:
            folder = settings.home / "comparisons"
            comparison = ranking.compare(featured.trainer, splits, candidates, folder, resume, advance)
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
