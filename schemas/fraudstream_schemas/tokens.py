"""Replaces card numbers with tokens.

A token is the number enciphered as one AES block, and then its last four digits. So two cards never share one, a
column takes one call, and a token's partition is known wherever the key is. It is spelt in letters, so that nothing
takes it for a number again.
"""

import hmac
import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_schemas.card_key import CardKey, CardPolicy
from fraudstream_schemas.card_numbers import LONGEST, SHORTEST, CardNumbers, written_out
from fraudstream_schemas.columns import ATTRIBUTES, TEXT_FIELDS, Array, attribute_entries, numbers
from fraudstream_schemas.limits import MAX_TEXT_LENGTH
from fraudstream_schemas.masking import masked, starred

# The fingerprint of an installation whose ids are tokens already.
NOT_TOKENISING = "none"

_LETTERS = "bcdfghjkmnpqrstv"
_SPELL, _UNSPELL = str.maketrans("0123456789abcdef", _LETTERS), str.maketrans(_LETTERS, "0123456789abcdef")
_TOKEN = re.compile(f"tok_([{_LETTERS}]{{32}})_[0-9]{{4}}")
_TEMPLATE = np.frombuffer(b"tok_" + 32 * b"?" + b"_0000", np.uint8)
_LAST_FOUR = np.indices((10,) * 4, np.uint8).reshape(4, -1).T + ord("0")
_LONG_RUN = re.compile(f"[0-9](?:[^0-9A-Za-z]*[0-9]){{{SHORTEST - 1},}}")
_OTHER_TEXTS = ("transaction_id", *(name for name in TEXT_FIELDS if name != "card_id"))


