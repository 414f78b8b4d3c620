"""What the archive knows around an alert: the nearest past cases, and the cards that act together with its own."""

import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fraudstream.console.cases.background_cache import BackgroundCache
from fraudstream.investigation.links.groups import Groups, find_groups
from fraudstream.investigation.links.payments import Payments
from fraudstream.investigation.past_cases import PastCase, PastCases, past_cases
from fraudstream.settings import Settings
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_retrainer.store.archive import Archive
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_schemas.columns import one_batch
from fraudstream_schemas.errors import BadFile
from fraudstream_schemas.events import Alert
from fraudstream_schemas.time import day_start, to_ms

LINKED_DAYS, _LINKED_ROWS = 60, 1_000_000
_FIRST_WAIT_SECONDS = 1.0


@dataclass(frozen=True)
class Group:
    """Rows of `MEMBERS`, the card that was asked about first, and of `LINKS`."""

    members: list[dict[str, Any]]
    links: list[dict[str, Any]]


@dataclass(frozen=True)
class CaseContext:
    neighbours: list[PastCase]
    group: Group | None
    # Whether the first search of the archive has ended.
    neighbours_sought: bool
    group_sought: bool


class CaseContextLoader:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._cases = BackgroundCache("past cases", partial(_latest_cases, settings))
        self._groups = BackgroundCache("groups of cards", partial(_latest_groups, settings))
        self._patient_until: float | None = None

    def around(self, alert: Alert) -> CaseContext:
        self._wait_at_first()
        sought = self._cases.ready.is_set(), self._groups.ready.is_set()
        cases, groups = self._cases.latest(), self._groups.latest()
        row = self._archived(alert) if cases else None
        neighbours = cases.nearest(row) if cases and row else []
        return CaseContext(neighbours, _group_of(groups, alert.card_id) if groups else None, *sought)

    def _wait_at_first(self) -> None:
        """A small archive is searched in time for the first page."""
        self._patient_until = self._patient_until or time.monotonic() + _FIRST_WAIT_SECONDS
        for search in (self._cases, self._groups):
            search.latest()
            search.ready.wait(max(0, self._patient_until - time.monotonic()))

    def _archived(self, alert: Alert) -> pa.RecordBatch | None:
        day = day_start(to_ms(alert.event_time))
        # A case can be worked without its neighbours, and the search for them logs what is wrong.
        with suppress(BadFile, OSError):
            for rows in _archive(self._settings).where("transaction_id", alert.transaction_id, [day]):
                return one_batch(rows[-1:])
        return None


def _archive(settings: Settings) -> Archive:
    return DataDir(settings.home).history(settings.label_delay.ms).transactions


def _latest_cases(settings: Settings) -> PastCases | None:
    registry = DataDir(settings.home).registry
    versions = [live.model] if (live := registry.live()) else [entry.version for entry in registry.list_models()]
    return past_cases(settings, registry.read_bundle(versions[-1]).manifest.inputs) if versions else None


def _latest_groups(settings: Settings) -> Groups | None:
    archive, parts, room = _archive(settings), list[pa.Table](), _LINKED_ROWS
    for day in reversed(days := archive.days()[-LINKED_DAYS:]):
        if room > 0:
            archive.restrict(days, room)
            parts.append(archive.read(day))
            room -= len(parts[-1])
    return find_groups(Payments.of(parts, CardTokens(settings.cards, settings.home))) if parts else None


def _group_of(groups: Groups, card_id: str | None) -> Group | None:
    for card in groups.members.filter(pc.equal(groups.members["card_id"], pa.scalar(card_id, pa.string()))).to_pylist():
        members, links = (
            rows.filter(pc.equal(rows["group"], card["group"])).to_pylist() for rows in (groups.members, groups.links)
        )
        return Group(sorted(members, key=lambda member: (member != card, -member["linked_cards"])), links)
    return None
