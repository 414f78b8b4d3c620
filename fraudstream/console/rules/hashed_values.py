"""Keeps personal values off the control topic, which gets their keyed hashes. The database keeps what was typed."""

import re

import pyarrow as pa
import pyarrow.compute as pc
from sqlalchemy import select

from fraudstream.console.auth.roles import SHELL
from fraudstream.console.db.database import Database, upsert
from fraudstream.console.db.tables import hashed_values
from fraudstream_aggregator.features.entities import OWN_FIELDS
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_scorer.rules.fields import TextField
from fraudstream_scorer.rules.hashing import HASH, TextHasher, is_hashed

_EMAIL = r"[^\s@]@[^\s@]"
# In free text, an IP address or an international phone number counts too.
_PERSONAL = re.compile(rf"{_EMAIL}|\b\d{{1,3}}(\.\d{{1,3}}){{3}}\b|(?i:(:[0-9a-f]{{0,4}}){{3}})|\+\d[\d ().-]{{7}}")
_ROWS_AT_ONCE = 10_000


class HashedValues:
    def __init__(self, tokens: CardTokens, database: Database) -> None:
        self._tokens, self._database, self._hasher = tokens, database, TextHasher(tokens.entity_secret)

    def is_personal(self, field: TextField) -> bool:
        """Whether all its values are hashed. A device's are once there is a key, so that none is made for them."""
        return field.name not in OWN_FIELDS or (field.name == "device_id" and bool(self._tokens.key.read()))

    def stored(self, field: TextField, values: pa.Array) -> pa.Array:
        """Returns the values with a hash for each that is personal, as an e-mail address is in any field."""
        personal = pc.not_equal(values, "") if self.is_personal(field) else pc.match_substring_regex(values, _EMAIL)
        if not (chosen := pc.and_not(personal, is_hashed(values))).true_count:
            return values
        hashes = self._hasher.hashed(plain := values.filter(chosen))
        self._remember(hashes.to_pylist(), plain.to_pylist())
        return pc.replace_with_mask(values, chosen, hashes)

    def forms(self, values: pa.Array) -> pa.Array:
        """Returns every form in which the values may be listed: as they are, or hashed under this key or an earlier."""
        query = select(hashed_values.c.hash).where(hashed_values.c.value.in_(values[:_ROWS_AT_ONCE].to_pylist()))
        with self._database.reading() as connection:
            forms = [values, pa.array(connection.scalars(query).all(), pa.string())]
        return pa.concat_arrays([*forms, self._hasher.hashed(values)] if self._tokens.key.read() else forms)

    def stored_search(self, field: TextField, text: str) -> str:
        if HASH.fullmatch(text) or not text or not (self.is_personal(field) or "@" in text):
            return text
        self._remember([hashed := self._hasher.hashed_search(text)], [text])
        return hashed

    def hidden(self, text: str, about: TextField | None = None) -> str:
        """Returns the text, or its hash if it may be personal. `about` is the field of a note's entry."""
        if HASH.fullmatch(text) or not (_PERSONAL.search(text) or (text and about and self.is_personal(about))):
            return text
        self._remember([hashed := self._hasher.hashed(pa.array([text]))[0].as_py()], [text])
        return hashed

    def user(self, name: str) -> str:
        """Returns a user's name as it is stored. That of a command's user keeps its prefix."""
        return SHELL * name.startswith(SHELL) + self.hidden(name.removeprefix(SHELL))

    def revealed(self, text: str) -> str:
        """Returns the text with the value of each hash that this database knows."""
        return self.revealed_all([text])[0]

    def revealed_all(self, texts: list[str]) -> list[str]:
        hashes, values = HASH.findall("\n".join(filter(None, texts))), dict[str, str]()
        for start in range(0, len(hashes), _ROWS_AT_ONCE):
            query = select(hashed_values).where(hashed_values.c.hash.in_(hashes[start : start + _ROWS_AT_ONCE]))
            with self._database.reading() as connection:
                values.update((row.hash, row.value) for row in connection.execute(query))
        return [text and HASH.sub(lambda match: values.get(match[0], match[0]), text) for text in texts]

    def containing(self, text: str) -> pa.Array:
        """Returns the hashes of the values that contain the text, and its own in case the database lacks it."""
        query = select(hashed_values.c.hash).where(hashed_values.c.value.icontains(text, autoescape=True))
        with self._database.reading() as connection:
            found = pa.array(connection.scalars(query).all(), pa.string())
        if not self._tokens.key.read():
            return found
        return pa.concat_arrays([found, self._hasher.hashed(pa.array([text, text.lower()]))])

    def _remember(self, hashes: list[str], values: list[str]) -> None:
        pairs = sorted(zip(hashes, values, strict=True))
        # In pieces, so that a long list does not keep the analysts' own writes waiting.
        for start in range(0, len(pairs), _ROWS_AT_ONCE):
            rows = [{"hash": hashed, "value": value} for hashed, value in pairs[start : start + _ROWS_AT_ONCE]]
            with self._database.writing() as connection:
                connection.execute(upsert(connection, hashed_values).on_conflict_do_nothing(), rows)
