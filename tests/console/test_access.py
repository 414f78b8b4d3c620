"""Who may do what."""

import re
import sys
from threading import Event

import pytest

from fraudstream.console.auth.roles import Role
from fraudstream.console.auth.throttle import SignInThrottle
from fraudstream.console.server import serve
from fraudstream.console.web import api
from fraudstream.console.web.pages import PAGES
from fraudstream.settings import Settings
from fraudstream_schemas.errors import BadSetting
from tests.console.support import alert, csrf_of, file

EVERYONE, USERS = {None, *Role}, set(Role)
ANALYSTS, SERVICES, ADMINS = {Role.analyst, Role.admin}, {Role.service, Role.admin}, {Role.admin}
ROUTES = {
    "GET /healthz": EVERYONE,
    "GET /sign-in": EVERYONE,
    "GET /sign-in/sso": EVERYONE,
    "GET /sign-in/callback": EVERYONE,
    "GET /openapi.json": USERS,
    "POST /v1/decisions": SERVICES,
    "GET /v1/alerts": ANALYSTS,
    "POST /v1/alerts/{transaction_id:path}/verdict": ANALYSTS,
    "POST /sign-out": ANALYSTS,
    "GET /account": ANALYSTS,
    "POST /account": ANALYSTS,
    "GET /": ANALYSTS,
    "POST /": ANALYSTS,
    "GET /cases/{case_id}": ANALYSTS,
    "POST /cases/{case_id}/claim": ANALYSTS,
    "POST /cases/{case_id}/release": ANALYSTS,
    "POST /cases/{case_id}/assign": ANALYSTS,
    "POST /cases/{case_id}/notes": ANALYSTS,
    "POST /cases/{case_id}/snooze": ANALYSTS,
    "POST /cases/{case_id}/wake": ANALYSTS,
    "POST /cases/{case_id}/skip": ANALYSTS,
    "POST /cases/{case_id}/undo/{batch}": ANALYSTS,
    "POST /cases/{case_id}/verdict": ANALYSTS,
    "GET /search": ANALYSTS,
    "POST /search": ANALYSTS,
    "GET /entities/{kind}": ANALYSTS,
    "POST /entities/{kind}": ANALYSTS,
    "GET /entities/{kind}/lists": ANALYSTS,
    "POST /entities/{kind}/block": ANALYSTS,
    "POST /payments/verdict": ANALYSTS,
    "POST /payments/undo/{batch}": ANALYSTS,
    "GET /team": ANALYSTS,
    "GET /rules": ANALYSTS,
    "POST /rules/preview": ANALYSTS,
    "POST /rules": ADMINS,
    "POST /rules/{name}/mode": ADMINS,
    "POST /rules/{name}/remove": ADMINS,
    "POST /rules/{name}/approve": ADMINS,
    "POST /rules/{name}/reject": ADMINS,
    "POST /rules/approval": ADMINS,
    "GET /lists": ANALYSTS,
    "POST /lists/search": ANALYSTS,
    "POST /lists": ADMINS,
    "POST /lists/remove": ADMINS,
    "GET /health": ANALYSTS,
    "POST /models/roll-back": ADMINS,
    "POST /models/promote": ADMINS,
    "GET /uploads": ANALYSTS,
    "POST /uploads": ANALYSTS,
    "GET /uploads/drafts/{draft_id}": ANALYSTS,
    "POST /uploads/drafts/{draft_id}": ANALYSTS,
    "GET /uploads/{upload_id}": ANALYSTS,
    "GET /uploads/{upload_id}/result.csv": ANALYSTS,
    "GET /audit": ADMINS,
    "GET /audit/{entry_id}": ADMINS,
    "POST /audit": ADMINS,
}


def request(client, route, **options):
    method, path = route.split()
    return client.request(method, re.sub(r"{.*?}", "1", path), **options)


def test_the_table_of_routes_is_complete():
    routes = [route for part in (api, *PAGES) for route in part.router.routes]
    assert {f"{method} {route.path}" for route in routes for method in route.methods} == {*ROUTES, "POST /sign-in"}


