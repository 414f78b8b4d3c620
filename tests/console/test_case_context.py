"""A case's page, with an archive that holds a ring."""

import re
from threading import Event

import msgspec
import numpy as np
import pyarrow as pa
import pytest

from fraudstream.console.auth.roles import Role
from fraudstream.console.cases import background_cache
from fraudstream.console.cases.background_cache import BackgroundCache
from fraudstream.offline.files import train_file
from fraudstream_producer.stream import Stream
from fraudstream_schemas.columns import ROWS, TIME, batch_with_nulls
from fraudstream_schemas.errors import BadFile
from fraudstream_schemas.time import DAY_MS, MINUTE_MS, to_datetime
from tests.console.support import alert, file
from tests.support.detector import eventually

RING = ["c-1", "c-2", "c-3", "c-4", "c-5", "<b>c-6</b>"]


@pytest.fixture(scope="module")
def cases(site, stream):
    """The addresses of cases for two of the ring's cards, and for an outsider."""
    cards, end_ms = [*RING * 4, "c-7"], int(stream.times[-1])
    times = end_ms - DAY_MS * (1 + np.arange(len(cards))[::-1] // len(RING)) + MINUTE_MS * np.arange(len(cards))
    columns = {
        "transaction_id": [f"ring-{number}" for number in range(len(cards))],
        "event_time": pa.array(times, TIME),
        "amount": 300.0 + np.arange(len(cards)),
        "card_id": cards,
        "merchant_id": ["<i>shop</i>"] * len(cards),
        "device_id": ["<u>phone</u>"] * 4 + [None] * (len(cards) - 4),
    }
    rows, settings = pa.concat_batches([stream.whole(), batch_with_nulls(ROWS, columns)]), site.detector.settings
    train_file(Stream.of("ring", rows), settings, settings.home / "archive", end_ms, lambda rows: None, keep=True)
    for row in (18, 19, 24):
        file(
            site.database, msgspec.structs.replace(alert(f"ring-{row}", cards[row]), event_time=to_datetime(times[row]))
        )
    return {cards[row]: f"/cases/{number}" for number, row in enumerate((18, 19, 24), 1)}


def page_of(site, address):
    analyst = site.client(Role.analyst)
    return eventually(lambda: "Reload the page" not in (page := analyst.get(address).text) and page)


def section(page, name):
    return "".join(re.findall(rf'id="{name}">(.*?)</section>', page, re.DOTALL))


def test_a_case_shows_its_cards_group_with_their_cases(site, cases):
    group = section(page_of(site, cases["c-1"]), "group")
    assert "acts together with 5 other cards" in group and group.count("<circle") == 6
    assert f'href="{cases["c-2"]}"' in group and "c-7" not in group and "None" not in group
    assert "&lt;b&gt;c-6" in group and "&lt;u&gt;phone" in group and not re.search("<[biu]>", group)
    assert not section(page_of(site, cases["c-7"]), "group")


def test_a_case_shows_the_nearest_past_cases_with_their_outcomes(site, cases):
    past = section(page_of(site, cases["c-1"]), "past-cases")
    assert len(re.findall('class="badge (fraud|genuine)"', past)) == 5


def test_an_alert_that_is_not_archived_yet_says_so(site, cases):
    file(site.database, alert("fresh", "c-8"))
    assert "does not hold this payment yet" in page_of(site, "/cases/4")


def test_a_page_gets_the_last_result_while_the_next_is_slow_or_fails(monkeypatch, caplog):
    monkeypatch.setattr(background_cache, "_MIN_INTERVAL_SECONDS", 0)
    calls, go_on = [], Event()

    def work():
        calls.append(None)
        if len(calls) == 1:
            return "first"
        go_on.wait(60)
        raise BadFile("damaged")

    refreshed = BackgroundCache("things", work)
    eventually(lambda: refreshed.latest() and len(calls) == 2)
    assert [refreshed.latest() for _ in range(5)] == ["first"] * 5 and len(calls) == 2
    go_on.set()
    eventually(lambda: "Cannot find the things: damaged" in caplog.text)
    assert refreshed.latest() == "first"
