"""What happens to an analyst's work when pages reload, in real Chromium."""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect
from sqlalchemy import delete

from fraudstream.console.auth.roles import Role
from fraudstream.console.cases import queries, verdicts
from fraudstream.console.db import tables
from fraudstream.console.web.addresses import local_address
from fraudstream.console.web.pages import PAGES
from tests.console.support import alert, csrf_of, file
from tests.console.test_case_actions import SECOND, do
from tests.support.card_numbers import VISA
from tests.support.detector import eventually

NUMBERS = itertools.count()
PHONE = {"width": 375, "height": 667}


@pytest.fixture
def page(new_page):
    return new_page("the-analyst")


@pytest.fixture
def case(site):
    """The id of a new case with three alerts."""
    card = f"card-{next(NUMBERS)}"
    file(site.database, *(alert(f"{card}-{each}", card) for each in "abc"))
    return do(site.database, queries.latest_case_by_card, [card])[card].id


def press(page, key):
    with page.expect_navigation():
        page.keyboard.press(key)


def click(page, locator):
    with page.expect_navigation():
        locator.click()


def write_note(page, text):
    page.keyboard.press("n")
    page.keyboard.type(text)
    page.keyboard.press("Escape")


def ticks(page):
    return [box.is_checked() for box in page.get_by_role("checkbox").all()]


def given(site, case):
    return [each.verdict for each in do(site.database, queries.case_alerts, case)[0]]


def notes(site, case):
    return [each.detail for each in do(site.database, queries.case_entries, case, True, 1)[0]]


def test_ticks_and_a_draft_survive_every_action_and_the_verdict_covers_only_the_ticked(site, page, case):
    page.goto(f"/cases/{case}")
    page.keyboard.type("j ")
    press(page, "Enter")
    write_note(page, "first")
    click(page, page.get_by_role("button", name="Add note"))
    expect(page.get_by_label("Note")).to_have_value("")
    write_note(page, "half a thought")
    for action in (
        lambda: press(page, "c"),
        lambda: click(page, page.locator("#case tbody a").first),
        page.reload,
        lambda: (press(page, "q"), page.go_back()),
        lambda: press(page, "r"),
    ):
        action()
        assert (ticks(page), page.get_by_label("Note").input_value()) == ([False, True, True], "half a thought")

    press(page, "f")
    assert (given(site, case), notes(site, case)) == ([None, True, True], ["half a thought", "first"])
    expect(page.get_by_label("Note")).to_have_value("")
    press(page, "u")
    assert (given(site, case), ticks(page)) == ([None] * 3, [False, True, True])


def test_a_draft_and_the_page_survive_an_expired_sign_in(site, new_page, case):
    user = site.accounts.add("expiring", Role.analyst, "test")
    page = new_page(user.name)
    page.goto(address := f"{site.url}/cases/{case}?order=newest")
    page.get_by_role("checkbox").first.uncheck()
    write_note(page, note := f"not lost, ü {VISA}")
    do(site.database, lambda connection: connection.execute(delete(tables.sessions).filter_by(name=user.name)))
    press(page, "f")
    stored = page.evaluate("JSON.stringify(sessionStorage)")
    assert "note" in stored and VISA[:8] not in stored and "not lost" not in stored
    page.get_by_label("Name").fill(user.name)
    page.get_by_label("Password").fill(user.password)
    press(page, "Enter")
    expect(page.get_by_label("Note")).to_have_value(note)
    assert (page.url, ticks(page), given(site, case)) == (address, [False, True, True], [None] * 3)

    click(page, page.get_by_role("button", name="Sign out"))
    assert "note" not in page.evaluate("JSON.stringify(sessionStorage)")


def test_a_snooze_waits_until_a_new_alert_has_been_shown(site, page, case):
    page.goto(f"/cases/{case}")
    file(site.database, alert(f"later-{case}", do(site.database, queries.get_case, case).subject))
    for expected in ("alerts was 3, and is now 4", "is snoozed"):
        press(page, "s")
        expect(page.locator("#notices")).to_contain_text(expected)


def test_typing_a_search_on_a_case_gives_no_verdict(site, page, case):
    page.goto(f"/cases/{case}")
    page.keyboard.type("/gift")
    expect(page.get_by_label("Find anything")).to_have_value("gift")
    assert given(site, case) == [None] * 3


def test_only_a_verdict_that_is_not_undone_reaches_the_labels_topic(site, page, case):
    def sent():
        card = do(site.database, queries.get_case, case).subject
        labels = site.detector.read(site.detector.topics.labels)
        return [each["is_fraud"] for each in labels if each["transaction_id"].startswith(f"{card}-")]

    page.goto(f"/cases/{case}")
    press(page, "g")
    expect(page.get_by_role("status")).to_contain_text(f"Case {case} is closed, with 3 alerts marked as genuine")
    press(page, "u")
    assert page.url.endswith(f"/cases/{case}")
    press(page, "f")
    assert eventually(sent) == [True] * 3
    press(page, "u")
    expect(page.get_by_role("alert")).to_contain_text("too late")
    assert page.url.endswith(f"/cases/{case}") and given(site, case) == [True] * 3


