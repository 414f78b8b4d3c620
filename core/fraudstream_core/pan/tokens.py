"""Replaces card numbers with tokens.

A token is the number enciphered as one AES block, and then its last four digits. So two cards never share one, a
column takes one call, and a token's partition is known wherever the key is. It is spelt in letters, so that nothing
takes it for a number again. In another id, a number gives way to a keyed hash. A transaction's id is encrypted
instead, since its decision must carry it as it came.
"""

import hmac
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.hashing import text_buffers
from fraudstream_core.pan.card_key import CardKey, CardPolicy, derived, fingerprint_of
from fraudstream_core.pan.card_numbers import LONGEST, SHORTEST, CardNumbers, IssuedNumbers
from fraudstream_core.pan.card_secrets import is_card_secret, may_be_card_secret
from fraudstream_core.pan.masking import masked, starred
from fraudstream_schemas.columns import ATTRIBUTES, TEXT_FIELDS, Array, attribute_entries, to_numpy
from fraudstream_schemas.limits import MAX_TEXT_LENGTH

# The fingerprint of an installation whose ids are tokens already.
NOT_TOKENISING = "none"

_LETTERS = "bcdfghjkmnpqrstv"
_SPELL, _UNSPELL = str.maketrans("0123456789abcdef", _LETTERS), str.maketrans(_LETTERS, "0123456789abcdef")
_TOKEN = re.compile(f"tok_([{_LETTERS}]{{32}})_[0-9]{{4}}")
_TEMPLATE = np.frombuffer(b"tok_" + 32 * b"?" + b"_0000", np.uint8)
_LAST_FOUR = np.indices((10,) * 4, np.uint8).reshape(4, -1).T + ord("0")
_REFERENCE, _ENCRYPTED = "ref_", "enc_"
_ENCRYPTED_ID = re.compile(f"{_ENCRYPTED}((?:[{_LETTERS}]{{2}}){{{16 + SHORTEST},}})")
# With the rest of a magnetic stripe's first track, if that follows.
_LONG_RUN = re.compile(rf"[0-9](?:[^0-9A-Za-z]*[0-9]){{{SHORTEST - 1},}}(?:\^[^^]*\^\S*)?")
# Around the number in a card's id: what is dropped as part of a track or as padding, and what may stay in clear.
_TRACK_START, _TRACK_REST = r"^\s*(;|%?B)?$", r"(?s)^\s*([=^].*|[Dd][0-9]{4}.*|[Ff]*\??\s*)$"
_PREFIX, _SUFFIX = r"^(\D{0,40}[0-9]){0,2}\D{0,40}$", r"^\D{0,40}(0?[0-9]{1,2})?$"
_OTHER_TEXTS = ("transaction_id", *(name for name in TEXT_FIELDS if name != "card_id"))


