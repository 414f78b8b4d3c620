"""The HTML reports at a phone's width."""

from types import SimpleNamespace

import pytest

from fraudstream.evaluation.reports import charts
from fraudstream.evaluation.reports.charts import Series

CUT_OFF = """() => [...document.querySelectorAll("h1, .note, summary, section, svg text")].filter((each) => {
  const own = each.getBoundingClientRect(), frame = (each.ownerSVGElement ?? document.body).getBoundingClientRect();
  return own.left < frame.left - 1 || own.right > frame.right + 1;
}).map((each) => each.textContent)"""


@pytest.mark.servers
def test_no_caption_is_cut_off(chromium, tmp_path):
    series = [Series(f"retrain on drift and monthly, number {number}", [0, 9], [number, 1]) for number in range(4)]
    timeline = charts.line_chart(
        series, "", "Frauds stopped, over the 7 days before", markers=[(9, "alarm: new fraud")]
    )
    bars = charts.bar_chart({"the_distinct_cards_of_a_device_and_postcode_over_the_last_30d": 1.5, "amount": 0.5})
    figures = {"monthly": {f"a_long_measure_{number}": 123_456 for number in range(8)}}
    data = SimpleNamespace(name="payments_of_march_2026_all_regions_export_final.parquet", stream=[])
    values = {
        "data": data,
        "figures": figures,
        "timeline": timeline,
        "panels": [bars, timeline],
        "logs": {"monthly": []},
    }
    charts.write_page(tmp_path / "report.html", "rehearsal.html", **values)
    page = chromium.new_page(viewport={"width": 360, "height": 740})
    page.set_content((tmp_path / "report.html").read_text())
    assert page.evaluate(CUT_OFF) == []
    assert page.evaluate("document.documentElement.scrollWidth") == 360
