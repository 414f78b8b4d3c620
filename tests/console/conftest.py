import shutil
from contextlib import closing

import pytest
from playwright.sync_api import expect, sync_playwright

from fraudstream.console.db.database import Database
from fraudstream.settings import Settings
from tests.console.support import Site, installation
from tests.support.card_numbers import VISA
from tests.support.postgres import postgres_server

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="session")
def postgres():
    with postgres_server() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.servers)])
def database_url(request):
    """The setting `console.database`, for an empty database of each kind."""
    return request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None


@pytest.fixture
def database(database_url, tmp_path):
    with closing(Database(Settings(home=tmp_path, console={"database": database_url}))) as opened:
        yield opened


@pytest.fixture(scope="module")
def site(servers, first_model, tmp_path_factory):
    """A running console, whose home holds a model. Workers are for a test to start."""
    with installation(servers, first_model, tmp_path_factory.mktemp("site")) as detector:
        yield Site(detector)


@pytest.fixture(scope="module")
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "Chromium is not on PATH: run `make programs`"
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def new_page(site, chromium):
    """Opens a browser, signed in if a user is named. A script's error or a foreign request fails the test."""
    errors = []

    def open_page(name=None, **options):
        page = chromium.new_context(base_url=site.url, **options).new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        page.on("request", lambda request: VISA in request.url and errors.append(request.url))
        page.on("request", lambda request: request.url.startswith(site.url) or errors.append(request.url))
        if name:
            page.goto(site.accounts.link(name, site.url, "test"))
        return page

    yield open_page
    for context in chromium.contexts:
        context.close()
    assert errors == []


@pytest.fixture
def page(new_page):
    return new_page()