class CardTokens:
    """The key is touched only when a card number comes."""

    def __init__(self, policy: CardPolicy, home: Path) -> None:
        self.enabled, self.key = policy.tokenise, CardKey(policy, home)

    def fingerprint(self) -> str | None:
        """None while there is no key."""
        if not self.enabled:
            return NOT_TOKENISING
        secret = self.key.read()
        return secret and fingerprint_of(secret)

    def makes_tokens(self) -> bool:
        """Whether tokenising is on and a key exists, so that card ids may be stored as tokens."""
        return self.enabled and bool(self.key.read())

    def rows(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Transactions without card numbers, security codes and PINs. The same batch if it had none."""
        if not len(batch):
            return batch
        changed, own = {}, None
        if self.enabled:
            changed["card_id"], own = self._cards(batch["card_id"])
            changed |= {name: self._cleared(name, batch[name], own) for name in _OTHER_TEXTS}
        if batch["attributes"].null_count < len(batch):
            changed["attributes"] = self._attributes(batch["attributes"], own)
        for name, column in changed.items():
            if column is not None:
                batch = batch.set_column(batch.schema.get_field_index(name), batch.schema.field(name), column)
        return batch

    def texts(self, field: str, values: pa.Array) -> pa.Array:
        """The values of a text field as `rows` stores them, for a list or a rule. The same array if none changes."""
        if not self.enabled:
            return values
        safe = self._cards(values)[0] if field == "card_id" else self._cleared(field, values, None)
        return values if safe is None else safe

    def text(self, field: str, value: str) -> str:
        return self.texts(field, _column(value))[0].as_py()

    def cards(self, ids: pa.Array) -> pa.Array:
        return self.texts("card_id", ids)

    def card(self, card_id: str) -> str:
        return self.text("card_id", card_id)

    def lookup_values(self, field: str, values: pa.Array) -> pa.Array:
        """As `texts`, for values that are only looked for, which is no reason to make a key."""
        return self.texts(field, values) if self.fingerprint() else values

    def sought(self, words: str, field: str = "card_id") -> str:
        """Words, or one id a line, as they would be stored."""
        lines = pa.array(words.encode(errors="replace").split(b"\n"), pa.string())
        return self.masked("\n".join(self.lookup_values(field, lines).to_pylist()))

    def masked(self, text: str) -> str:
        return masked(text) if self.enabled else text

    def as_sent(self, ids: pa.Array) -> pa.Array:
        """Transactions' ids as their caller knows them. Only a decision may carry these."""
        if not (self.enabled and (encrypted := pc.starts_with(ids, _ENCRYPTED)).true_count):
            return ids
        return _rewritten(ids, to_numpy(encrypted.fill_null(False)), self._decrypted)

    def encrypted_by_chance(self, ids: Iterable[pa.Array]) -> bool:
        """Whether most of the long numeric ids among these failed the check, which card numbers would have passed."""
        encrypted = plain = 0
        for part in ids:
            encrypted += pc.starts_with(part, _ENCRYPTED).true_count
            plain += pc.match_substring_regex(part, _LONG_RUN.pattern).true_count
        return 0 < encrypted < plain

    def stored_ids(self, transaction_id: str) -> list[str]:
        """Each id under which this transaction may be stored, which depends on its card. Makes no key."""
        given = _column(transaction_id)
        forms = (self.texts("transaction_id", given), self.label_ids(given)) if self.fingerprint() else ()
        return list(dict.fromkeys(form[0].as_py() for form in (*forms, given)))

    def label_ids(self, ids: pa.Array) -> pa.Array:
        """A label does not name its card, so every long run of digits in its id is taken for a card's number."""
        ids = self.as_sent(ids)
        chosen = to_numpy(pc.match_substring_regex(ids, _LONG_RUN.pattern).fill_null(False))
        return _rewritten(ids, chosen, self._disguised) if self.enabled and chosen.any() else ids

    def resolve_payees(self, merchant_ids: pa.Array, card_ids: pa.Array) -> pa.Array:
        """The merchants, with the token in place of each that is one of these cards, as in a transfer."""
        merchant_ids = self.texts("merchant_id", merchant_ids)
        if not pc.starts_with(merchant_ids, _REFERENCE).true_count:
            return merchant_ids
        plain = self.partition_keys(card_ids.to_pylist())
        spelt = [gap.join(re.findall(".{1,4}", number)) for number in plain for gap in ("", " ", "-")]
        places = pc.index_in(merchant_ids, self.texts("merchant_id", pa.array(spelt, pa.string())))
        return pc.coalesce(card_ids.take(pc.divide(places, 3)), merchant_ids)

    def partition_keys(self, card_ids: list[str]) -> list[str]:
        """What the bank's own producer would key each card by. Only for choosing its partition."""
        spelt = {card: match for card in card_ids if (match := _TOKEN.search(card))}
        if not (spelt and self.enabled and self.fingerprint()):
            return card_ids
        letters = "".join(match[1] for match in spelt.values())
        plain = self._cipher.decryptor().update(bytes.fromhex(letters.translate(_UNSPELL)))
        blocks = zip(spelt.items(), np.frombuffer(plain, ">u8").reshape(-1, 2).tolist(), strict=True)
        ours = {
            card: card.replace(match[0], f"{value:0{length}}")
            for (card, match), (length, value) in blocks
            if SHORTEST <= length <= LONGEST
        }
        return [ours.get(card, card) for card in card_ids]

    def _load_key(self) -> str:
        if not self.key.read():
            self.key.make()
        return self.key.read() or ""

    @cached_property
    def _secret(self) -> str:
        return self._load_key()

    @cached_property
    def _cipher(self) -> Any:
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        # Each number is a single block, and equal numbers must give equal tokens: that is what this mode does.
        return Cipher(algorithms.AES(derived(self._secret, "cards")), modes.ECB())

    @cached_property
    def _id_cipher(self) -> Any:
        from cryptography.hazmat.primitives.ciphers.aead import AESSIV

        return AESSIV(derived(self._secret, "ids 1") + derived(self._secret, "ids 2"))

    @cached_property
    def _reference_key(self) -> bytes:
        return derived(self._secret, "texts")

    def _tokens(self, found: CardNumbers) -> pa.Array:
        blocks = np.column_stack([found.lengths, found.values]).astype(">u8").tobytes()
        letters = self._cipher.encryptor().update(blocks).hex().translate(_SPELL).encode()
        spelt = np.tile(_TEMPLATE, (len(found.values), 1))
        spelt[:, 4:36] = np.frombuffer(letters, np.uint8).reshape(-1, 32)
        spelt[:, -4:] = _LAST_FOUR[found.values % 10_000]
        ends = np.arange(len(spelt) + 1, dtype=np.int32) * len(_TEMPLATE)
        return pa.StringArray.from_buffers(len(spelt), pa.py_buffer(ends), pa.py_buffer(spelt))

    def _cards(self, ids: pa.Array) -> tuple[pa.Array | None, CardNumbers | None]:
        """The ids with tokens, if any changes, and the numbers of those that are nothing but a number."""
        own: CardNumbers | None
        own, safe = CardNumbers.of(ids), ids
        if not own.lengths.any():
            own = None
        else:
            whole = own.lengths > 0
            tokens = self._tokens(CardNumbers(own.values[whole], own.lengths[whole]))
            if len(tokens) == len(ids):
                return tokens, own
            safe = pc.replace_with_mask(ids, pa.array(whole), tokens)
        if found := IssuedNumbers.within(safe):
            spliced = self._spliced(safe.take(found.rows), found)
            safe = pc.replace_with_mask(safe, pa.array(found.among(len(ids))), spliced)
        return None if safe is ids else safe, own

    def _spliced(self, ids: pa.Array, found: IssuedNumbers) -> pa.Array:
        """Each id with a token for its number. The rest stays where it tells cards apart and can hold no secret."""
        ends = text_buffers(ids)[0]
        cuts = np.append(np.column_stack([ends[:-1], ends[:-1] + found.starts, ends[:-1] + found.stops]), ends[-1])
        pieces = pa.StringArray.from_buffers(3 * len(ids), pa.py_buffer(cuts.astype(np.int32)), ids.buffers()[2])
        before, after = (
            pc.replace_substring_regex(pieces.take(np.arange(place, len(pieces), 3)), dropped, "")
            for place, dropped in ((0, _TRACK_START), (2, _TRACK_REST))
        )
        rest = pc.binary_join_element_wise(before, after, "\n")
        tokens = self._tokens(found.numbers)
        spliced = pc.binary_join_element_wise(before, tokens, after, "")
        harmless = pc.and_(pc.match_substring_regex(before, _PREFIX), pc.match_substring_regex(after, _SUFFIX))
        if harmless.false_count:
            hidden = _rewritten(rest, ~to_numpy(harmless), self._reference)
            spliced = pc.if_else(harmless, spliced, pc.binary_join_element_wise(tokens, hidden, "_"))
        return spliced

    def _cleared(self, field: str, texts: pa.Array, own: CardNumbers | None) -> pa.Array | None:
        """Without the number of each row's `own` card, or any that a scheme could issue. None if they had none."""
        if texts.null_count == len(texts):
            return None
        safe = texts
        if own and (repeating := own.repeated_in(texts)).any():
            safe = _rewritten(safe, repeating, self._disguised)
        if found := IssuedNumbers.within(safe):
            # An id must stay distinct. A keyword or a name need not, and so takes no key.
            hide = self._encrypted if field == "transaction_id" else self._disguised if "_id" in field else _starred
            safe = _rewritten(safe, found.among(len(safe)), hide)
        return None if safe is texts else safe

    def _reference(self, text: str) -> str:
        return _REFERENCE + hmac.digest(self._reference_key, text.encode(), "sha256")[:16].hex().translate(_SPELL)

    def _disguised(self, text: str) -> str:
        """Depends on the text alone, so that a transaction and its label, or a merchant and a list, still meet."""
        result = _LONG_RUN.sub(lambda run: self._reference(run[0]), text)
        return result if len(result) <= MAX_TEXT_LENGTH else self._reference(text)

    def _encrypted(self, transaction_id: str) -> str:
        """A number written out among words, and an id that would grow too long, are disguised for good instead."""
        result = _ENCRYPTED + self._id_cipher.encrypt(transaction_id.encode(), None).hex().translate(_SPELL)
        words = " " in transaction_id and not re.search("[0-9]{17}", transaction_id)
        return self._disguised(transaction_id) if words or len(result) > MAX_TEXT_LENGTH else result

    def _decrypted(self, transaction_id: str) -> str:
        """An id that only begins like ours, or is another key's, stays."""
        from cryptography.exceptions import InvalidTag

        if match := _ENCRYPTED_ID.fullmatch(transaction_id):
            with suppress(InvalidTag):
                return self._id_cipher.decrypt(bytes.fromhex(match[1].translate(_UNSPELL)), None).decode()
        return transaction_id

    def _attributes(self, attributes: pa.Array, own: CardNumbers | None) -> pa.Array | None:
        """A whole number as long as a card's keeps the seven digits that a model sees of it. None if all are safe."""
        distinct, largest = _survey(attributes)
        suspects = list(filter(may_be_card_secret, distinct))
        numbered = self.enabled and (largest >= 10.0 ** (SHORTEST - 1) or _LONG_RUN.search("x".join(distinct)))
        if not (suspects or numbered):
            return None
        rows, names, values = attribute_entries(attributes)
        sizes, kept, safe_names, safe_values = np.abs(values), np.ones(len(names), bool), None, values.copy()
        for name in suspects:
            kept &= ~(to_numpy(pc.equal(names, name)) & (is_card_secret(name) | (sizes > 1)))
        if numbered:
            long = (sizes >= 10.0 ** (SHORTEST - 1)) & (sizes <= 10.0**LONGEST)
            safe_values[long] = values[long].astype(np.float32)
            safe_names = self._cleared("attributes", names, own and CardNumbers(own.values[rows], own.lengths[rows]))
        if safe_names is None and kept.all() and np.array_equal(values, safe_values, equal_nan=True):
            return None
        ends = pa.array(np.searchsorted(rows[kept], np.arange(len(attributes) + 1)), pa.int32())
        names = (names if safe_names is None else safe_names).filter(kept)
        items = pa.array(safe_values[kept], from_pandas=True)
        return pa.MapArray.from_arrays(ends, names, items, ATTRIBUTES, mask=attributes.is_null())


def abbreviate_token(card_id: str | None) -> str | None:
    """For a narrow column, where a token would lose its last four digits."""
    return f"{card_id[:10]}…{card_id[-4:]}" if card_id and _TOKEN.fullmatch(card_id) else card_id


def _rewritten(texts: pa.Array, chosen: Array, rewrite: Callable[[str], str]) -> pa.Array:
    distinct = texts.filter(chosen).dictionary_encode()
    changed = pa.array(map(rewrite, distinct.dictionary.to_pylist()), pa.string())
    return pc.replace_with_mask(texts, pa.array(chosen), changed.take(distinct.indices))


def _survey(attributes: pa.Array) -> tuple[list[str], float]:
    """Their names, and the size of the largest value."""
    first, last = to_numpy(attributes.offsets)[[0, -1]]
    names, values = attributes.values[first:last].flatten()
    (ends, data), period, values = text_buffers(names), len(names) // len(attributes), to_numpy(values)
    data, size = data[ends[0] : ends[-1]], ends[period] - ends[0]
    # Most batches name the same attributes in every row, which is far quicker to confirm than to find.
    repeating = size and (ends[period:] - ends[:-period] == size).all() and (data[size:] == data[:-size]).all()
    largest = max(np.fmax.reduce(values, initial=0), -np.fmin.reduce(values, initial=0))
    return (names[:period] if repeating else names.unique()).to_pylist(), largest


def _column(text: str) -> pa.Array:
    return pa.array([text.encode(errors="replace")], pa.string())


def _starred(text: str) -> str:
    """A track's own last digits may be a security code, so the digits that stay are those before its separator."""
    return _LONG_RUN.sub(lambda run: starred(re.split("[=^]", run[0])[0]), text)[:MAX_TEXT_LENGTH]
