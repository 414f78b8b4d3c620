"""An analyst's day in real Chromium, on real Kafka and Redis."""

import csv
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from playwright.sync_api import expect

from fraudstream.console.auth.roles import Role
from fraudstream.console.rules.preview import preview
from fraudstream.offline.files import train_file
from fraudstream_retrainer.deployment.registry import ModelRecord
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_schemas.columns import times_ms, to_numpy
from fraudstream_schemas.time import DAY_MS
from tests.console.forms import form_of
from tests.support.card_numbers import VISA
from tests.support.detector import eventually
from tests.support.rows import NOT_EXPORTED, between, payment

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def retrained(site, stream, cut_ms):
    """A second model, which leaves an archive behind."""
    settings = site.detector.settings
    return train_file(stream, settings, settings.home / "archive", cut_ms - DAY_MS, lambda rows: None, keep=True)


def test_an_admin_works_an_alert_publishes_a_rule_and_scores_a_file(site, page, stream, cut_ms, retrained):
    detector, admin = site.detector, site.users[Role.admin]
    detector.start("aggregator", "scorer")
    page.goto("/")
    page.get_by_label("Name").fill(admin.name)
    page.get_by_label("Password").fill(admin.password)
    page.keyboard.press("Enter")
    expect(page.get_by_text("No cases are waiting")).to_be_visible()

    detector.replay(stream, decide_from_ms=cut_ms)
    expect(page.locator("[data-row]").first).to_be_visible()
    detector.drain()
    alerts = detector.read(detector.topics.alerts)
    eventually(lambda: len(site.client(Role.analyst).get("/v1/alerts?limit=1000").json()["alerts"]) == len(alerts))
    page.reload()
    card = page.locator("[data-row]").first.inner_text()
    for key in ("j", "Enter"):
        page.keyboard.press(key)
    page.wait_for_url("**/cases/*")
    expect(page.locator("svg.chart")).to_have_count(2)
    expect(page.get_by_role("cell", name="24 h", exact=True)).to_have_count(2)
    expect(page.locator("#payments")).to_contain_text("new merchant")
    with page.expect_navigation():
        page.keyboard.press("c")
    expect(page.get_by_text("Claimed by you")).to_be_visible()
    page.keyboard.press("n")
    page.keyboard.type(f"frequent {MARKUP}")
    with page.expect_navigation():
        page.keyboard.press("Control+Enter")
    expect(page.locator(".activity").first).to_contain_text(MARKUP)
    page.keyboard.press("f")
    expect(page.get_by_role("status")).to_contain_text("is closed")

    def verdicts():
        return {
            each["transaction_id"]: each["is_fraud"]
            for each in detector.read(detector.topics.labels)
            if each["source"] == "analyst"
        }

    eventually(lambda: verdicts() == {each["transaction_id"]: True for each in alerts if each["card_id"] == card})

    page.get_by_role("link", name="Rules").click()
    page.get_by_label("Name").fill("testing")
    page.get_by_label("Condition").fill("card_count_1h > 1 and amout < 2")
    page.get_by_role("button", name="Preview").click()
    expect(page.get_by_role("alert")).to_contain_text("did you mean amount?")
    page.get_by_label("Condition").fill("card_count_1h > 1 and amount < 2")
    page.get_by_role("button", name="Preview").click()
    expect(page.locator("#preview")).to_contain_text("Fraud caught")
    page.get_by_role("button", name="Publish").click()
    expect(page.get_by_role("link", name="testing")).to_be_visible()
    tiny = (payment(f"tiny-{number}", number, 1, "tested", merchant_id=MARKUP) for number in range(10_000))
    bank = site.client(Role.service)
    eventually(lambda: bank.post("/v1/decisions", json=next(tiny)).json().get("decided_by") == "rule:testing")
    page.goto("/?kind=ruled")
    expect(page.locator("#cases")).to_contain_text(MARKUP)
    page.get_by_label("Find anything").fill(VISA)
    page.keyboard.press("Enter")
    expect(page.get_by_text("No case matches")).to_be_visible()
    page.get_by_label("Find anything").fill("teste")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    with page.expect_navigation():
        page.get_by_label("Order").select_option("newest")
    assert "q=teste" in page.url
    page.get_by_role("link", name="tested").click()
    expect(page.locator("main")).to_contain_text("rule testing: card_count_1h > 1 and amount < 2")

    rows = pa.table(between(stream, cut_ms).whole()).drop_columns(NOT_EXPORTED)
    rows = rows.set_column(0, "transaction_id", [["=1+1", *rows["transaction_id"].to_pylist()[1:]]])
    pq.write_table(rows, "week.parquet")
    offsets = detector.kafka.offsets(detector.topics.transactions)
    page.get_by_role("link", name="Score a file").click()
    page.get_by_label("File").set_input_files("week.parquet")
    page.get_by_role("button", name="Show its first rows").click()
    page.get_by_label("from the archive").uncheck()
    page.get_by_role("button", name="Score").first.click()
    expect(page.locator("svg.chart")).to_have_count(2)
    with page.expect_download() as download:
        page.get_by_role("link", name="Download CSV").click()
    assert detector.cli("score", "week.parquet", "--out", "expected.csv").returncode == 0
    got, expected = (
        list(csv.reader(path.read_text().splitlines())) for path in (download.value.path(), Path("expected.csv"))
    )
    assert [row[:4] for row in got] == expected and got[1][0] == "'=1+1"
    assert detector.kafka.offsets(detector.topics.transactions) == offsets
    assert site.client(Role.analyst).get(page.url).status_code == 404

    page.get_by_role("link", name="Audit").click()
    for action in ("signed in", "claimed", "gave a verdict", "published a rule", "scored a file"):
        expect(page.locator("table")).to_contain_text(action)


def test_a_preview_counts_what_the_archive_holds(site, stream, cut_ms, retrained):
    result = preview(site.detector.settings, "amount > 200")
    rows = between(stream, min(result.by_day), cut_ms - DAY_MS).whole()
    large, fraud = to_numpy(rows["amount"]) > 200, to_numpy(rows["is_fraud"])
    matured = times_ms(rows) < times_ms(rows)[-1] - 7 * DAY_MS

    assert (result.transactions, result.matches.payments) == (len(rows), large.sum())
    assert result.fraud.payments + result.genuine.payments + result.unknown.payments == large.sum()
    # Days on which the label feed was silent never mature.
    assert 0 < result.genuine.payments <= (large & matured & ~fraud).sum()
    assert 0 < (large & matured & fraud).sum() <= result.fraud.payments <= (large & fraud).sum()


def test_an_admin_promotes_a_model_and_rolls_back_once(site, first_model, retrained):
    admin, registry = site.client(Role.admin), DataDir(site.detector.settings.home).registry
    first, second = first_model.bundle.version, retrained.bundle.version
    registry.save(retrained.bundle, retrained.merchant_risk)
    registry.register(ModelRecord(second, retrained.bundle.manifest.training.as_of, "test", False, "second"))
    for version in (first, second):
        assert admin.post("/models/promote", data={"version": version}).status_code == 303
    assert f"Roll back to {first}" in admin.get("/health").text

    form = {"seen": form_of(admin.get("/health"), "/models/roll-back")["seen"]}
    assert [admin.post("/models/roll-back", data=form).status_code for _ in range(2)] == [303, 409]
    releases = [each for each in site.detector.read(site.detector.topics.control) if each["type"] == "release"]
    assert [each["model"] for each in releases[-2:]] == [second, first]