def test_the_place_in_the_queue_survives_a_case_back_and_a_verdict(site, page):
    file(site.database, *(alert(f"p-{n}", f"paged-{n}", 9_000 - n, decision="decline") for n in range(110)))
    page.goto(place := f"{site.url}/?kind=declined&page=3")
    page.keyboard.type("jjj")
    for leave in (lambda: press(page, "q"), page.go_back):
        press(page, "Enter")
        expect(page.locator("h1")).to_have_text("Card paged-102")
        leave()
        assert page.url == place
        expect(page.locator(":focus")).to_have_text("paged-102")
    press(page, "Enter")
    press(page, "f")
    expect(page.locator("h1")).to_have_text("Card paged-103")
    press(page, "q")
    page.keyboard.press("j")
    assert page.url == place
    expect(page.locator(":focus")).to_have_text("paged-104")

    with page.expect_navigation():
        page.get_by_label("Kind").select_option("ruled")
    page.go_back()
    expect(page.get_by_label("Kind")).to_have_value("declined")


@pytest.mark.parametrize("goes_back", [False, True])
def test_a_colleagues_verdict_is_not_reversed_from_an_old_page(site, page, case, goes_back):
    page.goto(f"/cases/{case}")
    if goes_back:
        press(page, "q")
    ids = [each.id for each in do(site.database, queries.case_alerts, case)[0]]
    do(site.database, verdicts.label_alerts, case, ids, False, SECOND, {})
    if goes_back:
        page.go_back()
    press(page, "f")
    expect(page.get_by_role("alert")).to_contain_text(
        re.compile(r"second closed this case as genuine|genuine \(second")
    )
    assert given(site, case) == [False] * 3

    page.get_by_role("checkbox").first.check()
    press(page, "f")
    assert given(site, case) == [True, False, False]


def test_a_refusal_is_in_view_on_a_phone_and_leaves_an_address_that_reloads(site, new_page, case):
    page = new_page("the-analyst", viewport=PHONE)
    page.goto(address := f"{site.url}/cases/{case}")
    assert page.locator("header").bounding_box()["height"] < PHONE["height"] / 10
    click(page, page.get_by_role("button", name="Add note"))
    expect(page.get_by_role("alert")).to_be_in_viewport()
    expect(page.get_by_label("Note")).to_be_in_viewport()
    assert page.url == address and page.reload().ok
    expect(page.get_by_role("alert")).to_have_count(0)
    page.get_by_role("button", name="Menu").click()
    click(page, page.get_by_role("link", name="Team"))


@pytest.mark.parametrize(("action", "message"), [("notes", "Once"), ("verdict", "marked as fraud")])
def test_a_repeated_submit_has_the_first_ones_result(site, case, action, message):
    user = site.users[Role.analyst]
    browser, _ = site.sign_in(user.name, user.password)
    fields = re.findall(r'name="(submission|alert)" value="(\w+)"', (shown := browser.get(f"/cases/{case}")).text)
    form = {name: [value for each, value in fields if each == name] for name, _ in fields}
    form |= {"csrf": csrf_of(shown), "note": "Once", "verdict": "fraud"}

    def submit(_):
        return browser.post(f"/cases/{case}/{action}", data=form, follow_redirects=True)

    with ThreadPoolExecutor(4) as pool:
        pages = list(pool.map(submit, range(4)))
    assert len({each.url for each in pages}) == 1 and all(message in each.text for each in pages)
    assert notes(site, case) == ["Once"]


def test_a_double_click_gives_no_verdict_on_the_next_case(site, page, case):
    file(site.database, alert("follows", "follows", 1))
    page.clock.set_fixed_time(0)
    page.goto(f"/cases/{case}")
    click(page, fraud := page.get_by_role("button", name="Fraud"))
    following = int(page.url.rpartition("/")[2])
    fraud.click()
    press(page, "c")
    assert (given(site, case), set(given(site, following))) == ([True] * 3, {None})


def test_no_address_that_takes_a_form_gives_method_not_allowed(site, case):
    admin = site.client(Role.admin)
    for path in (route.path for each in PAGES for route in each.router.routes if "POST" in route.methods):
        assert admin.get(re.sub(r"{.*?}", str(case), path), follow_redirects=True).status_code != 405, path
    assert admin.get(f"/cases/{case}/verdict").headers["location"] == f"/cases/{case}"


@pytest.mark.parametrize(
    "address", ["//elsewhere.invalid", "/\\elsewhere.invalid", "/\t/elsewhere", "http://a.invalid"]
)
def test_a_form_never_leads_to_another_site(address):
    assert local_address(address) == "/"


def test_older_alerts_and_notes_of_a_long_case_can_be_reached(site, page):
    file(site.database, *(alert(f"long-{number}", "long") for number in range(130)))
    case, analyst = do(site.database, queries.latest_case_by_card, ["long"])["long"].id, site.client(Role.analyst)
    for number in range(21):
        analyst.post(f"/cases/{case}/notes", data={"note": f"note {number}."})
    page.goto(f"/cases/{case}")
    click(page, page.locator("#case").get_by_role("link", name="Next"))
    click(page, page.locator("#notes").get_by_role("link", name="Next"))
    expect(page.get_by_role("checkbox")).to_have_count(30)
    expect(page.get_by_label("long-0", exact=True)).to_be_visible()
    expect(page.locator("#notes")).to_contain_text("note 0.")
