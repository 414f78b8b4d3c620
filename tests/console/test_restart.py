"""All that the console stores, across a restart and between two consoles."""

import re
from concurrent.futures import ThreadPoolExecutor

import msgspec
from sqlalchemy import func, select

from fraudstream.console.auth.roles import Role
from fraudstream.console.db import tables
from fraudstream.sandbox.processes import free_ports
from fraudstream_schemas.drift import DriftReport
from fraudstream_schemas.time import to_datetime
from tests.console.forms import score, upload
from tests.console.support import Site, alert, csrf_of, installation
from tests.support.card_numbers import VISA
from tests.support.detector import eventually
from tests.support.rows import NOON_MS, payment

DECISIONS_URL = "/v1/decisions?deadline_ms=60000"
FILE = f"id,time,amount,card,merchant\nfile-1,2026-03-02 12:00:05,7,{VISA},m-1\nfile-2,2026-03-02 12:00:06,9,c-2,m-2\n"
EMPTY_TABLES = {"unsent_labels", "held_verdicts", "viewers", "hashed_values"}


def sizes(site):
    with site.database.reading() as connection:
        counts = {name: select(func.count()).select_from(table) for name, table in tables.metadata.tables.items()}
        return {name: connection.scalar(count) for name, count in counts.items()}


def alerts_on(site):
    return site.client(Role.analyst).get("/v1/alerts?limit=1000").json()["alerts"]


def test_all_that_was_stored_is_there_after_a_restart_and_for_a_second_console(
    servers, first_model, database_url, tmp_path
):
    with installation(servers, first_model, tmp_path, database=database_url) as detector:
        workers, site, moment = detector.start("aggregator", "scorer"), Site(detector), to_datetime(NOON_MS)
        admin, bank = site.users[Role.admin], site.client(Role.service)
        browser, _ = site.sign_in(admin.name, admin.password)
        link = site.accounts.link(admin.name, site.url, "test")

        def post(address, **form):
            response = browser.post(address, data=form | {"csrf": csrf_of(browser.get("/"))})
            assert response.status_code == 303, response.text
            return response.headers["location"]

        post("/lists", list="block", field="card_id", values=VISA, note="reported stolen")
        post("/rules", name="watch", condition="amount == 77", action="review", mode="live")
        tries = (payment(f"try-{number}", amount=77, card="c-ruled") for number in range(10_000))
        eventually(lambda: bank.post(DECISIONS_URL, json=next(tries)).json()["decided_by"] == "rule:watch")
        answer = bank.post(DECISIONS_URL, json=(blocked := payment("blocked", card=VISA))).json()
        report = DriftReport(
            moment, moment, "m", 9_000, "alarm", 0.1, {"amount": 3.5}, ["amount"], "field broke", "in cents"
        )
        detector.send([msgspec.to_builtins(report)], detector.topics.drift)
        eventually(lambda: len(alerts_on(site)) == len(detector.read(detector.topics.alerts)))
        ruled, listed = (
            f"/cases/{number}" for number in (alerts_on(site)[-1]["case_id"], alerts_on(site)[0]["case_id"])
        )
        post(f"{ruled}/claim")
        post(f"{ruled}/notes", note="Called the holder")
        assert site.client(Role.analyst).post("/v1/alerts/blocked/verdict", json={"is_fraud": True}).is_success
        result = score(browser, upload(browser, "march.csv", FILE)).url.path
        download = browser.get(f"{result}/result.csv").text
        detector.wait_for(detector.topics.labels, 1)
        eventually(lambda: {name for name, size in sizes(site).items() if not size} == EMPTY_TABLES)
        before = alerts_on(site)

        def has_everything(console):
            def page(address):
                return browser.get(console.url + address).raise_for_status().text

            assert alerts_on(console) == before and [each["is_fraud"] for each in before].count(True) == 1
            assert console.client(Role.service).post(DECISIONS_URL, json=blocked).json() == answer
            assert console.client(Role.service).post(DECISIONS_URL, json=blocked | {"amount": 1}).status_code == 409
            assert console.sign_in(admin.name, admin.password)[1].status_code == 303
            assert "Called the holder" in page(ruled) and "blocked is fraud" in page(ruled) + page(listed)
            assert "amount == 77" in page("/rules") and "in cents" in page("/health")
            assert "reported stolen" in page("/lists") and "1 payment declined" in page("/lists")
            assert "march.csv" in page("/uploads") and "file-2" in page(result)
            assert page(f"{result}/result.csv") == download
            assert re.search("(?s)scored a file.*gave a verdict.*noted.*claimed.*a rule.*block list", page("/audit"))

        # With no worker, an answer can only come from the database.
        eventually(lambda: sizes(site)["answers"] == len(detector.read(detector.topics.decisions)))
        assert workers.stop() == 0
        site.crash()
        site.start()
        has_everything(site)
        assert site.client().get(link).status_code == 303

        detector.change(listen=f"127.0.0.1:{free_ports(1)[0]}")
        second = Site(detector, site.users)
        has_everything(second)
        for start in range(0, 200, 20):
            burst = [alert(f"both-{number}", f"both-{number % 7}") for number in range(start, start + 20)]
            detector.send(map(msgspec.to_builtins, burst), detector.topics.alerts)
        eventually(lambda: len(alerts_on(second)) == len(before) + 200)
        with site.database.reading() as connection:
            shared = connection.execute(select(tables.cases).where(tables.cases.c.subject.startswith("both-"))).all()
        assert (len(shared), sum(case.alerts for case in shared)) == (7, 200)

        def claim(console, role):
            return console.client(role).post(f"/cases/{shared[0].id}/claim").status_code

        with ThreadPoolExecutor(2) as pool:
            assert sorted(pool.map(claim, (site, second), (Role.analyst, Role.admin))) == [303, 409]

        def note(console):
            form = {"csrf": csrf_of(browser.get("/")), "submission": "one page", "note": "Sent twice"}
            return browser.post(f"{console.url}{ruled}/notes", data=form).headers["location"]

        with ThreadPoolExecutor(4) as pool:
            assert len(set(pool.map(note, (site, second) * 2))) == 1
        assert browser.get(ruled).text.count("Sent twice") == 1
        assert (site.child.stop(), second.child.stop()) == (0, 0)
