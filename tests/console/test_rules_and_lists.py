"""Rules and lists do what was asked, refuse an outdated page, and can need a second admin."""

import getpass
from itertools import count

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from playwright.sync_api import expect

from fraudstream.console.auth import audit
from fraudstream.console.auth.roles import Role
from fraudstream.console.errors import Forbidden
from fraudstream.console.rules.publisher import Publisher
from fraudstream.console.rules.store import RuleStore
from fraudstream.console.sync import counters
from fraudstream_schemas.columns import TIME
from fraudstream_schemas.control import Rule
from fraudstream_schemas.time import DAY_MS
from fraudstream_scorer.rules.hashing import TextHasher
from fraudstream_scorer.rules.store import RuleSet
from tests.console.forms import form_of, words_of
from tests.support.card_numbers import VISA
from tests.support.rows import NOON_MS, NOT_EXPORTED, between

NUMBERS = count()


@pytest.fixture
def admins(site):
    """The clients of two new admins."""
    users = [site.accounts.add(f"admin-{next(NUMBERS)}", Role.admin, "test") for _ in range(2)]
    site.users |= {user.name: user for user in users}
    return [site.client(user.name) for user in users]


def published(site):
    return RuleSet.read(site.detector.kafka)


def put(admin, name, condition="amount > 900", action="decline", mode="live", status=303, **others):
    form = {"name": name, "condition": condition, "action": action, "mode": mode}
    response = admin.post("/rules", data=others | form)
    assert response.status_code == status, words_of(response)
    return words_of(response)


def press(admin, action, page=None):
    return admin.post(action, data=form_of(page or admin.get("/rules"), action))


def latest_audit(site, limit=1):
    with site.database.reading() as connection:
        return audit.latest_entries(connection, limit)[::-1]


def test_make_live_on_an_older_page_is_refused_and_shows_the_change(site, admins, new_page):
    put(admins[0], "big", mode="shadow")
    page = new_page(site.users[Role.admin].name)
    page.goto("/rules")
    put(admins[0], "big", "amount > 1", mode="shadow", editing="big")
    row = page.get_by_role("row", name="big")
    row.get_by_role("button", name="Make live").click()
    expect(page.get_by_role("alert")).to_contain_text("The condition was amount > 900, and is now amount > 1")
    expect(page.get_by_role("alert")).to_be_in_viewport()
    assert published(site).rules["big"].shadow

    page.on("dialog", lambda dialog: dialog.accept())
    row.get_by_role("button", name="Remove").click()
    expect(page.get_by_role("status")).to_contain_text("The rule big is removed")


def test_an_edit_does_not_overwrite_another_and_keeps_its_draft(site, admins, new_page):
    put(admins[0], "shared", action="review")
    page = new_page(site.users[Role.admin].name)
    page.goto("/rules?edit=shared")
    page.get_by_label("Condition").fill("amount > 700")
    put(admins[0], "shared", "amount > 800", "review", editing="shared")
    for expected in ("and is now amount > 800", "The rule shared is live"):
        page.get_by_role("button", name="Preview").click()
        expect(page.locator("#preview")).to_be_in_viewport()
        page.get_by_role("button", name="Publish").click()
        expect(page.locator("#notices")).to_contain_text(expected)
    assert published(site).rules["shared"].condition == "amount > 700"

    page.goto("/rules?edit=shared")
    page.get_by_label("Condition").fill("amount > 1")
    page.get_by_role("link", name="Cancel").click()
    page.get_by_role("link", name="shared").click()
    expect(page.get_by_label("Condition")).to_have_value("amount > 700")


