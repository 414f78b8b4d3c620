"""What is under deploy/, against the product and against each file's own tool."""

import json
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import httpx
import kubernetes_validate
import pytest
import yaml
from typer.main import get_command

from fraudstream.cli.main import app
from fraudstream.sandbox.processes import free_ports
from fraudstream.settings import Settings, load_settings
from fraudstream_core.metrics import RoleHealth
from fraudstream_core.metrics_server import serving_metrics
from fraudstream_core.pan.tokens import CardTokens

DEPLOY = Path(__file__).parents[1] / "deploy"
ALERTS, KUBERNETES = DEPLOY / "prometheus/alerts.yml", DEPLOY / "kubernetes"
KUBERNETES_VERSION = "1.34"

WORKER, RETRAINER = '{role="aggregator+scorer",instance="a"}', '{role="retrainer",instance="b"}'
# An hour of a healthy detector, by the minute, in promtool's notation; and what changes in each kind of failure.
HEALTHY = {
    f"healthy{WORKER}": "1+0x60",
    f"healthy{RETRAINER}": "1+0x60",
    f"records_total{WORKER}": "0+6000x60",
    f"decisions_total{WORKER}": "0+6000x60",
    f"dead_letters_total{WORKER}": "0+6x60",
    f"restarts_total{WORKER}": "0+0x50 1+0x10",
    f"lag_records{WORKER}": "500+0x60",
    f"waiting_partitions{WORKER}": "0+0x60",
    f"split_cards{WORKER}": "0+0x60",
    f"entity_windows_short{WORKER}": "0+0x60",
    f"leading{RETRAINER}": "1+0x60",
    f"drift_alarm{RETRAINER}": "0+0x60",
    f"closed_until_seconds{RETRAINER}": "0+0x60",
    f"day_close_errors_total{RETRAINER}": "0+0x60",
    f"budget_overrun{RETRAINER}": "0+0x60",
}
FAILURES = {
    "NoWorker": {f"healthy{WORKER}": "1+0x20 stale"},
    "RoleUnhealthy": {f"healthy{RETRAINER}": "0+0x60"},
    "NoModel": {f"waiting_partitions{WORKER}": "3+0x60"},
    "FallingBehind": {f"lag_records{WORKER}": "0+1000x60"},
    "NoDecisions": {
        **{f"{name}_total{WORKER}": "9+0x60" for name in ("records", "decisions", "dead_letters")},
        f"lag_records{WORKER}": "3+0x60",
    },
    "DeadLetters": {f"dead_letters_total{WORKER}": "0+600x60"},
    "Restarting": {f"restarts_total{WORKER}": "0+1x60"},
    "SplitCards": {f"split_cards{WORKER}": "2+0x60"},
    "EntityWindowsShort": {f"entity_windows_short{WORKER}": "1+0x60"},
    "NoRetrainer": {f"leading{RETRAINER}": "0+0x60"},
    "DaysNotClosing": {f"closed_until_seconds{RETRAINER}": "31536000+0x60"},
    "DayCloseFailed": {f"day_close_errors_total{RETRAINER}": "0+0x30 1+0x30"},
    "BudgetOverrun": {f"budget_overrun{RETRAINER}": "1+0x60"},
    "Drift": {f"drift_alarm{RETRAINER}": "1+0x60"},
}


def run(tool, *arguments):
    assert shutil.which(tool), f"{tool} is not on PATH: run `make programs`"
    done = subprocess.run([tool, *map(str, arguments)], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def manifests():
    names = yaml.safe_load((KUBERNETES / "kustomization.yaml").read_text())["resources"]
    return [each for name in names for each in yaml.safe_load_all((KUBERNETES / name).read_text())]


def pods_of(resources):
    return [each["spec"]["template"]["spec"] for each in resources if each["kind"] == "Deployment"]


def test_every_metric_named_is_one_that_is_exported():
    address = f"127.0.0.1:{free_ports(1)[0]}"
    with serving_metrics(address, RoleHealth("any").metrics):
        exported = set(re.findall(r"^# TYPE (\w+)", httpx.get(f"http://{address}/metrics", trust_env=False).text, re.M))
    texts = "".join(path.read_text() for path in DEPLOY.glob("*/*"))
    named = {name.removesuffix("_bucket") for name in re.findall(r"\b(?:fraudstream|process)_\w+", texts)}
    assert "fraudstream_lag_records" in named and named <= exported


@pytest.mark.servers
def test_each_alert_fires_in_its_own_failure_and_in_no_other():
    def case(changes, firing):
        series = [{"series": f"fraudstream_{name}", "values": values} for name, values in (HEALTHY | changes).items()]
        expected = [{"labels": f'{{alertname="Fraudstream{name}"}}', "value": 1} for name in firing]
        query = {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": "1h",
            "exp_samples": expected,
        }
        return {"interval": "1m", "input_series": series, "promql_expr_test": [query]}

    (group,) = yaml.safe_load(ALERTS.read_text())["groups"]
    assert [rule["alert"] for rule in group["rules"]] == [f"Fraudstream{name}" for name in FAILURES]
    cases = [case({}, []), *(case(changes, [name]) for name, changes in FAILURES.items())]
    Path("cases.yml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": cases}))
    run("promtool", "test", "rules", "cases.yml")