@pytest.mark.parametrize("role", [None, *Role])
def test_every_route_admits_its_roles_and_no_other(site, role):
    file(site.database, alert("1"))
    client = site.client(role)
    for route, admitted in ROUTES.items():
        response = request(client, route)
        to_sign_in = response.headers.get("location", "").startswith("/sign-in") and route != "POST /sign-out"
        if role in admitted:
            assert response.status_code in (200, 303, 404, 409, 422) and not to_sign_in, route
        elif role:
            assert response.status_code == 403, route
        else:
            assert response.status_code == 401 or response.headers["location"].startswith("/sign-in"), route
    assert [client.get(path).status_code for path in ("/docs", "/redoc")] == [404, 404]


def test_a_browser_changes_nothing_without_its_own_csrf_token(site):
    admin = site.users[Role.admin]
    (browser, _), (other, _) = (site.sign_in(admin.name, admin.password) for _ in range(2))
    foreign = csrf_of(other.get("/"))
    for route in [*(route for route in ROUTES if route.startswith("POST")), "POST /sign-in"]:
        assert [request(browser, route, data=form).status_code for form in ({}, {"csrf": foreign})] == [403, 403], route

    cookies = dict(browser.cookies)
    assert browser.post("/sign-out", data={"csrf": csrf_of(browser.get("/"))}).status_code == 303
    browser.cookies = cookies
    assert browser.get("/").status_code == 303


def test_failed_sign_ins_are_throttled(site):
    site.accounts.add("forgetful", Role.analyst, "test")
    statuses = [site.sign_in("forgetful", "wrong")[1].status_code for _ in range(6)]
    assert statuses[:3] == [401] * 3 and 429 in statuses


def test_the_wait_doubles_up_to_a_minute_and_covers_an_address_that_tries_many_names():
    throttle, now, waits = SignInThrottle(), 0, []
    while len(waits) < 7:
        if wait := throttle.attempt("name", "here", now):
            waits.append(wait)
            now += wait
    assert waits == [2, 4, 8, 16, 32, 60, 60]
    assert [throttle.attempt(f"name-{number}", "there", now) for number in range(21)] == [0] * 20 + [2]


def test_signing_in_leads_on_only_within_the_console(site):
    user = site.users[Role.analyst]
    for wanted, expected in (("/cases/1", "/cases/1"), ("//elsewhere.invalid", "/")):
        assert site.sign_in(user.name, user.password, f"/sign-in?next={wanted}")[1].headers["location"] == expected


def test_a_link_works_once_and_no_secret_is_stored_as_it_is(site):
    user, browser = site.accounts.add("linked", Role.analyst, "test"), site.client()
    link = site.accounts.link("linked", site.url, "test")
    assert browser.get(link, follow_redirects=True).url.path == "/"
    assert site.client().get(link).status_code == 401

    stored = b"".join(path.read_bytes() for path in site.detector.settings.home.glob("console/console.db*"))
    assert b"linked" in stored
    for secret in (user.token, user.password, link.split("=")[1], browser.cookies["fraudstream_session"]):
        assert secret.encode() not in stored


def test_new_secrets_end_the_old_ones(site):
    user = site.accounts.add("leaver", Role.analyst, "test")
    (browser, _), (other, _) = (site.sign_in(user.name, user.password) for _ in range(2))
    form = {"csrf": csrf_of(browser.get("/account")), "current": user.password, "new": "a much longer password"}
    form["submission"] = "1"
    assert "is changed" in browser.post("/account", data=form, follow_redirects=True).text
    assert other.get("/").status_code == 303
    assert site.accounts.has_password(user.name, form["new"])

    renewed = site.accounts.reset(user.name, "test")
    assert (browser.get("/").status_code, site.accounts.by_token(user.token)) == (303, None)
    site.accounts.remove(user.name, "test")
    assert site.accounts.by_token(renewed.token) is None


def test_without_its_extra_the_console_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(BadSetting, match=r"needs uvicorn.*install .\.\[console\]"):
        serve(Settings(), Event())