def test_a_card_number_survives_a_syntax_error_and_a_masked_one_is_refused(site, admins, new_page):
    page = new_page(site.users[Role.admin].name)
    page.goto("/rules")
    page.get_by_label("Name").fill("one-card")
    page.get_by_label("Condition").fill(f'card_id == "{VISA}" and')
    page.get_by_role("button", name="Preview").click()
    expect(page.get_by_role("alert")).to_be_visible()
    expect(page.get_by_label("Condition")).to_have_value(f'card_id == "{VISA}" and')
    assert VISA not in page.evaluate("JSON.stringify(sessionStorage)")
    page.get_by_label("Condition").press("End")
    page.get_by_label("Condition").press_sequentially(" amount > 1")
    page.get_by_role("button", name="Preview").click()
    page.get_by_role("button", name="Publish").click()
    expect(page.get_by_role("status")).to_contain_text("is live")
    assert published(site).rules["one-card"].condition.startswith('card_id == "tok_')
    assert "masked number" in put(admins[0], "masked", f'card_id == "************{VISA[-4:]}"', status=422)


def test_a_repeated_submit_publishes_once_and_reports_success(site, admins):
    put(admins[0], "twice")
    form, version = form_of(admins[0].get("/rules"), "/rules/twice/remove"), published(site).version
    for _ in range(2):
        assert "is removed" in admins[0].post("/rules/twice/remove", data=form, follow_redirects=True).text
    assert published(site).version == version + 1


def test_a_renamed_rule_takes_the_place_of_the_first(site, admins):
    for name in ("before", "taken"):
        put(admins[0], name)
    assert "already" in put(admins[0], "taken", editing="before", status=409)
    put(admins[0], "after", editing="before")
    assert published(site).rules.keys() & {"before", "after", "taken"} == {"after", "taken"}


def test_hits_belong_to_the_rule_that_made_them(site, admins):
    def hit(version):
        columns = [pa.array([NOON_MS], TIME), ["decline"], ["rule:counted"], ["counted"], [version]]
        with site.database.writing() as connection:
            counters.count(connection, [(0, pa.record_batch(columns, names=counters.COLUMNS))])

    def hits():
        return words_of(admins[0].get("/rules")).partition(" counted decline amount > ")[2].split()[2:4]

    put(admins[0], "counted", mode="shadow")
    hit(first := published(site).version)
    press(admins[0], "/rules/counted/mode")
    assert hits() == ["1", "1"]
    put(admins[0], "counted", "amount > 901", editing="counted")
    # A worker had yet to take the new version.
    hit(first)
    assert hits() == ["0", "0"]
    hit(published(site).version)
    assert hits() == ["1", "1"]
    press(admins[0], "/rules/counted/remove")
    put(admins[0], "counted", "amount > 901")
    assert hits() == ["0", "0"]


def test_a_short_entry_never_replaces_a_longer_one_unasked(site, admins):
    def add(name, lasting, values="kept", **others):
        form = {"list": name, "field": "card_id", "values": values, "lasting": lasting, "submission": next(NUMBERS)}
        return words_of(admins[0].post("/lists", data=form | others, follow_redirects=True))

    def entry():
        (found,) = (each for each in published(site).entries.to_pylist() if each["value"] == "kept")
        return found["list"], found["expires_at"] is None

    add("block", "")
    assert "for 1h: new. Left as it was, listed for longer: kept." in add("block", "1h", "kept\nnew")
    assert "On the block list for longer: kept" in add("allow", "1h")
    assert entry() == ("block", True)
    older = admins[1].get("/lists?q=kept")
    assert "Taken off the other list: kept" in add("allow", "1h", replace="on")
    assert (
        "was on the block list for good, and is now on the allow list" in press(admins[1], "/lists/remove", older).text
    )
    assert entry() == ("allow", False)
    add("allow", "")
    assert entry() == ("allow", True)


def test_the_audit_trail_has_every_value_of_a_bulk_add(site, admins):
    values = [f"bulk-{number}" for number in range(3_000)]
    admins[0].post("/lists", data={"list": "block", "field": "card_id", "values": "\n".join(values)})
    (entry,) = latest_audit(site)
    assert ", ".join(values) in admins[0].get(f"/audit/{entry.id}").text
    found = admins[0].post("/audit", data={"q": values[-1]}, follow_redirects=True).text
    assert f'href="/audit/{entry.id}"' in found and values[-2] not in found


