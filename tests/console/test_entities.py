"""Finding a card or another entity, and its page."""

import re

import numpy as np
import pyarrow.parquet as pq
import pytest
from playwright.sync_api import expect

from fraudstream.console.auth.roles import Role
from fraudstream.console.entities import sorted_copies
from fraudstream.console.entities.archived_rows import PAYMENT
from fraudstream.console.entities.lookup import PaymentLookup
from fraudstream.settings import Settings
from fraudstream_aggregator.features.entities import BUILT_IN, CARD, DEVICE, MERCHANT, Entity
from fraudstream_core.pan.key_check import checked_tokens
from fraudstream_retrainer.store.data_dir import DataDir
from tests.console.support import Site, alert, file, installation
from tests.console.test_forms import press
from tests.support.card_numbers import VISA
from tests.support.rows import NOON_MS, batch_of, payment

EMAIL = Entity.of("email")


def test_a_lookup_equals_a_scan_while_the_archive_grows_is_merged_and_gains_an_entity(tmp_path, monkeypatch):
    for name, value in (("_COPY_ROWS", 150), ("_ROW_GROUP_ROWS", 16), ("_FEW_ROWS", 25)):
        monkeypatch.setattr(sorted_copies, name, value)
    random, archive, entities, sent = (
        np.random.default_rng(0),
        DataDir(tmp_path).history(0).transactions,
        {**BUILT_IN},
        [],
    )

    def check(lookup):
        wanted = [(CARD, "c-3"), (MERCHANT, "m-0"), (DEVICE, "d-1"), (PAYMENT, "t-7"), (CARD, "absent"), (EMAIL, "2@x")]
        for entity, value in (each for each in wanted if each[0] in lookup.entities().values()):
            field, before = entity.fields[0], int(random.integers(6 * 86_400))
            for limit, until in ((5, 10**9), (1_000, 10**9), (5, before)):
                scanned = {
                    (seconds, each["transaction_id"])
                    for seconds, each in sent
                    if each.get(field, each["texts"].get(field)) == value and seconds < until
                }
                found = lookup.latest(entity, value, limit, NOON_MS + 1_000 * until)
                assert found["transaction_id"].to_pylist() == [name for _, name in sorted(scanned)[::-1][:limit]]

    for flush in range(1, 61):
        # Some payments are days late, many share a second, and some come twice.
        times = (flush // 20 - (random.random(12) < 0.1)) * 86_400 + random.integers(9, size=12)
        new = sent[-2:]
        for number, seconds in enumerate(times.tolist(), len(sent)):
            fields = {"merchant_id": f"m-{random.integers(2)}", "texts": {"email": f"{number % 9}@x"}}
            fields |= {"device_id": f"d-{number % 4}"} if number % 3 else {}
            new.append((seconds, payment(f"t-{number}", seconds, card=f"c-{random.integers(30)}", **fields)))
        sent += new
        archive.add(batch_of([each for _, each in new]))
        archive.flush(flush)
        archive.compact()
        entities |= {"email": EMAIL} if flush == 40 else {}
        if flush % 10 == 0:
            check(lookup := PaymentLookup(Settings(home=tmp_path), entities.copy))
            assert not all(lookup.sort_more() for _ in range(100))
            check(lookup)

    copies = list(tmp_path.glob("console/sorted/*.parquet"))
    assert len(sent) < sum(pq.read_metadata(each).num_rows for each in copies) <= 5 * len(sent)
    for each in copies:
        each.write_bytes(b"damaged")
    check(lookup)
    for each in archive.files():
        each.unlink()
    assert not lookup.sort_more() and not list(tmp_path.glob("console/sorted/*.parquet"))


@pytest.fixture(scope="module")
def site(servers, first_model, tmp_path_factory):
    """A console whose archive holds 60 payments of a card with one early alert, and one of a card without."""
    with installation(servers, first_model, tmp_path_factory.mktemp("site")) as detector:
        detector.change(entities={"email": ("email",)})
        shared = {"device_id": "phone/1", "texts": {"email": "A@example.com"}}
        payments = [payment(f"t-{n}", 60 * n, card="c-1", merchant_id=f"shop-{n}", **shared) for n in range(60)]
        payments += [payment("missed", card=VISA, merchant_id="<b>7</b>", **shared), payment("7", card="7")]
        rows = checked_tokens(detector.kafka).tokenise(batch_of(payments))
        archive = DataDir(detector.settings.home).history(0).transactions
        archive.add(rows.append_column("score", [0.01] * len(rows)).append_column("decision", ["allow"] * len(rows)))
        archive.flush(1)
        site = Site(detector)
        file(site.database, alert("t-0", merchant="shop-0"), alert("minor", "c-2", 1), alert("major", "c-2", 900))
        yield site


def search(site, text):
    return site.client(Role.analyst).post("/search", data={"q": text}, follow_redirects=True)


def test_a_case_lists_its_cards_payments_up_to_the_latest_with_their_merchants(site):
    listed = site.client(Role.analyst).get("/cases/1").text.split('id="payments"')[1]
    assert re.findall(r">(shop-\d+)<", listed)[:2] == ["shop-59", "shop-58"]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (VISA, ["<h1>Card tok_", "&lt;b&gt;7", "1 linked device", "None of these payments has an alert"]),
        ("c-1", ["60 payments", 'href="/cases/1"', "60 linked merchants", "page=2"]),
        ("phone/1", ["<h1>Device", "2 linked cards", 'href="/cases/1"']),
        (" a@EXAMPLE.com ", ["<h1>Email a@example.com", "61 payments"]),
        ("missed", ["<h1>Payment missed", "1 linked card"]),
        ("minor", ["Why the payment of 1.00"]),
        ("c-2", ["<h1>Card c-2", "2 payments"]),
        ("#2", ["Case 2 ·"]),
        ("7", ["names several things", "/entities/card?id=7", "/entities/payment?id=7"]),
        ("shop", ["<h1>Queue", ">c-1<"]),
        ("nothing\0", ["No case matches"]),
    ],
)
def test_the_search_box_finds_what_has_this_very_id(site, text, shown):
    page = search(site, text)
    assert [each for each in shown if each not in page.text] == []
    assert VISA not in page.text + str(page.url)


