"""How fast the queue and a case open with a million alerts stored: `python -m benchmarks.console_pages`."""

import time
from contextlib import closing
from http.client import HTTPConnection
from statistics import median

import numpy as np

from benchmarks.small_detector import running_console
from fraudstream.console.cases.builder import store_alerts
from fraudstream.console.db.database import Database
from fraudstream_schemas.events import Alert, Reason, Transaction
from fraudstream_schemas.time import to_datetime

ALERTS, CARDS, BATCH, REPEATS = 1_000_000, 400_000, 10_000, 20
PAGES = {
    "the queue": "/",
    "the queue, newest first": "/?order=newest",
    "the queue, page 1,000": "/?page=1000",
    "a search that finds a merchant": "/?q=m-1234",
    "a search that finds nothing": "/?q=nothing",
    "a filter that finds nothing": "/?view=mine",
    "a case of a card with history": "/cases/{case}",
    "`GET /v1/alerts`": "/v1/alerts",
}


def _fill(database: Database, known_cards: list[str], start_ms: int) -> None:
    """Stores alerts with the console's own code. Every case stays open, which is the worst for the queue."""
    random, cards = np.random.default_rng(0), [*known_cards, *(f"card-{number}" for number in range(CARDS))]
    reasons = [Reason("amount", 1, 3 - rank, f"reason number {rank} of this alert") for rank in range(3)]
    for first in range(0, ALERTS, BATCH):
        draws = random.integers(len(cards), size=BATCH), random.lognormal(4, 1, BATCH), random.random(BATCH)
        alerts = []
        for number, (card, amount, score) in enumerate(zip(*(each.tolist() for each in draws), strict=True), first):
            name, when = f"t-{number}", to_datetime(start_ms + 1000 * number)
            payment = Transaction(name, when, amount, cards[card], f"m-{number % 20_000}")
            versions = "model", "release", None, False, None, None, None
            alerts.append(Alert(name, cards[card], when, score, "review", *versions, payment, reasons))
        with database.writing() as connection:
            store_alerts(connection, alerts)


def main() -> None:
    with running_console() as (kafka, token, rest), closing(Database(kafka.settings)) as database:
        known_cards, start = rest.whole()["card_id"].unique().to_pylist(), time.perf_counter()
        _fill(database, known_cards, int(rest.times[0]))
        seconds = time.perf_counter() - start
        with database.reading() as connection:
            cases = dict(connection.exec_driver_sql("SELECT subject, id FROM cases").all())
        case = next(cases[card] for card in known_cards if card in cases)
        print(f"{ALERTS:,} alerts in {len(cases):,} open cases, stored at {ALERTS / seconds:,.0f} a second.\n")
        print(f"| Page | Median | Slowest of {REPEATS} |\n|---|---|---|")
        client = HTTPConnection(kafka.settings.listen)
        for name, address in PAGES.items():
            times = []
            for _ in range(REPEATS):
                start = time.perf_counter()
                client.request("GET", address.format(case=case), headers={"Authorization": f"Bearer {token}"})
                response = client.getresponse()
                assert response.read() and response.status == 200
                times.append(1000 * (time.perf_counter() - start))
            print(f"| {name} | {median(times):.0f} ms | {max(times):.0f} ms |")


if __name__ == "__main__":
    main()