class CardTokens:
    """The key is touched only when a card number comes."""

    def __init__(self, policy: CardPolicy, home: Path) -> None:
        self.enabled, self.key = policy.tokenise, CardKey(policy, home)

    def fingerprint(self) -> str | None:
        """Names the key without giving it away. None while there is no key."""
        if not self.enabled:
            return NOT_TOKENISING
        secret = self.key.read()
        return secret and _derived(secret, "fingerprint")[:8].hex()

    def rows(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Transactions without card numbers. Any other long id stays, though one in ten has a valid check digit."""
        if not self.enabled or not len(batch):
            return batch
        cards = batch["card_id"]
        found, changed = CardNumbers.of(cards), {}
        own = found if found.lengths.any() else None
        if own:
            changed["card_id"] = self._replaced(cards, own)
        for name in _OTHER_TEXTS:
            if (safe := self._cleared(name, texts := batch[name], own)) is not texts:
                changed[name] = safe
        if batch["attributes"].null_count < len(batch) and (safe := self._attributes(batch, own)) is not None:
            changed["attributes"] = safe
        for name, column in changed.items():
            batch = batch.set_column(batch.schema.get_field_index(name), batch.schema.field(name), column)
        return batch

    def cards(self, ids: pa.Array) -> pa.Array:
        found = CardNumbers.of(ids)
        return self._replaced(ids, found) if self.enabled and found.lengths.any() else ids

    def card(self, card_id: str) -> str:
        return self.cards(pa.array([card_id.encode(errors="replace")], pa.string()))[0].as_py()

    def sought(self, words: str) -> str:
        """Words, or one id a line, as they would be stored. Looking for a number makes no key."""
        lines = pa.array(words.encode(errors="replace").split(b"\n"), pa.string())
        return self.masked("\n".join((self.cards(lines) if self.fingerprint() else lines).to_pylist()))

    def masked(self, text: str) -> str:
        return masked(text) if self.enabled else text

    def label_ids(self, ids: pa.Array) -> pa.Array:
        """A label does not name its card, so every long run of digits in its id is taken for a card's number."""
        return self._disguised(ids, numbers(pc.match_substring_regex(ids, _LONG_RUN.pattern).fill_null(False)))

    def partition_keys(self, card_ids: list[str]) -> list[str]:
        """What the bank's own producer would key each card by. Only for choosing its partition."""
        spelt = {card: match[1] for card in card_ids if (match := _TOKEN.fullmatch(card))}
        if not (spelt and self.enabled and self.fingerprint()):
            return card_ids
        plain = self._cipher.decryptor().update(bytes.fromhex("".join(spelt.values()).translate(_UNSPELL)))
        blocks = zip(spelt, np.frombuffer(plain, ">u8").reshape(-1, 2).tolist(), strict=True)
        ours = {card: f"{value:0{length}}" for card, (length, value) in blocks if SHORTEST <= length <= LONGEST}
        return [ours.get(card, card) for card in card_ids]

    def _first_use(self) -> str:
        if not self.key.read():
            self.key.make()
        return self.key.read() or ""

    @cached_property
    def _secret(self) -> str:
        return self._first_use()

    @cached_property
    def _cipher(self) -> Any:
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        # Each number is a single block, and equal numbers must give equal tokens: that is what this mode does.
        return Cipher(algorithms.AES(_derived(self._secret, "cards")), modes.ECB())

    def _replaced(self, ids: pa.Array, found: CardNumbers) -> pa.Array:
        chosen = found.lengths > 0
        values = found.values[chosen]
        blocks = np.column_stack([found.lengths[chosen], values]).astype(">u8").tobytes()
        letters = self._cipher.encryptor().update(blocks).hex().translate(_SPELL).encode()
        spelt = np.tile(_TEMPLATE, (len(values), 1))
        spelt[:, 4:36] = np.frombuffer(letters, np.uint8).reshape(-1, 32)
        spelt[:, -4:] = _LAST_FOUR[values % 10_000]
        ends = np.arange(len(values) + 1, dtype=np.int32) * len(_TEMPLATE)
        tokens = pa.StringArray.from_buffers(len(values), pa.py_buffer(ends), pa.py_buffer(spelt))
        return tokens if len(tokens) == len(ids) else pc.replace_with_mask(ids, pa.array(chosen), tokens)

    def _cleared(self, field: str, texts: pa.Array, own: CardNumbers | None) -> pa.Array:
        """Without the number of each row's `own` card, or any that is plainly another's."""
        if own:
            texts = self._disguised(texts, own.repeated_in(texts))
        if (others := written_out(texts, is_id=field.endswith("_id"))) is None:
            return texts
        # A transaction's id must stay unique. The rest take no key, which a bank without numbers may not have shared.
        return self._disguised(texts, others) if field == "transaction_id" else _rewritten(texts, others, _starred)

    def _disguised(self, texts: pa.Array, chosen: Array) -> pa.Array:
        """Depends on the text alone, so that a transaction and its label still meet."""
        if not (self.enabled and chosen.any()):
            return texts
        key = _derived(self._secret, "texts")

        def reference(run: str) -> str:
            return f"ref_{hmac.digest(key, run.encode(), 'sha256')[:16].hex().translate(_SPELL)}"

        def disguised(text: str) -> str:
            result = _LONG_RUN.sub(lambda run: reference(run[0]), text)
            return result if len(result) <= MAX_TEXT_LENGTH else reference(text)

        return _rewritten(texts, chosen, disguised)

    def _attributes(self, batch: pa.RecordBatch, own: CardNumbers | None) -> pa.Array | None:
        """A whole number as long as a card's keeps the seven digits that a model sees of it. None if all are safe."""
        rows, names, values = attribute_entries(batch["attributes"])
        sizes = np.abs(values)
        long = np.flatnonzero((sizes >= 10.0 ** (SHORTEST - 1)) & (sizes <= 10.0**LONGEST))
        safe_names = self._cleared("attributes", names, own and CardNumbers(own.values[rows], own.lengths[rows]))
        if safe_names is names and not len(long):
            return None
        values = values.copy()
        values[long] = values[long].astype(np.float32)
        ends = pa.array(np.searchsorted(rows, np.arange(len(batch) + 1)), pa.int32())
        missing = batch["attributes"].is_null()
        return pa.MapArray.from_arrays(ends, safe_names, pa.array(values, from_pandas=True), ATTRIBUTES, mask=missing)


def in_brief(card_id: str | None) -> str | None:
    """For a narrow column, where a token would lose its last four digits."""
    return f"{card_id[:10]}…{card_id[-4:]}" if card_id and _TOKEN.fullmatch(card_id) else card_id


def _rewritten(texts: pa.Array, chosen: Array, rewrite: Callable[[str], str]) -> pa.Array:
    changed = pa.array(map(rewrite, texts.filter(chosen).to_pylist()), pa.string())
    return pc.replace_with_mask(texts, pa.array(chosen), changed)


def _starred(text: str) -> str:
    return _LONG_RUN.sub(lambda run: starred(run[0]), text)[:MAX_TEXT_LENGTH]


def _derived(secret: str, purpose: str) -> bytes:
    return hmac.digest(secret.encode(), f"fraudstream {purpose}".encode(), "sha256")
