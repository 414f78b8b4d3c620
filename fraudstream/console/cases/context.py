"""Loads a case's context from the archive: the nearest past cases, and the group of cards linked to its card."""

import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fraudstream.console.cases.background_cache import BackgroundCache
from fraudstream.investigation.known_features import known_features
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

_MAX_LINKED_DAYS, _MAX_LINKED_ROWS = 60, 1_000_000
_FIRST_WAIT_SECONDS = 1.0


@dataclass(frozen=True)
class CaseContext:
    neighbours: list[PastCase]
    # The card's group, if it has one: rows of `MEMBERS` with this card first, and rows of `LINKS`.
    members: list[dict[str, Any]]
    links: list[dict[str, Any]]
    # Whether the first search of the archive has ended.
    neighbours_ready: bool
    group_ready: bool


class CaseContextLoader:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._cases = BackgroundCache("past cases", partial(_load_past_cases, settings))
        self._groups = BackgroundCache("groups of cards", partial(_load_groups, settings))
        self._wait_until: float | None = None

    def load(self, alert: Alert) -> CaseContext:
        self._wait_for_first_results()
        ready = self._cases.ready.is_set(), self._groups.ready.is_set()
        cases, groups = self._cases.latest(), self._groups.latest()
        row = self._archived_row(alert) if cases else None
        neighbours = cases.nearest(row) if cases and row else []
        members, links = _group_of(groups, alert.card_id) if groups else ([], [])
        return CaseContext(neighbours, members, links, *ready)

    def _wait_for_first_results(self) -> None:
        """Starts both searches. Only the first page waits for them, briefly, which is enough for a small archive."""
        self._wait_until = self._wait_until or time.monotonic() + _FIRST_WAIT_SECONDS
        for cache in (self._cases, self._groups):
            cache.latest()
            cache.ready.wait(max(0, self._wait_until - time.monotonic()))

    def _archived_row(self, alert: Alert) -> pa.RecordBatch | None:
        day = day_start(to_ms(alert.event_time))
        # The page works without neighbours, and the background search logs what is wrong with the archive.
        with suppress(BadFile, OSError):
            for rows in _archive(self._settings).where("transaction_id", alert.transaction_id, [day]):
                return one_batch(rows[-1:])
        return None


def _archive(settings: Settings) -> Archive:
    return DataDir(settings.home).history(settings.label_delay.ms).transactions


def _load_past_cases(settings: Settings) -> PastCases | None:
    registry = DataDir(settings.home).registry
    versions = [live.model] if (live := registry.live()) else [record.version for record in registry.list_models()]
    return past_cases(settings, registry.read_bundle(versions[-1]).manifest.inputs) if versions else None


def _load_groups(settings: Settings) -> Groups | None:
    archive, parts, rows_left = _archive(settings), list[pa.Table](), _MAX_LINKED_ROWS
    for day in reversed(days := archive.days()[-_MAX_LINKED_DAYS:]):
        if rows_left > 0:
            archive.restrict(days, rows_left)
            parts.append(archive.read(day))
            rows_left -= len(parts[-1])
    tokens, entities = CardTokens(settings.cards, settings.home), known_features(settings).entities
    return find_groups(Payments.of(parts, tokens, entities)) if parts else None


def _group_of(groups: Groups, card_id: str | None) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    for card in groups.members.filter(pc.equal(groups.members["card_id"], pa.scalar(card_id, pa.string()))).to_pylist():
        members, links = (
            rows.filter(pc.equal(rows["group"], card["group"])).to_pylist() for rows in (groups.members, groups.links)
        )
        return sorted(members, key=lambda member: (member != card, -member["linked_cards"])), links
    return [], []
