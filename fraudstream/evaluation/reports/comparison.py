"""Reports a comparison of models, as figures for JSON and as an HTML page."""

from pathlib import Path
from typing import Any

from fraudstream.evaluation.comparison.ranking import Comparison
from fraudstream.evaluation.reports import charts
from fraudstream.evaluation.reports.charts import Series
from fraudstream_schemas.columns import ATTRIBUTE_PREFIX

_CURVES, _TOP_INPUTS = 4, 10


def figures(comparison: Comparison, left_out_by_reader: dict[str, str]) -> dict[str, Any]:
    assert comparison.profile
    return {
        "results": [{name: row[name] for name in row if name != "curve"} for row in comparison.results()],
        "chosen": comparison.chosen(),
        "failures": comparison.failures,
        "splits": comparison.splits,
        "left_out": left_out_by_reader | {_short(name): why for name, why in comparison.left_out.items()},
        "warnings": comparison.profile.leakage_warnings(),
    }


def write_report(path: Path, name: str, comparison: Comparison, result: dict[str, Any]) -> None:
    profile = comparison.profile
    assert profile
    rows = comparison.results()
    repeated = len({row["model"] for row in rows}) < len(rows)
    titled = {row["model"] + (f", {row['imbalance']}" if repeated else ""): row for row in rows}
    curves = [Series(title, *row["curve"]) for title, row in list(titled.items())[:_CURVES]]
    charts.write_page(
        path,
        "comparison.html",
        name=name,
        result=result,
        rows=titled,
        ranking=charts.bar_chart({title: row["average_precision"] for title, row in titled.items()}),
        curves=charts.line_chart(curves, "recall", "precision", charts.percent, charts.percent),
        importance={
            title: charts.bar_chart({_short(each): mean for each, mean in [*row["importance"].items()][:_TOP_INPUTS]})
            for title, row in titled.items()
        },
        distributions={
            f"{_short(each)}: AUC {profile.aucs[each]:.3f} by itself": charts.line_chart(
                [Series("genuine", bins.centres, bins.genuine), Series("fraud", bins.centres, bins.frauds)],
                y_title="share of rows",
                y_label=charts.percent,
                size=(560, 200),
            )
            for each, bins in profile.distributions.items()
        },
        correlation=charts.correlation_chart([*map(_short, profile.correlated)], profile.correlations),
    )


def _short(name: str) -> str:
    return name.removeprefix(ATTRIBUTE_PREFIX)
