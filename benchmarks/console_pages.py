"""How fast pages open with a million alerts and ten million archived payments, all made up.

`python -m benchmarks.console_pages FOLDER` fills the folder, which takes some minutes, and uses it again the next time.
"""

import sys
import time
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from sqlalchemy import select

from benchmarks.small_detector import running_console, stream_and_model
from fraudstream.console.cases.builder import store_alerts
from fraudstream.console.db import tables
from fraudstream.console.db.database import Database
from fraudstream.console.entities.lookup import PaymentLookup
from fraudstream.offline.files import train_file
from fraudstream.settings import Settings
from fraudstream_retrainer.deployment.registry import ModelRecord
from fraudstream_retrainer.store.archive import concatenated
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_schemas.columns import LABELS, TIME, batch_with_nulls
from fraudstream_schemas.events import Alert, Reason, Transaction
from fraudstream_schemas.time import DAY_MS, day_start

DAYS, PAYMENTS_A_DAY, ALERT_SHARE, CARDS, MERCHANTS, REPEATS = 100, 100_000, 0.1, 400_000, 20_000, 20
# A day's files, as the retrainer's merges leave them: a large one, and ever smaller ones.
FILE_ENDS = (0.8, 0.92, 0.96, 0.98, 0.99, 0.995, 0.998, 1)
# Each request of a page with {n} is for another case or entity.
PAGES = {
    "the queue": "/",
    "the queue, oldest first": "/?order=oldest",
    "the queue, page 1,000": "/?page=1000",
    "the queue, a search that finds a merchant": "/?q=m-1234",
    "the queue, a search that finds nothing": "/?q=nothing&view=all",
    "the queue, a filter that finds nothing": "/?view=mine",
    "a case": "/cases/1{n}00",
    "a case of a card that Redis knows": "/cases/{case}",
    "a card": "/entities/card?id=card-1{n}",
    "a device": "/entities/device?id=device-1{n}",
    "a merchant with about 450 payments": "/entities/merchant?id=m-1{n}",
    "a merchant with a million payments": "/entities/merchant?id=m-0",
    "a payment": "/entities/payment?id=t-{n}-500",
    "`GET /v1/alerts`": "/v1/alerts",
    "the team's figures for 7 days": "/team",
}


def _fill(settings: Settings) -> None:
    """Writes the archive and the alerts with the product's own code. Every case stays open, which is the worst."""
    home, random = DataDir(settings.home), np.random.default_rng(0)
    with TemporaryDirectory() as folder:
        stream, cut_ms, _ = stream_and_model(Path(folder) / "first", cards=600)
        model = train_file(stream, settings, Path(folder) / "archive", cut_ms, lambda rows: None, keep=True)
        sample = DataDir(Path(folder)).history(0).transactions
        features = concatenated([sample.read(day) for day in sample.days()])
    home.registry.save(model.bundle, model.merchant_risk)
    home.registry.register(ModelRecord(model.bundle.version, model.bundle.manifest.training.as_of, "made up", True, ""))
    cards = pa.concat_arrays([stream.whole()["card_id"].unique(), _named("card-", np.arange(CARDS))])
    history = home.history(0)
    with closing(Database(settings)) as database:
        for day in range(DAYS):
            rows = _day(features, cards, day, day_start(cut_ms) - (DAYS - day) * DAY_MS, random)
            ends = [round(share * len(rows)) for share in FILE_ENDS]
            for number, (start, end) in enumerate(zip([0, *ends], ends, strict=False), 1 + day * len(ends)):
                history.transactions.add(rows[start:end])
                history.flush(number)
            frauds = rows.filter(pc.field("score") > 0.99).to_batches()[0]
            reported = {"transaction_id": frauds["transaction_id"], "reported_at": frauds["event_time"]}
            known = {"is_fraud": [True] * len(frauds), "source": ["bank"] * len(frauds)}
            history.labels.add(batch_with_nulls(LABELS, reported | known))
            with database.writing() as connection:
                store_alerts(connection, _alerts(rows.filter(pc.field("decision") != "allow")))


