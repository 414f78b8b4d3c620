"""Validates changes to the block and allow lists."""

from collections.abc import Collection, Mapping
from datetime import datetime
from functools import cache
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fraudstream.console.card_values import safe_search_text
from fraudstream.console.errors import Conflict, Forbidden, NotFound, RequestError, TooLarge, require_unchanged
from fraudstream.console.rules.publisher import Change, Published, Publisher, require_one_of
from fraudstream_core.pan.tokens import abbreviate_token
from fraudstream_schemas.columns import TEXT_FIELDS, TIME
from fraudstream_schemas.limits import MAX_TEXT_LENGTH
from fraudstream_schemas.time import Duration, wall_clock_ms
from fraudstream_scorer.rules.fields import TextField
from fraudstream_scorer.rules.hashing import HASH, is_hashed
from fraudstream_scorer.rules.lists import ENTRIES, LIST_NAMES
from fraudstream_scorer.rules.store import RuleSet, list_records

MAX_ENTRIES = 1_000_000
_NAMED_VALUES = 3


class LongerEntry(Conflict):
    """A value is on the other list for longer than its new entry would last. The user can send it with `replace`."""


def entry_state(entry: Mapping[str, Any]) -> dict[str, str]:
    """Returns what a page shows of an entry, for `require_unchanged`."""
    return {"The entry": f"on the {entry['list']} list {_lasting(entry['expires_at'])}"}


class ListStore:
    def __init__(self, publisher: Publisher) -> None:
        self._publisher, self._tokens = publisher, publisher.tokens
        self._language, self._values = publisher.language, publisher.values

    def search(self, entries: pa.Table, typed: str) -> tuple[str, pa.Table]:
        """Returns the search with its card numbers tokenised, and the list entries that contain it."""
        text = safe_search_text(typed, self._tokens, lambda text: len(self._containing(entries, text)) > 0)
        return text, self._containing(entries, text)

    def entries_of(self, field: TextField, value: str) -> list[dict[str, Any]]:
        """Returns the entries of one value as payments have it, in the form of `shown`."""
        entries = self._publisher.read().entries
        return self.shown(entries.filter(_holds(entries, field.name, self._values.forms(pa.array([value])))))

    def shown(self, entries: pa.Table) -> list[dict[str, Any]]:
        """Returns the entries as people know them, with their entities' names and what was typed for each hash."""
        columns, names = entries.to_pydict(), cache(self._language.field_name)
        columns |= {name: self._values.revealed_all(columns[name]) for name in ("value", "note", "author")}
        return pa.table(columns | {"field": list(map(names, columns["field"]))}, ENTRIES).to_pylist()

    def add_entries(
        self,
        name: str,
        field: str,
        values: Collection[str],
        ttl: str,
        note: str,
        by: str,
        not_card_numbers: bool,
        replace: bool = False,
    ) -> Published:
        """Puts the values on the list `name`, and drops expired entries.

        An entry gives way only to one that lasts as long, unless `replace`. A longer one on this list stays, and a
        longer one on the other list raises `LongerEntry`.
        """
        require_one_of("list", name, LIST_NAMES)
        if len(note) > MAX_TEXT_LENGTH:
            raise TooLarge(f"A note has at most {MAX_TEXT_LENGTH} characters")
        expiry = pa.scalar(wall_clock_ms() + _ttl_ms(ttl) if ttl else None, TIME)
        text_field, plain = self._read(field, values, not_card_numbers)
        field, listed = text_field.name, self._values.stored(text_field, plain)
        note, author = self._values.hidden(self._tokens.masked(note), text_field), self._values.user(by)
        same = {"list": name, "field": field, "expires_at": expiry, "note": note, "author": author}
        label = self._language.field_name(field)

        def build(before: RuleSet) -> Change:
            if before.approvals.required and name == "block" and self._language.is_shared_by_many(text_field, plain):
                raise Forbidden(f"Blocking by {label} declines as widely as a rule. Write one, for a second admin.")
            entries = before.entries.filter(_outlasts(before.entries, pa.scalar(wall_clock_ms(), TIME)))
            if listed is not plain:
                # Earlier entries of these values may be in clear.
                hashed = listed.take(pc.index_in(entries["value"], plain))
                stored = pc.if_else(_holds(entries, field, plain), hashed, entries["value"])
                entries = entries.set_column(ENTRIES.get_field_index("value"), "value", stored)
            present = entries.filter(_holds(entries, field, listed))
            longer = present.filter(_outlasts(present, expiry)) if ttl and not replace else present[:0]
            if len(opposed := longer.filter(pc.field("list") != name)):
                raise LongerEntry(
                    f"Nothing was added. On the {opposed['list'][0]} list for longer: {_named(opposed['value'])}. "
                    "To end that, an admin ticks Replace, or passes --replace."
                )
            added = listed.filter(pc.invert(pc.is_in(listed, longer["value"])))
            new = pa.table({key: pa.repeat(each, len(added)) for key, each in same.items()} | {"value": added}, ENTRIES)
            after = pa.concat_tables([new, entries.filter(pc.invert(_holds(entries, field, added)))])
            if len(after) > MAX_ENTRIES:
                raise TooLarge(f"The lists would hold {len(after):,} entries; the limit is {MAX_ENTRIES:,}")
            effects = {
                f"Added to the {name} list {f'for {ttl}' if ttl else 'for good'}": added,
                "Taken off the other list": present.filter(pc.field("list") != name)["value"],
                "Left as it was, listed for longer": longer["value"],
            }
            return _change(before, after, f"added to the {name} list", label, effects)

        return self._publisher.publish(by, build)

    def remove_entries(self, field: str, values: Collection[str], by: str, seen: Mapping[str, str] = {}) -> Published:
        """Takes the values off the lists. `seen` is the `entry_state` that a page showed for the one value."""
        text_field, plain = self._read(field, values, None)
        listed = self._values.forms(plain)

        def build(before: RuleSet) -> Change:
            removed = before.entries.filter(is_removed := _holds(before.entries, text_field.name, listed))
            require_unchanged(seen, entry_state(removed[:1].to_pylist()[0]) if len(removed) else {})
            if not len(removed):
                raise NotFound(f"No list holds {field} {_named(plain)}")
            by_list = {name: removed.filter(pc.field("list") == name)["value"] for name in LIST_NAMES}
            effects = {f"Taken off the {name} list": values for name, values in by_list.items()}
            after = before.entries.filter(pc.invert(is_removed))
            return _change(before, after, "removed from the lists", field, effects)

        return self._publisher.publish(by, build)

    def _read(self, field: str, values: Collection[str], not_card_numbers: bool | None) -> tuple[TextField, pa.Array]:
        """Returns the field and its distinct values as payments have them. `not_card_numbers` is None for a removal."""
        if field not in TEXT_FIELDS:
            # It may be an entity of the live model.
            self._publisher.read()
        text_field, lines = (
            self._language.field(field, adding=not_card_numbers is not None),
            pa.array(values, pa.string()),
        )
        limit = (MAX_TEXT_LENGTH + 1) * len(text_field.entity.fields) - 1
        if (too_long := pc.greater(pc.utf8_length(lines), limit)).true_count:
            raise TooLarge(f"Line {pc.index(too_long, True).as_py() + 1} is longer than {limit} characters")
        return text_field, _distinct(self._language.values(text_field, lines, not_card_numbers))

    def _containing(self, entries: pa.Table, text: str) -> pa.Table:
        found, hashed = (
            pc.match_substring(entries["value"], text, ignore_case=True),
            is_hashed(entries["value"].combine_chunks()),
        )
        if text and hashed.true_count and not HASH.fullmatch(text):
            found = pc.if_else(hashed, pc.is_in(entries["value"], self._values.containing(text)), found)
        return entries.filter(found)


