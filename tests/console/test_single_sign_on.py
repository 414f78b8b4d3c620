"""Single sign-on with a real provider, on two consoles that share PostgreSQL behind nginx with TLS."""

import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect
from sqlalchemy import select, update

from fraudstream.console.auth import audit
from fraudstream.console.auth.accounts import hashed
from fraudstream.console.auth.roles import Role
from fraudstream.console.auth.single_sign_on import SingleSignOn
from fraudstream.console.db import tables
from fraudstream.console.db.database import Database
from fraudstream.console.errors import RequestError
from fraudstream.sandbox.processes import free_ports
from fraudstream.settings import Settings, SingleSignOnPolicy, load_settings
from fraudstream_schemas.errors import BadSetting
from tests.console.forms import form_of, words_of
from tests.console.support import Site, installation
from tests.support.identity_provider import CLIENT_ID, CLIENT_SECRET, PASSWORD, identity_provider
from tests.support.tls_proxy import tls_proxy

ADMINS, ANALYSTS = "fraud-admins", "fraud-analysts"


@pytest.fixture(scope="module")
def provider(tmp_path_factory):
    with identity_provider(tmp_path_factory.mktemp("provider")) as running:
        yield running


def policy(provider, **others):
    client = {"issuer": provider.issuer, "client_id": CLIENT_ID, "client_secret": CLIENT_SECRET}
    return SingleSignOnPolicy(**client, admin_groups=[ADMINS], analyst_groups=[ANALYSTS], **others)


@pytest.fixture(scope="module")
def bank(servers, first_model, postgres, provider, tmp_path_factory):
    folder, (port,) = tmp_path_factory.mktemp("sso"), free_ports(1)
    with ExitStack() as stack:
        url = f"https://127.0.0.1:{port}"
        provider.register(f"{url}/sign-in/callback")
        detector = stack.enter_context(installation(servers, first_model, folder, database=postgres.new_database()))
        detector.change(sso=policy(provider))
        site = Site(detector)
        detector.change(listen=f"127.0.0.1:{free_ports(1)[0]}")
        addresses = [each.url.removeprefix("http://") for each in (site, Site(detector, site.users))]
        stack.enter_context(tls_proxy(folder, port, addresses)).configure_trust(trust := ssl.create_default_context())

        def browser():
            options = {"verify": trust, "timeout": 90, "trust_env": False, "follow_redirects": True}
            return stack.enter_context(httpx.Client(base_url=url, **options))

        yield SimpleNamespace(provider=provider, site=site, url=url, browser=browser)


def at_the_provider(browser, name, start="/sign-in/sso"):
    """Signs in there, and returns the address to which it sends the browser back."""
    page = browser.get(start)
    form = form_of(page, "") | {"username": name, "password": PASSWORD}
    response = browser.post(page.url, data=form, follow_redirects=False)
    return browser.send(response.next_request, follow_redirects=False).headers["location"]


def sign_in(bank, name, *groups, **others):
    bank.provider.set_user(name, *groups, **others)
    browser = bank.browser()
    return browser, browser.get(at_the_provider(browser, name))


def let_minutes_pass(bank, minutes):
    earlier = update(tables.sessions).values(confirmed_ms=tables.sessions.c.confirmed_ms - minutes * 60_000)
    with bank.site.database.writing() as connection:
        connection.execute(earlier)


def test_a_browser_signs_in_and_returns_to_its_page_over_tls(bank, chromium):
    bank.provider.set_user("ada", ANALYSTS, ADMINS)
    page = chromium.new_context(base_url=bank.url, ignore_https_errors=True).new_page()
    page.goto("/audit?who=sso%3Aada")
    page.get_by_role("link", name="Use single sign-on").click()
    page.get_by_label("Username").fill("ada")
    page.get_by_label("Password").fill(PASSWORD)
    page.get_by_role("button", name="Continue").click()
    expect(page.get_by_role("link", name="sso:ada")).to_contain_text("admin")
    expect(page.locator("table")).to_contain_text("through the identity provider")
    assert page.url == f"{bank.url}/audit?who=sso%3Aada"
    ours = {each["name"]: each for each in page.context.cookies() if each["name"].startswith("fraudstream")}
    assert "fraudstream_session" in ours and all(each["secure"] and each["httpOnly"] for each in ours.values())

    page.get_by_role("link", name="Lists").click()
    page.get_by_label("Values").fill("c-1")
    page.get_by_role("button", name="Add").dblclick()
    expect(page.get_by_role("status")).to_contain_text("Added to the block list")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("link", name="Use single sign-on")).to_be_visible()


def test_a_role_follows_the_groups_within_a_session(bank):
    browser, _ = sign_in(bank, "bea", ADMINS)
    bank.provider.set_user("bea", ANALYSTS)
    let_minutes_pass(bank, 4)
    assert browser.get("/audit").status_code == 200
    let_minutes_pass(bank, 2)
    # Only one of these may use the refresh token, and none may pass as an admin meanwhile.
    with ThreadPoolExecutor(6) as pool:
        assert {each.status_code for each in pool.map(browser.get, ["/audit"] * 6)} == {403}
    assert "make you an analyst" in words_of(browser.get("/account"))

    other, _ = sign_in(bank, "bea", ANALYSTS)
    bank.provider.set_user("bea", "canteen")
    let_minutes_pass(bank, 6)
    assert [each.get("/").url.path for each in (browser, other)] == ["/sign-in"] * 2
    refusal = sign_in(bank, "bea", "canteen")[1]
    assert (refusal.status_code, "bea is in none of the groups" in refusal.text) == (403, True)
    with bank.site.database.reading() as connection:
        actions = [each.action for each in audit.latest_entries(connection, 10, words="sso:bea")]
    assert actions == ["ended a user's sessions", "changed a user's role", "added a user"]