def test_no_way_leads_round_the_second_admin(site, admins):
    (ada, bob), run = admins, site.detector.cli
    put(ada, "old-live")
    put(ada, "shadowed", mode="shadow")
    put(ada, "reviewing", action="review")
    assert run("rules", "require-approval").returncode == 0
    before = published(site).rules

    put(ada, "fresh")
    put(ada, "old-live", "amount > 1", editing="old-live")
    put(ada, "renamed", editing="old-live")
    put(ada, "reviewing", editing="reviewing")
    press(ada, "/rules/shadowed/mode")
    for arguments in (("by-command",), ("old-live", "--replace")):
        assert "needs two admins" in run("rules", "add", *arguments, "amount > 2", "--action", "decline").stderr
    assert ada.post("/lists", data={"list": "block", "field": "currency", "values": "EUR"}).status_code == 403
    assert [ada.post("/rules/approval", data={"required": "no"}).status_code for _ in range(2)] == [303, 403]
    waiting = [each.rule.name for each in published(site).approvals.proposals]
    assert waiting == ["fresh", "old-live", "renamed", "reviewing", "shadowed"]
    assert {ada.post(f"/rules/{name}/approve").status_code for name in waiting} == {403}
    put(bob, "fresh", "amount > 3", status=409)

    # What is approved is what was seen.
    seen = bob.get("/rules")
    put(ada, "fresh", "amount > 4")
    put(ada, "shadowed", "amount > 5", mode="shadow", editing="shadowed")
    assert [press(bob, f"/rules/{name}/approve", seen).status_code for name in ("fresh", "shadowed")] == [409, 409]
    assert {name: rule for name, rule in published(site).rules.items() if not rule.shadow} == {
        name: rule for name, rule in before.items() if not rule.shadow
    }

    assert [press(bob, f"/rules/{name}/approve").status_code for name in ("fresh", "renamed")] == [303, 303]
    rules, (entry,) = published(site).rules, latest_audit(site)
    assert (rules["fresh"].condition, "renamed" in rules, "old-live" in rules) == ("amount > 4", True, False)
    assert entry.action == "approved a rule" and f"proposed by {rules['renamed'].author}" in entry.detail
    # One admin can always stop a rule, and needs the other to start it again.
    for _ in range(2):
        press(ada, "/rules/fresh/mode")
        assert published(site).rules["fresh"].shadow

    bob.post("/rules/approval", data={"required": "no"})
    put(ada, "alone")
    assert "alone" in published(site).rules


def test_an_admin_whose_name_is_hashed_cannot_approve_their_own_rule_under_a_new_key(site, monkeypatch):
    store, name = RuleStore(Publisher(site.detector.kafka, site.database)), "ada@example.org"
    store.require_approval(True, name)
    store.put_rule(Rule("own", "amount > 1", "decline", False, name))
    monkeypatch.setattr(store.values, "_hasher", TextHasher(lambda: bytes(32)))
    assert store.values.user(name) != published(site).approvals.proposals[-1].rule.author
    with pytest.raises(Forbidden, match="another admin"):
        store.approve("own", name)
    for each in (name, "bob"):
        store.require_approval(False, each)


@pytest.mark.slow
def test_the_commands_that_change_models_are_audited(site, first_model, stream, cut_ms):
    pq.write_table(pa.table(between(stream, 0, cut_ms - 5 * DAY_MS).whole()).drop_columns(NOT_EXPORTED), "old.parquet")
    run, first = site.detector.cli_json, first_model.bundle.version
    second = run("train", "old.parquet", "--promote")["model"]
    for arguments in (["rollback"], ["promote", second], ["pin", first], ["unpin"]):
        run("models", *arguments)
    entries = latest_audit(site, 5)
    assert {each.who for each in entries} == {f"shell:{getpass.getuser()}"}
    assert [(each.action, each.detail) for each in entries] == [
        ("promoted a model", f"{second}, trained on old.parquet"),
        ("rolled back the model", first),
        ("promoted a model", second),
        ("pinned a model", first),
        ("unpinned a model", first),
    ]