def _change(before: RuleSet, after: pa.Table, action: str, field: str, effects: Mapping[str, pa.Array]) -> Change:
    """Returns the change, whose audit entry has every value of each effect, and whose summary the first few."""
    effects = {effect: values for effect, values in effects.items() if len(values)}
    detail = "\n".join(f"{effect}: {field} {', '.join(values.to_pylist())}" for effect, values in effects.items())
    summary = " ".join(f"{effect}: {_named(values)}." for effect, values in effects.items())
    return Change(list_records(before.version + 1, after), action, detail, summary)


def _distinct(values: pa.Array) -> pa.Array:
    distinct = values.filter(pc.not_equal(values, "")).unique()
    if not 0 < len(distinct) <= MAX_ENTRIES:
        raise RequestError(f"Give from 1 to {MAX_ENTRIES:,} values")
    return distinct


def _ttl_ms(ttl: str) -> int:
    try:
        return Duration(ttl).ms
    except ValueError as error:
        raise RequestError(str(error)) from error


def _holds(entries: pa.Table, field: str, values: pa.Array) -> pa.ChunkedArray:
    return pc.and_(pc.equal(entries["field"], field), pc.is_in(entries["value"], values))


def _outlasts(entries: pa.Table, time: pa.Scalar) -> pa.ChunkedArray:
    return pc.greater(entries["expires_at"], time).fill_null(True)


def _lasting(expiry: datetime | None) -> str:
    return f"until {expiry:%Y-%m-%d %H:%M}" if expiry else "for good"


def _named(values: pa.Array) -> str:
    rest = f" and {len(values) - _NAMED_VALUES:,} more" if len(values) > _NAMED_VALUES else ""
    return ", ".join(str(abbreviate_token(each)) for each in values[:_NAMED_VALUES].to_pylist()) + rest
