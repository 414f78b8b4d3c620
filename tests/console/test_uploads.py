"""An upload's two steps: how the file was understood, and then its scores."""

import csv
import gzip
import io
import re
from pathlib import Path

import openpyxl
import pyarrow as pa
import pytest
from playwright.sync_api import expect

from fraudstream.console.auth.roles import Role
from fraudstream.console.uploads import choices
from fraudstream.console.uploads.reading import read_upload
from fraudstream_core.pan.card_key import CardPolicy
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_producer.files.config import FileFormat
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_schemas.time import DAY_MS
from tests.console.forms import score, upload, words_of
from tests.support.card_numbers import KEY, VISA, everything_under, leaks
from tests.support.rows import NOT_EXPORTED, between, transactions_of

ROOT = Path(__file__).parents[2]
SMALL = f"time,amount,card,merchant,cvv\n2026-03-02 12:00:05,7,{VISA},m-1,737\n2026-03-02 12:00:06,9,c-2,m-2,737\n"


@pytest.fixture(scope="module")
def day(stream, cut_ms):
    return pa.table(between(stream, cut_ms, cut_ms + DAY_MS).whole()).drop_columns(NOT_EXPORTED).to_pandas()


@pytest.fixture
def read(first_model, tmp_path):
    def reading(content, chosen=None, **configured):
        tokens, content = CardTokens(CardPolicy(key=KEY), tmp_path), getattr(content, "encode", lambda: content)()
        return read_upload("f.csv", content, FileFormat(**configured), chosen or {}, first_model.bundle, tokens)

    return reading


def decisions(client, result):
    rows = csv.DictReader(io.StringIO(client.get(f"{result}/result.csv").raise_for_status().text))
    return [(row["card_id"], row["amount"], row["decision"]) for row in rows]


def answers(reading):
    return [[piece.choices for piece in question if piece.choices] for question in reading.questions]


def test_a_german_export_in_cents_is_scored_as_the_plain_file_after_one_round(site, day, new_page):
    german = day.drop(columns=["transaction_id", "event_time", "amount", "is_fraud"])
    german = german.rename(columns={"card_id": "Kartennummer", "merchant_id": "Händler", "category": "Branche"})
    local = day.event_time.dt.tz_convert("Europe/Berlin")
    german.insert(0, "Datum", local.dt.strftime("%d.%m.%Y"))
    german.insert(1, "Uhrzeit", local.dt.strftime("%H:%M:%S.%f"))
    german.insert(2, "Betrag", (100 * day.amount).round().astype(int))
    german.to_csv("umsätze.csv", sep=";", decimal=",", index=False, encoding="cp1252")

    page, client = new_page(site.users[Role.analyst].name), site.client(Role.analyst)
    page.goto("/uploads")
    page.get_by_label("File").set_input_files("umsätze.csv")
    page.get_by_role("button", name="Show its first rows").dblclick()
    for header, role in (("Datum", "event_time"), ("Betrag", "amount"), ("Händler", "merchant_id")):
        expect(page.get_by_label(f"Read {header} as")).to_have_value(role)
    expect(page.locator("[data-question]").last).to_contain_text("has no values for category")
    assert "--" not in page.locator("main").inner_text()

    page.get_by_role("radio", name="Encoding: Western European").check()
    page.get_by_label("Read Branche as").select_option("category")
    page.get_by_label("Amounts are in").select_option("Cents")
    page.get_by_label("Time zone").fill("Berlin")
    page.get_by_role("button", name="Score").first.click()
    expect(page.get_by_role("alert")).to_contain_text("Time zone: 'Berlin' is not a time zone")
    page.get_by_label("Time zone").fill("Europe/Berlin")
    page.get_by_role("button", name="Score").first.dblclick()
    expect(page.get_by_role("link", name="Download CSV")).to_be_visible()

    plain = score(client, upload(client, "plain.csv", day.to_csv(index=False))).url.path
    assert decisions(client, page.url) == decisions(client, plain)
    assert client.get("/uploads").text.count("umsätze.csv") == 1


def test_every_question_is_asked_at_once_and_its_answer_settles_it(read):
    content = 'time,amount,card\n01/02/2026 10:00,"1,234",c-1\n03/02/2026 10:00,"2,500",c-2\nsoon,"1,000",c-3\n'
    reading, chosen = read(content), {}
    assert {name for question in answers(reading) for name in question[0]} >= {"date_order", "skip_bad_rows", "columns"}
    for question in answers(reading):
        chosen = choices.merged(chosen, question[0])
    assert read(content, chosen).questions == []