def test_a_session_ends_when_the_provider_revokes_it(bank):
    browser, _ = sign_in(bank, "cal", ANALYSTS)
    bank.provider.revoke_tokens("cal")
    let_minutes_pass(bank, 6)
    assert browser.get("/").url.path == "/sign-in"


def test_no_account_takes_over_another(bank):
    accounts, local = bank.site.accounts, bank.site.users[Role.admin]
    first, _ = sign_in(bank, local.name, ANALYSTS)
    namesake, _ = sign_in(bank, "other", ADMINS, first_name=local.name)
    renamed, _ = sign_in(bank, local.name, ANALYSTS, first_name="new name")
    roles = {user.name: user.role for user in accounts.all() if local.name in user.name}
    assert roles == {local.name: "admin", f"sso:{local.name}": "analyst", f"sso:{local.name}-2": "admin"}
    assert [each.get("/audit").status_code for each in (first, namesake, renamed)] == [403, 200, 403]
    assert bank.site.sign_in(local.name, local.password)[1].status_code == 303

    name = f"sso:{local.name}"
    assert bank.site.sign_in(name, PASSWORD)[1].status_code == 401
    for attempt in (
        lambda: accounts.add(name, Role.admin, "test"),
        lambda: accounts.reset(name, "test"),
        lambda: accounts.link(name, bank.url, "test"),
    ):
        with pytest.raises(RequestError):
            attempt()


def test_the_providers_answer_serves_only_its_own_browser_and_only_once(bank):
    bank.provider.set_user("dee", ANALYSTS)
    own, other = bank.browser(), bank.browser()
    callback, cookies = at_the_provider(own, "dee"), dict(own.cookies)
    assert other.get(callback).status_code == 401
    other.get("/sign-in/sso")
    assert other.get(callback).status_code == 401
    assert own.get(callback).url.path == "/"
    (again := bank.browser()).cookies = cookies
    assert again.get(callback).status_code == 401

    with bank.site.database.reading() as connection:
        stored = list(filter(None, connection.scalars(select(tables.sessions.c.provider_tokens))))
    assert stored and not any(b"refresh_token" in each for each in stored)


def test_while_the_provider_is_down_local_accounts_work_and_no_session_is_lost(bank):
    browser, _ = sign_in(bank, "eve", ANALYSTS)
    let_minutes_pass(bank, 6)
    bank.provider.kill()
    try:
        response = browser.get("/")
        assert (response.status_code, "The identity provider does not answer" in response.text) == (503, True)
        assert bank.site.client(Role.admin).get("/").status_code == 200
    finally:
        bank.provider.start()
    assert browser.get("/").raise_for_status().url.path == "/"


@pytest.mark.parametrize(
    ("withheld", "claim", "later_role"),
    [
        ("", "realm_access.roles", Role.analyst),
        ("id_token", "groups", Role.analyst),
        ("userinfo", "groups", Role.analyst),
        ("refresh_token", "groups", Role.analyst),
        ("refresh_token id_token", "realm_access.roles", Role.analyst),
        ("refresh_token userinfo", "groups", None),
    ],
)
def test_groups_are_checked_again_wherever_the_provider_gives_them(provider, tmp_path, withheld, claim, later_role):
    provider.register(callback := "http://127.0.0.1/callback")
    provider.set_user("fay", ADMINS, last_name=withheld)
    with closing(Database(Settings(home=tmp_path))) as database:
        sso = SingleSignOn(policy(provider, groups_claim=claim), database)
        with httpx.Client(timeout=90, trust_env=False, follow_redirects=True) as browser:
            answer = httpx.URL(at_the_provider(browser, "fay", sso.provider.sign_in_url("secret", callback))).params
        identity = sso.provider.identify("secret", callback, answer)
        assert ("refresh_token" in identity.tokens) != ("refresh_token" in withheld)
        due, fresh = sso.sign_in(identity), sso.sign_in(identity)
        assert sso.confirmed_user(due).role == Role.admin

        provider.set_user("fay", ANALYSTS)
        with database.writing() as connection:
            connection.execute(update(tables.sessions).filter_by(secret_hash=hashed(due)).values(confirmed_ms=0))
        assert getattr(sso.confirmed_user(due), "role", None) == later_role
        # A session that cannot be checked takes no other with it.
        assert sso.confirmed_user(fresh).role == (later_role or Role.admin)


@pytest.mark.parametrize(
    ("sso", "fault"),
    [
        ({"issuer": "http://login.invalid", "client_id": "a", "admin_groups": ["a"]}, "https://"),
        ({"issuer": "https://login.invalid", "client_id": "a"}, "admin_groups or analyst_groups"),
        ({"client_id": "a"}, "issuer"),
    ],
)
def test_incomplete_settings_are_refused(sso, fault):
    with pytest.raises(BadSetting, match=fault):
        load_settings(sso=sso)