def _day(features: pa.Table, cards: pa.Array, day: int, start_ms: int, random: np.random.Generator) -> pa.Table:
    """Returns a day's payments, which take their features from simulated ones. One merchant has a tenth of them."""
    size = PAYMENTS_A_DAY
    holders, scores = random.integers(len(cards), size=size), random.permutation(size) / size
    columns = {
        "transaction_id": _named(f"t-{day}-", np.arange(size)),
        "event_time": pa.array(np.sort(start_ms + random.integers(DAY_MS, size=size)), TIME),
        "card_id": cards.take(holders),
        "merchant_id": _named("m-", random.integers(MERCHANTS, size=size) * (random.random(size) > 0.1)),
        "device_id": _named("device-", holders + random.integers(2, size=size)),
        "score": scores,
        "decision": pa.array(np.where(scores >= 1 - ALERT_SHARE, "review", "allow")),
    }
    rows = features.take(random.integers(len(features), size=size))
    return pa.table(dict(zip(rows.schema.names, rows.columns, strict=True)) | columns)


def _named(prefix: str, numbers: np.ndarray) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(numbers).cast(pa.string()), "")


def _alerts(rows: pa.Table) -> list[Alert]:
    reasons = [Reason("amount", 1, 3 - rank, f"reason number {rank} of this alert") for rank in range(3)]
    versions, alerts = ("model", "release", None, False, None, None, None), []
    names = ["transaction_id", "event_time", "amount", "card_id", "merchant_id", "device_id"]
    for row, score in zip(rows.select(names).to_pylist(), rows["score"].to_pylist(), strict=True):
        ids = row["transaction_id"], row["card_id"], row["event_time"]
        alerts.append(Alert(*ids, score, "review", *versions, Transaction(**row), reasons))
    return alerts


def _megabytes(folder: Path) -> str:
    return f"{sum(path.stat().st_size for path in folder.rglob('*.parquet')) / 1e6:,.0f} MB"


def main(home: Path) -> None:
    settings = Settings(home=home)
    if not (home / "filled").exists():
        if any(home.glob("*")):
            raise SystemExit(f"{home} is neither empty nor completely filled. Give a new folder.")
        _fill(settings)
        (home / "filled").touch()
    lookup, start = PaymentLookup(settings, lambda: settings.feature_set.entities), time.process_time()
    while lookup.sort_more():
        pass
    print(f"The archive takes {_megabytes(home / 'archive')}, and its sorted copies {_megabytes(home / 'console')}.")
    print(f"Writing those that were missing took {time.process_time() - start:.0f} s of CPU.\n")
    with running_console(home) as (kafka, token, rest), closing(Database(settings)) as database:
        with database.reading() as connection:
            is_known = tables.cases.c.subject.in_(rest.whole()["card_id"].unique().to_pylist())
            case = connection.scalar(select(tables.cases.c.id).where(is_known))
        client = HTTPConnection(kafka.settings.listen)

        def get(address: str) -> tuple[float, bytes]:
            start = time.perf_counter()
            client.request("GET", address, headers={"Authorization": f"Bearer {token}"})
            response = client.getresponse()
            page = response.read()
            assert response.status == 200, (address, response.status)
            return 1000 * (time.perf_counter() - start), page

        # A case's page is measured with its panels, which the first one starts to compute.
        while b"Reload the page" in get(f"/cases/{case}")[1]:
            time.sleep(1)
        print(f"| Page | Median | Slowest of {REPEATS} |\n|---|---|---|")
        for name, address in PAGES.items():
            times = [get(address.format(case=case, n=n))[0] for n in range(REPEATS)]
            print(f"| {name} | {median(times):.0f} ms | {max(times):.0f} ms |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