def test_a_workbooks_sheets_a_missing_header_and_a_times_unit_are_questions_too(read):
    workbook, saved = openpyxl.Workbook(), io.BytesIO()
    for name in ("March", "Ada's April"):
        sheet = workbook.create_sheet(name)
        for line in SMALL.splitlines():
            sheet.append(line.split(","))
    workbook.save(saved)
    assert answers(read(saved.getvalue()))[0] == [{"sheet": "March"}, {"sheet": "Ada's April"}]
    assert {"time_unit": "excel"} in answers(read("time,amount,card\n45707.93,7,c-1\n"))[0]
    headerless = read(SMALL.partition("\n")[2])
    assert answers(headerless)[0] == [{"columns": {"event_time": "#1", "amount": "#2"}}]
    assert [column.role for column in headerless.columns] == ["event_time", "amount", "", "", ""]


def test_a_correction_keeps_the_configured_mapping(read):
    content = "wann,wieviel,wer,wo\n2026-03-02 12:00:05,700,c-1,m-1\n"
    configured = {"columns": {"event_time": "wann", "amount": "wieviel", "country": "absent"}, "minor_units": 2}
    shown = [column.role for column in read(content, **configured).columns]
    chosen = choices.with_roles({}, content.split()[0].split(","), shown, [*shown[:2], "card_id", "ignored"])
    (row,) = read(content, chosen, **configured).stream.whole().to_pylist()
    assert (row["amount"], row["card_id"], row["event_time"].hour) == (7, "c-1", 12)


def test_the_form_has_a_control_for_every_option_and_words_for_every_flag():
    assert choices.OPTIONS.keys() == FileFormat.model_fields.keys() - {"columns", "label_columns", "ignore"}
    folders = ("core/fraudstream_core/mapping", "producer/fraudstream_producer/files")
    source = "".join(path.read_text() for folder in folders for path in (ROOT / folder).glob("*.py"))
    flags = set(re.findall(r"--[a-z][a-z-]+", source))
    assert len(flags) > 10 and [flag for flag in flags if "--" in choices.in_words(f"Give {flag} x.")] == []


def test_a_short_file_takes_its_history_from_the_archive_or_says_why_it_alerts(site, stream, cut_ms, day):
    client, settings = site.client(Role.analyst), site.detector.settings
    draft = upload(client, "day.csv", day.to_csv(index=False))
    alone = score(client, draft)
    assert "alerts may be false for lack of history" in words_of(alone)

    archive = DataDir(settings.home).history(settings.label_delay.ms)
    archive.transactions.add(transactions_of(between(stream, 0, cut_ms + 2 * DAY_MS)))
    archive.flush(1)
    warmed = score(client, client.get(draft.url))
    assert "lack of history" not in words_of(warmed) and "earlier payments from the archive" in words_of(warmed)

    longer = pa.table(between(stream, cut_ms - 31 * DAY_MS, cut_ms + DAY_MS).whole()).drop_columns(NOT_EXPORTED)
    whole = score(client, upload(client, "month.csv", longer.to_pandas().to_csv(index=False)), use_archive="")
    short, with_archive, expected = (decisions(client, each.url.path) for each in (alone, warmed, whole))
    assert with_archive == expected[-len(day) :] != short


def test_a_file_that_waits_is_encrypted_and_only_for_its_uploader(site):
    draft = upload(site.client(Role.analyst), "cards.csv", SMALL)
    assert VISA[-4:] in draft.text and " 737 " not in words_of(draft)
    stored = list(everything_under(site.detector.settings.home / "console"))
    assert any(str(name).endswith(".file") for name, _ in stored)
    assert leaks([*stored, ("page", draft.content)], [VISA]) == {}
    assert site.client(Role.admin).get(draft.url).status_code == 404


def test_a_new_user_with_a_removed_users_name_inherits_no_upload(site):
    def newcomer():
        site.users["pat"] = site.accounts.add("pat", Role.analyst, "test")
        return site.client("pat")

    first = newcomer()
    result = score(first, draft := upload(first, "private.csv", SMALL))
    assert "private.csv" in first.get("/uploads").text
    site.accounts.remove("pat", "test")
    second = newcomer()
    assert "private.csv" not in second.get("/uploads").text
    assert [second.get(each.url).status_code for each in (result, draft)] == [404, 404]
    assert site.client(Role.admin).get(result.url).status_code == 200


@pytest.mark.parametrize(
    ("name", "content", "status", "message"),
    [
        ("packed.csv", gzip.compress(b"event_time,amount\n" + b"2026-01-01,1\n" * 600_000), 413, "500,000 rows"),
        ("no-amount.csv", b"event_time\n2026-01-01\n", 200, "no-amount.csv has no amount column"),
        ("broken.parquet", b"PAR1", 422, "broken.parquet"),
        ("blank.csv", b"\n", 422, "blank.csv is empty"),
        ("huge.csv", None, 413, "limit of 50 MB"),
    ],
    ids=["many rows", "no amount", "broken", "empty", "many bytes"],
)
def test_a_bad_upload_gets_one_message(site, name, content, status, message):
    response = upload(site.client(Role.analyst), name, content or b"0" * (51 << 20))
    assert (response.status_code, message in response.text) == (status, True)
    assert str(site.detector.settings.home) not in response.text
