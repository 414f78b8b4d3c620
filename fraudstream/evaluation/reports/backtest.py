"""Reports a backtest, as figures for JSON and as an HTML page."""

from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup

from fraudstream.evaluation.backtest import Backtest
from fraudstream.evaluation.bootstrap import by_day, evaluate, precision_recall
from fraudstream.evaluation.inspection import importance, latency_ms
from fraudstream.evaluation.metrics import Outcomes
from fraudstream.evaluation.reports import charts
from fraudstream.evaluation.reports.charts import Series
from fraudstream_schemas.time import to_date, to_ms
from fraudstream_scorer.model.model import Model

_TOP_INPUTS = 15
_SCORE_BANDS = (0.003, 0.01, 0.03, 0.1, 0.2, 0.4, 0.6, 0.8, 0.95)


def figures(run: Backtest, top_cards: int) -> dict[str, Any]:
    model = Model(run.first_model.bundle)
    return evaluate(run.outcomes, top_cards) | {
        "importance": importance(model, run.sample),
        "latency_ms_1_row": latency_ms(model, run.sample, 1),
        "latency_ms_1000_rows": latency_ms(model, run.sample, 1000),
        "days_over_budget": sum(bool(report.budget_overrun) for report in run.drift),
        "retrainings": len(run.models),
        "promotions": sum(each.promoted for each in run.models),
        "first_model": model.version,
        "models": run.models,
        **run.first_model.choices(),
    }


def write_report(path: Path, name: str, run: Backtest, result: dict[str, Any]) -> None:
    outcomes, days = run.outcomes, by_day(run.outcomes)
    markers = [(to_ms(model.trained_at), "new model") for model in run.models if model.promoted][:12]
    counts = {
        "frauds": [day.is_fraud.sum() for day in days.values()],
        "alerts": [day.alerted.sum() for day in days.values()],
        "caught": [(day.is_fraud & day.alerted).sum() for day in days.values()],
    }
    money = {
        title: [day.amounts[day.is_fraud & (day.alerted == alerted)].clip(0).sum() for day in days.values()]
        for title, alerted in (("caught", True), ("missed", False))
    }

    def daily(lines: dict[str, list[Any]], title: str) -> Markup:
        series = [Series(line, list(days), values) for line, values in lines.items()]
        return charts.line_chart(series, y_title=title, x_label=charts.date, markers=markers)

    top_inputs = dict(list(result["importance"].items())[:_TOP_INPUTS])
    panels = {
        "Precision and recall": _precision_recall(outcomes, result),
        "Calibration": _calibration(outcomes),
        "Results by day": daily(counts, "transactions"),
        "Fraud by day": daily(money, "amount"),
        "Importance: mean absolute SHAP, over alerts and other rows alike": charts.bar_chart(top_inputs),
    }
    period = f"{to_date(outcomes.times[0])} to {to_date(outcomes.times[-1])}"
    charts.write_page(path, "backtest.html", name=name, period=period, result=result, panels=panels)


def _precision_recall(outcomes: Outcomes, result: dict[str, Any]) -> Markup:
    series = []
    if outcomes.is_fraud.any():
        series = [
            Series("any threshold", *precision_recall(outcomes)),
            Series("as decided", [result["recall"]], [result["precision"]], "dots"),
        ]
    return charts.line_chart(series, "recall", "precision", charts.percent, charts.percent)


def _calibration(outcomes: Outcomes) -> Markup:
    bands = np.searchsorted(_SCORE_BANDS, outcomes.scores)
    members = [bands == band for band in np.unique(bands)]
    scores, rates = ([column[rows].mean() for rows in members] for column in (outcomes.scores, outcomes.is_fraud))
    series = [Series("observed", scores, rates, "dots"), Series("ideal", [0, 1], [0, 1], "dashed")]
    return charts.line_chart(series, "mean score", "share that was fraud", charts.percent, charts.percent)
