"""Finds the card numbers in each field of a transaction, and replaces them as that field requires."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.hashing import text_buffers
from fraudstream_core.pan import prefixes
from fraudstream_core.pan.attributes import Scrub, scrub_attributes, scrub_texts, without_secret_values
from fraudstream_core.pan.card_key import CardKey, CardPolicy, derive_key, fingerprint_of
from fraudstream_core.pan.card_numbers import LONG_DIGIT_RUN, CardNumbers, EmbeddedNumbers
from fraudstream_core.pan.cipher import BLOCK, ENCRYPTED_PREFIX, HASHED_PREFIX, TOKEN, TOKEN_PREFIX, CardCipher
from fraudstream_core.pan.masking import STARS, masked, starred
from fraudstream_schemas.columns import (
    ATTRIBUTE_PREFIX,
    TEXT_FIELDS,
    Array,
    matches,
    text_attribute,
    to_numpy,
    with_column,
)
from fraudstream_schemas.limits import MAX_TEXT_LENGTH

# Stands for the key's fingerprint where `cards.tokenise` is false.
NOT_TOKENISING = "none"

# Around the number in a card id: what is dropped as track data or padding, and what may stay in clear.
_TRACK_START, _TRACK_REST = r"^\s*(;|%?B)?$", r"(?s)^\s*([=^].*|[Dd][0-9]{4}.*|[Ff]*\??\s*)$"
_SAFE_PREFIX, _SAFE_SUFFIX = r"^(\D{0,40}[0-9]){0,2}\D{0,40}$", r"^\D{0,40}(0?[0-9]{1,2})?$"
_OTHER_TEXT_FIELDS = ("transaction_id", "original_id", *(name for name in TEXT_FIELDS if name != "card_id"))
_SCRUBBED_FIELDS = ("card_id", *_OTHER_TEXT_FIELDS, "attributes", "texts", "bin")


class CardTokens:
    """Gives values the form in which they are stored. The key is read, or made, only when a card number comes."""

    def __init__(self, policy: CardPolicy, home: Path) -> None:
        self.enabled, self.key = policy.tokenise, CardKey(policy, home)
        self._cipher = CardCipher(self._load_key)

    def fingerprint(self) -> str | None:
        """Returns the key's fingerprint, `NOT_TOKENISING`, or None while there is no key."""
        if not self.enabled:
            return NOT_TOKENISING
        key = self.key.read()
        return key and fingerprint_of(key)

    def makes_tokens(self) -> bool:
        """Whether tokenising is on and a key exists, so that card ids may be stored as tokens."""
        return self.enabled and bool(self.key.read())

    def entity_secret(self) -> bytes:
        """Returns the secret under which entities' values are hashed, after making a card key if there is none."""
        return derive_key(self._load_key(), "entities")

    def tokenise(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Returns the transactions without card numbers, security codes and PINs, and with their issuer prefixes.

        If that changes nothing, it is the same batch.
        """
        if not len(batch):
            return batch
        given = {name: batch[name] for name in _SCRUBBED_FIELDS}
        safe, names, cards, numbers = dict(given), list[str](), None, None

        def scrubber(field: str, own: CardNumbers | None) -> Scrub | None:
            return (lambda texts, rows: self._scrub(field, texts, own and own.take(rows))) if self.enabled else None

        if self.enabled:
            safe["card_id"], cards, numbers = self._tokenise_card_ids(given["card_id"])
            safe |= {name: self._scrub(name, given[name], cards) for name in _OTHER_TEXT_FIELDS}
        if given["attributes"].null_count < len(batch):
            safe["attributes"], names = scrub_attributes(given["attributes"], scrubber("attributes", cards))
        if given["texts"].null_count < len(batch):
            scrubbers = scrubber("attributes", numbers), scrubber(ATTRIBUTE_PREFIX, numbers)
            safe["texts"], text_names = scrub_texts(given["texts"], *scrubbers)
            names += text_names
        own = given["bin"]
        if own.null_count and "bin" in map(str.lower, names):
            own = pc.coalesce(own, text_attribute(batch, "bin"))
        found = self._prefixes(own, given["card_id"], numbers)
        if found is not given["bin"] and not found.equals(given["bin"]):
            safe["bin"] = found
        for name, column in safe.items():
            batch = batch if column is given[name] else with_column(batch, name, column)
        return batch

    def tokenise_column(self, field: str, values: pa.Array) -> pa.Array:
        """Returns the values of a field or of `attributes.NAME` as payments store them, or else the same array."""
        if field.startswith(ATTRIBUTE_PREFIX) and (safe := without_secret_values(values)) is not values:
            values = pc.if_else(values.is_valid(), safe.fill_null(STARS), None)
        if not self.enabled:
            return values
        return self._tokenise_card_ids(values)[0] if field == "card_id" else self._scrub(field, values, None)

    def text(self, field: str, value: str) -> str:
        return self.tokenise_column(field, _column(value))[0].as_py()

    def cards(self, ids: pa.Array) -> pa.Array:
        return self.tokenise_column("card_id", ids)

    def card(self, card_id: str) -> str:
        return self.text("card_id", card_id)

    def lookup_values(self, field: str, values: pa.Array) -> pa.Array:
        """Returns what `tokenise_column` does, but makes no key: without one, no stored value has been changed."""
        return self.tokenise_column(field, values) if self.fingerprint() else values

    def search_text(self, words: str, field: str = "card_id") -> str:
        """Returns a user's search, which may have one id a line, in its stored form and safe to show."""
        return self.masked("\n".join(self.lookup_values(field, _column(*words.split("\n"))).to_pylist()))

    def masked(self, text: str) -> str:
        return masked(text) if self.enabled else text

    def decrypt_ids(self, ids: pa.Array) -> pa.Array:
        """Decrypts transaction ids to what the bank sent. Only a decision may carry these."""
        if not (self.enabled and (encrypted := pc.starts_with(ids, ENCRYPTED_PREFIX)).true_count):
            return ids
        return _rewrite(ids, to_numpy(encrypted.fill_null(False)), self._cipher.decrypt_id)

    def encrypted_by_chance(self, ids: Iterable[pa.Array]) -> bool:
        """Whether only a minority of the long numeric ids were encrypted, which shows that they are no card numbers."""
        encrypted = plain = 0
        for part in ids:
            encrypted += pc.starts_with(part, ENCRYPTED_PREFIX).true_count
            plain += pc.match_substring_regex(part, LONG_DIGIT_RUN.pattern).true_count
        return 0 < encrypted < plain

    def stored_ids(self, transaction_id: str) -> list[str]:
        """Returns each id under which a transaction may be stored, which depends on its card. It makes no key."""
        given = _column(transaction_id)
        forms = (self.tokenise_column("transaction_id", given), self.label_ids(given)) if self.fingerprint() else ()
        return list(dict.fromkeys(form[0].as_py() for form in (*forms, given)))

    def label_ids(self, ids: pa.Array) -> pa.Array:
        """Returns labels' transaction ids as stored. A label names no card, so every long run of digits is hashed."""
        ids = self.decrypt_ids(ids)
        chosen = matches(ids, LONG_DIGIT_RUN.pattern)
        return _rewrite(ids, chosen, self._hash_digit_runs) if self.enabled and chosen.any() else ids

    def resolve_payees(self, merchant_ids: pa.Array, card_ids: pa.Array) -> pa.Array:
        """Returns the merchant ids, with the card's token for each that is one of these cards, as in a transfer."""
        merchant_ids = self.tokenise_column("merchant_id", merchant_ids)
        if not pc.starts_with(merchant_ids, HASHED_PREFIX).true_count:
            return merchant_ids
        numbers, gaps = self.partition_keys(card_ids.to_pylist()), ("", " ", "-")
        spellings = [gap.join(re.findall(".{1,4}", number)) for number in numbers for gap in gaps]
        found = pc.index_in(merchant_ids, self.tokenise_column("merchant_id", pa.array(spellings, pa.string())))
        return pc.coalesce(card_ids.take(pc.divide(found, len(gaps))), merchant_ids)

    def partition_keys(self, card_ids: list[str]) -> list[str]:
        """Returns the card ids with their numbers again, as the bank's producer keys them. Never store these."""
        tokens = {card_id: match for card_id in card_ids if (match := TOKEN.search(card_id))}
        if not (tokens and self.makes_tokens()):
            return card_ids
        numbers = self._cipher.detokenise(tokens)
        return [numbers.get(card_id, card_id) for card_id in card_ids]

    def _load_key(self) -> str:
        if not self.key.read():
            self.key.make()
        return self.key.read() or ""

    def _prefixes(self, own: pa.Array, card_ids: pa.Array, cards: CardNumbers | None) -> pa.Array:
        """Returns each row's issuer prefix: the bank's `own`, or else that of its number, masked number or token."""
        is_settled = own.null_count == len(own) or prefixes.are_short(own)
        if is_settled and not own.null_count:
            return own
        found, lengths = ([prefixes.of_numbers(cards)], cards.lengths) if cards else ([], np.zeros(len(own)))
        ends, data = text_buffers(card_ids)
        raw = data[ends[0] : ends[-1]].tobytes()
        if masked_ids := prefixes.of_masked(card_ids, raw):
            found, lengths = [*found, masked_ids[0]], np.where(lengths > 0, lengths, masked_ids[1])
        # A caller may send the token that it knows a card by, and so did the replays of earlier releases.
        if self.enabled and b"_" in raw and TOKEN_PREFIX.encode() in raw and (behind := self._numbers_behind(card_ids)):
            found, lengths = [*found, prefixes.of_numbers(behind)], np.where(lengths > 0, lengths, behind.lengths)
        if own.null_count < len(own):
            found.insert(0, own if is_settled else prefixes.truncated(own, lengths))
        return pc.coalesce(*found) if len(found) > 1 else found[0] if found else own

    def _numbers_behind(self, card_ids: pa.Array) -> CardNumbers | None:
        """Returns the number behind each id that holds one of this key's tokens, if any does."""
        distinct = card_ids.fill_null("").dictionary_encode()
        tokens = pc.extract_regex(distinct.dictionary, f"{TOKEN_PREFIX}(?P<block>{BLOCK})_").flatten()[0]
        if tokens.null_count == len(tokens) or not self.makes_tokens():
            return None
        return self._cipher.numbers_of(tokens).take(to_numpy(distinct.indices))

    def _tokenise_card_ids(self, ids: pa.Array) -> tuple[pa.Array, CardNumbers | None, CardNumbers | None]:
        """Returns the ids with tokens, the numbers that are a whole id, and those with the ones within an id."""
        numbers = CardNumbers.of(ids)
        if has_numbers := (is_number := numbers.lengths > 0).any():
            tokens = self._cipher.tokenise(numbers.take(is_number))
            if len(tokens) == len(ids):
                return tokens, numbers, numbers
            ids = pc.replace_with_mask(ids, pa.array(is_number), tokens)
        whole = every = numbers if has_numbers else None
        if found := EmbeddedNumbers.find(ids):
            tokenised = self._tokenise_embedded(ids.take(found.rows), found)
            ids = pc.replace_with_mask(ids, pa.array(found.row_mask(len(ids))), tokenised)
            every = CardNumbers(numbers.values.copy(), numbers.lengths.copy())
            every.values[found.rows], every.lengths[found.rows] = found.numbers
        return ids, whole, every

    def _tokenise_embedded(self, ids: pa.Array, found: EmbeddedNumbers) -> pa.Array:
        """Replaces the number within each id by its token. The rest of the id is hashed if it may hold a secret."""
        ends = text_buffers(ids)[0]
        cuts = np.append(np.column_stack([ends[:-1], ends[:-1] + found.starts, ends[:-1] + found.stops]), ends[-1])
        pieces = pa.StringArray.from_buffers(3 * len(ids), pa.py_buffer(cuts.astype(np.int32)), ids.buffers()[2])
        before = pc.replace_substring_regex(pieces.take(np.arange(0, len(pieces), 3)), _TRACK_START, "")
        after = pc.replace_substring_regex(pieces.take(np.arange(2, len(pieces), 3)), _TRACK_REST, "")
        tokens = self._cipher.tokenise(found.numbers)
        spliced = pc.binary_join_element_wise(before, tokens, after, "")
        if (unsafe := ~(matches(before, _SAFE_PREFIX) & matches(after, _SAFE_SUFFIX))).any():
            hashed = _rewrite(pc.binary_join_element_wise(before, after, "\n"), unsafe, self._cipher.keyed_hash)
            spliced = pc.if_else(unsafe, pc.binary_join_element_wise(tokens, hashed, "_"), spliced)
        return spliced

    def _scrub(self, field: str, texts: pa.Array, cards: CardNumbers | None) -> pa.Array:
        """Hides the number of each row's own card, and any that a scheme could issue. Without any, returns `texts`."""
        if texts.null_count == len(texts):
            return texts
        # A text attribute is hashed whole, since an expiry and a security code may follow the number.
        hash_text = self._cipher.keyed_hash if field.startswith(ATTRIBUTE_PREFIX) else self._hash_digit_runs
        if cards and (repeating := cards.repeated_in(texts)).any():
            texts = _rewrite(texts, repeating, hash_text)
        if found := EmbeddedNumbers.find(texts):
            # Ids must stay distinct. A keyword or a name need not, so it is masked, which takes no key.
            is_key = "_id" in field or field.startswith(ATTRIBUTE_PREFIX)
            hide = self._hide_id if field in ("transaction_id", "original_id") else hash_text if is_key else _mask
            texts = _rewrite(texts, found.row_mask(len(texts)), hide)
        return texts

    def _hash_digit_runs(self, text: str) -> str:
        """Hashes each long run of digits. The result depends on the text alone, so joins on it still work."""
        result = LONG_DIGIT_RUN.sub(lambda run: self._cipher.keyed_hash(run[0]), text)
        return result if len(result) <= MAX_TEXT_LENGTH else self._cipher.keyed_hash(text)

    def _hide_id(self, transaction_id: str) -> str:
        """Encrypts the id. It is hashed instead if its number stands among words, or it would grow too long."""
        result = self._cipher.encrypt_id(transaction_id)
        among_words = " " in transaction_id and not re.search("[0-9]{17}", transaction_id)
        return self._hash_digit_runs(transaction_id) if among_words or len(result) > MAX_TEXT_LENGTH else result


def abbreviate_token(card_id: str | None) -> str | None:
    """Shortens a token for a narrow column, keeping its last four digits. Any other id stays as it is."""
    return f"{card_id[:10]}…{card_id[-4:]}" if card_id and TOKEN.fullmatch(card_id) else card_id


def _rewrite(texts: pa.Array, chosen: Array, rewrite: Callable[[str], str]) -> pa.Array:
    distinct = texts.filter(chosen).dictionary_encode()
    changed = pa.array(map(rewrite, distinct.dictionary.to_pylist()), pa.string())
    return pc.replace_with_mask(texts, pa.array(chosen), changed.take(distinct.indices))


def _column(*texts: str) -> pa.Array:
    return pa.array([text.encode(errors="replace") for text in texts], pa.string())


def _mask(text: str) -> str:
    """Masks each long run of digits. Of a track, the number's last digits stay, since its own may be a secret."""
    return LONG_DIGIT_RUN.sub(lambda run: starred(re.split("[=^]", run[0])[0]), text)[:MAX_TEXT_LENGTH]