def test_all_payments_of_an_entity_can_be_reached(site):
    analyst = site.client(Role.analyst)
    assert ">shop-0<" in analyst.get("/entities/card?id=c-1&page=2").text.split("</table>")[0]
    assert "No payments here" in analyst.get("/entities/card?id=c-1&until=2026-03-01").text
    assert [analyst.get(f"/entities/{each}?id=x").status_code for each in ("card", "planet")] == [404, 404]


def test_an_analyst_marks_a_missed_fraud_and_blocks_its_card(site, new_page):
    page, other = new_page("the-analyst"), new_page("the-admin")
    page.keyboard.type(f"/{VISA}")
    press(page, "Enter")
    other.goto(page.url)
    expect(page.locator("#listed")).to_contain_text("on no list")
    for browser, key in ((page, "f"), (other, "g")):
        browser.keyboard.type("j ")
        press(browser, key)
    expect(other.get_by_role("alert")).to_contain_text("The outcome of missed was unknown, and is now fraud")
    (label,) = site.detector.wait_for(site.detector.topics.labels, 1)
    assert (label["transaction_id"], label["is_fraud"], label["source"]) == ("missed", True, "analyst")

    page.on("dialog", lambda dialog: dialog.accept())
    page.keyboard.type("bstolen")
    press(page, "Enter")
    expect(page.locator("#listed")).to_contain_text(re.compile("block until .* by the-analyst: stolen"))
    assert site.client(Role.analyst).post("/entities/merchant/block?id=shop-1").status_code == 403


def test_an_undone_mark_leaves_the_payment_without_an_outcome(site, new_page):
    page = new_page("the-analyst")
    page.goto("/entities/payment?id=t-5")
    page.keyboard.type("j ")
    press(page, "f")
    expect(page.locator("td .badge.fraud")).to_have_count(1)
    press(page, "u")
    expect(page.locator("td .badge.fraud")).to_have_count(0)
