"""Where settings and secrets come from, and where they must never appear."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

from fraudstream.settings import load_settings
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.redis_client import connect_redis
from fraudstream_schemas.errors import BadSetting

SECRET = "hunter2"
# Stands for the address of a socket of the test's own, which answers nobody.
OURS = "<address>"


def test_client_settings_come_from_the_file_then_the_secrets_then_the_environment(monkeypatch):
    Path("fraudstream.toml").write_text(
        '[bus.client]\nsecurity.protocol = "SASL_SSL"\n"sasl.username" = "file"\nsasl.password = "file"\nlog_level = 3'
    )
    Path("secrets").mkdir()
    Path("secrets/FRAUDSTREAM_BUS__CLIENT__SASL_USERNAME").write_text("secrets\n")
    Path("secrets/FRAUDSTREAM_BUS__CLIENT__SASL_PASSWORD").write_text("secrets\n")
    Path("secrets/fraudstream_redis_password").write_text("007\n")
    Path("secrets/FRAUDSTREAM_SCHEMA_REGISTRY__CLIENT__BASIC_AUTH_USER_INFO").write_text("a:b")
    monkeypatch.setenv("FRAUDSTREAM_SECRETS", "secrets")
    monkeypatch.setenv("FRAUDSTREAM_BUS__CLIENT__SASL_PASSWORD", "1e5")

    settings = load_settings()

    expected = {"security.protocol": "SASL_SSL", "sasl.username": "secrets", "sasl.password": "1e5", "log_level": 3}
    assert settings.bus.client == expected
    assert settings.redis_password.get_secret_value() == "007"
    assert settings.schema_registry.client == {"basic.auth.user.info": "a:b"}
    assert not any(secret in f"{settings!r} {settings}" for secret in ("1e5", "007", "a:b"))


def test_a_child_on_the_sandbox_gets_none_of_the_banks_credentials(monkeypatch):
    Path("fraudstream.toml").write_text('label_delay = "3d"\n[bus.client]\n"security.protocol" = "SASL_SSL"')
    monkeypatch.setenv("FRAUDSTREAM_BUS__CLIENT__SASL_PASSWORD", SECRET)
    monkeypatch.setenv("FRAUDSTREAM_REDIS_PASSWORD", SECRET)
    variables = load_settings().on_sandbox("127.0.0.1:1", "redis://127.0.0.1:2").environment()
    script = "from fraudstream.settings import *; s = load_settings(); print(s.bus.client, s.label_delay)"

    assert subprocess.check_output([sys.executable, "-c", script], env=variables, text=True).strip() == "{} 3d"
    assert SECRET not in str(variables)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("REDIS", f"redis://{OURS}/{SECRET}@{OURS}", "percent-encode"),
        ("REDIS", f"redis://{OURS}#{SECRET}@{OURS}", "percent-encode"),
        ("REDIS", f"redis://127.0.0.1:{SECRET}", "wrong scheme, port or option"),
        ("REDIS", f"http://:{SECRET}@{OURS}", "wrong scheme, port or option"),
        ("REDIS", f"redis://{OURS}?{SECRET}=1", "wrong scheme, port or option"),
        ("REDIS", f"redis+sentinel://:{SECRET}@{OURS}", "redis+sentinel://"),
        ("SCHEMA_REGISTRY__URL", f"http://127.0.0.1:{SECRET}/x@{OURS}", "percent-encode"),
        ("KAFKA", f"user:{SECRET}@{OURS}", "hosts and ports only"),
        ("BUS__CLIENT__SASL_PASWORD", SECRET, "sasl.pasword"),
        ("BUS__CLIENT__SECURITY_PROTOCOL", SECRET, "security.protocol"),
        ("BUS__CLIENT__SASL_JAAS_CONFIG", f'password="{SECRET}";', "JAAS"),
        ("BUS__CLIENT", f'{{"sasl.password": "{SECRET}"', "bus"),
        ("BUS__CLIENT", f'{{"sasl.password": ["{SECRET}"]}}', "sasl.password"),
        ("BUS__SASL_PASSWORD", SECRET, "no such setting"),
        ("BUS__CLIENT__GROUP_ID", SECRET, "bus.namespace"),
        ("BUS__CLIENT__ENABLE_AUTO_COMMIT", "true", "guarantees"),
        ("BUS__CLIENT__ALLOW_AUTO_CREATE_TOPICS", "true", "guarantees"),
        ("SECRETS", SECRET, "must name a folder"),
        ("TOPICS__ALERTS", "fraud.transactions", "two purposes"),
        ("TOPICS__ALERTS", "^fraud.*", "not a topic's name"),
    ],
)
def test_a_bad_setting_is_named_and_its_secret_is_not(monkeypatch, name, value, cause):
    with socket.socket() as silent, pytest.raises(BadSetting) as raised:
        silent.bind(("127.0.0.1", 0))
        monkeypatch.setenv("FRAUDSTREAM_KAFKA", address := f"127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv(f"FRAUDSTREAM_{name}", value.replace(OURS, address))
        connect_redis(load_settings()) if name == "REDIS" else Kafka(load_settings()).admin
    assert cause in str(raised.value)
    assert SECRET not in str(raised.value)


def test_the_manuals_example_is_accepted():
    manual = (Path(__file__).parents[2] / "docs" / "connecting.md").read_text()
    Path("fraudstream.toml").write_text(manual.partition("```toml")[2].partition("```")[0])
    assert load_settings().bus.client["sasl.mechanism"] == "SCRAM-SHA-512"


def test_the_registrys_password_is_taken_out_of_its_urls():
    registry = load_settings(schema_registry={"url": "https://me:a%2Fb@one/api,https://me:a%2Fb@two"}).schema_registry
    assert registry.url.get_secret_value() == "https://one/api,https://two"
    assert registry.client == {"basic.auth.user.info": "me:a/b"}