@pytest.mark.servers
def test_the_dashboards_queries_are_promql():
    panels = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
    queries = [target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]]
    rules = [{"record": f"query:{number}", "expr": query} for number, query in enumerate(queries)]
    Path("rules.yml").write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    assert f"{len(queries)} rules found" in run("promtool", "check", "rules", "rules.yml")


@pytest.mark.servers
def test_the_built_manifests_fit_kubernetes_schemas_and_mount_what_exists():
    build = ("kustomize", "build") if shutil.which("kustomize") else ("kubectl", "kustomize")
    resources = list(yaml.safe_load_all(run(*build, KUBERNETES)))
    for resource in resources:
        kubernetes_validate.validate(resource, KUBERNETES_VERSION, strict=True)
    (settings,) = (each["metadata"]["name"] for each in resources if each["kind"] == "ConfigMap")
    for pod in pods_of(resources):
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        assert volumes["settings"]["configMap"]["name"] == settings
        assert {mount["name"] for each in pod["containers"] for mount in each["volumeMounts"]} == volumes.keys()


def test_the_containers_run_every_role_with_options_that_exist():
    command, roles = get_command(app).commands["run"], []
    for container in (each for pod in pods_of(manifests()) for each in pod["containers"]):
        options = command.make_context("run", container["args"][1:]).params
        assert int(options["metrics"].split(":")[1]) in [port["containerPort"] for port in container["ports"]]
        roles += options["roles"]
    assert sorted(roles) == ["aggregator", "console", "retrainer", "scorer"]


def test_only_labelled_namespaces_reach_the_console_and_anyone_its_metrics():
    (policy,) = (each["spec"] for each in manifests() if each["kind"] == "NetworkPolicy")
    (service,) = (each["spec"] for each in manifests() if each["kind"] == "Service")
    assert policy["podSelector"]["matchLabels"] == service["selector"]
    sources = {port["port"]: rule.get("from") for rule in policy["ingress"] for port in rule["ports"]}
    ports = [port for each in pods_of(manifests())[1]["containers"] for port in each["ports"]]
    assert {port["name"]: sources[port["containerPort"]] for port in ports} == {
        "http": [{"namespaceSelector": {"matchLabels": {"fraudstream-console": "allowed"}}}],
        "metrics": None,
        "metrics-console": None,
    }


def test_workers_scale_on_lag_up_to_the_number_of_partitions():
    (scaler,) = (each["spec"] for each in manifests() if each["kind"] == "HorizontalPodAutoscaler")
    settings = Settings(**tomllib.loads((KUBERNETES / "fraudstream.toml").read_text()))
    assert scaler["maxReplicas"] == settings.bus.partitions
    assert scaler["metrics"][0]["pods"]["metric"]["name"] == "fraudstream_lag_records"


def test_secrets_are_read_as_kubernetes_mounts_them(monkeypatch, tmp_path):
    def mount(path, name, text):
        folder = tmp_path / path.lstrip("/")
        (folder / "..2026_01_01").mkdir(parents=True)
        (folder / "..2026_01_01" / name).write_text(text)
        (folder / "..data").symlink_to("..2026_01_01")
        (folder / name).symlink_to(f"..data/{name}")

    (worker,) = pods_of(manifests())[0]["containers"]
    paths = {each["name"]: each["mountPath"] for each in worker["volumeMounts"]}
    written = (KUBERNETES / "fraudstream.toml").read_text()
    mount(paths["settings"], "fraudstream.toml", written.replace('"/run/', f'"{tmp_path}/run/'))
    mount(paths["card-key"], "card.key", "k" * 44)
    mount(paths["secrets"], "FRAUDSTREAM_REDIS_PASSWORD", "open sesame")
    for variable in worker["env"]:
        monkeypatch.setenv(variable["name"], f"{tmp_path}{variable['value']}")
    settings = load_settings()
    assert settings.redis_password.get_secret_value() == "open sesame"
    assert CardTokens(settings.cards, settings.home).key.read() == "k" * 44
