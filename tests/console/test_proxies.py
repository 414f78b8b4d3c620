"""The console behind an ingress, with the settings and variables of `deploy/kubernetes`."""

import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from starlette.testclient import TestClient

from fraudstream.console.app import create_app
from fraudstream.console.auth.proxies import behind_proxies
from fraudstream.console.auth.throttle import SignInThrottle
from fraudstream.settings import Settings
from fraudstream_core.pan.card_key import CardPolicy
from fraudstream_core.pan.tokens import CardTokens
from tests.console.support import csrf_of

KUBERNETES = Path(__file__).parents[2] / "deploy/kubernetes"
INGRESS, OUTSIDER = "10.244.1.7", "198.51.100.9"


@pytest.fixture
def app(monkeypatch, tmp_path):
    """In this process, so that a request can come from any address. Only the password `right` signs in."""
    pod = next(yaml.safe_load_all((KUBERNETES / "home.yaml").read_text()))["spec"]["template"]["spec"]
    variables = {each["name"]: each["value"] for each in pod["containers"][1]["env"]}
    monkeypatch.setenv("FORWARDED_ALLOW_IPS", variables["FORWARDED_ALLOW_IPS"])
    # The clock stands still, so that no wait runs out on a slow machine.
    monkeypatch.setattr("fraudstream.console.web.pages.sign_in.time", SimpleNamespace(monotonic=lambda: 0))
    settings = Settings(**tomllib.loads((KUBERNETES / "fraudstream.toml").read_text()))
    accounts = SimpleNamespace(sign_in=lambda name, password: "session" if password == "right" else None)
    tokens = CardTokens(CardPolicy(), tmp_path)
    console = SimpleNamespace(settings=settings, accounts=accounts, throttle=SignInThrottle(), tokens=tokens)
    console.rules = SimpleNamespace(values=SimpleNamespace(revealed=str))
    return behind_proxies(create_app(console), settings.console.proxy_hops)


def sign_in(app, peer, chain, name="someone", password="right"):
    """Over plain HTTP, and with no word of TLS from the proxy."""
    client = TestClient(app, client=(peer, 50_000), follow_redirects=False, headers={"X-Forwarded-For": chain})
    page = client.get("/sign-in")
    form = {"name": name, "password": password, "csrf": csrf_of(page)}
    return page, client.post("/sign-in", data=form, headers={"Cookie": page.headers["set-cookie"].split(";")[0]})


def test_both_cookies_are_secure(app):
    assert ["Secure" in each.headers["set-cookie"] for each in sign_in(app, INGRESS, "203.0.113.1")] == [True, True]


@pytest.mark.parametrize(
    ("peer", "chain", "neighbour"),
    [
        (INGRESS, "203.0.113.1", "203.0.113.2"),
        (INGRESS, "192.0.2.{}, 203.0.113.1", "203.0.113.2"),
        (INGRESS, "192.0.2.{}, 10.20.0.1", "10.20.0.2"),
        (INGRESS, "2001:db8:0:1::{}", "2001:db8:0:2::1"),
        (INGRESS, "::ffff:203.0.113.1", "::ffff:203.0.113.2"),
        (OUTSIDER, "192.0.2.{}", "192.0.2.1"),
    ],
)
def test_a_client_is_throttled_whatever_address_it_claims_and_its_neighbour_is_not(app, peer, chain, neighbour):
    tries = [sign_in(app, peer, chain.format(number), f"name-{number}", "wrong")[1] for number in range(21)]
    assert [each.status_code for each in tries] == [401] * 20 + [429]
    assert sign_in(app, INGRESS, neighbour)[1].status_code == 303
