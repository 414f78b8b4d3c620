"""Keyed hashes that stand for personal values, such as e-mail addresses, in rules and lists.

A value is written as `hash_` and 16 letters. A text that a rule searches for also has its length in bytes, so that
a worker can hash each piece of that length. The hash is SipHash-2-4. An entity's key would not do, since it starts
from a fingerprint that can be forged, and a forged value must not get onto the allow list.
"""

import re
from collections.abc import Callable
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.hashing import read_only, text_buffers
from fraudstream_core.kernels import inlined, kernel
from fraudstream_schemas.columns import Array

_PREFIX, _LETTERS = "hash_", "bcdfghjkmnpqrstv"
HASH = re.compile(f"{_PREFIX}[{_LETTERS}]{{16}}(?:_[0-9]{{1,4}})?")
_WIDTH, _CODES = len(_PREFIX) + 16, np.frombuffer(_LETTERS.encode(), np.uint8)


class TextHasher:
    """Hashes texts under the secret that `load_secret` returns, which is called only once it is needed."""

    def __init__(self, load_secret: Callable[[], bytes]) -> None:
        self.load_key = cache(lambda: read_only(np.frombuffer(load_secret(), "<u8", 2)))

    def numbers(self, texts: pa.Array) -> Array:
        """Returns each text's hash as an int64, which is 0 for a missing or empty text."""
        return _hash_each(self.load_key(), *text_buffers(texts.fill_null("") if texts.null_count else texts))

    def hashed(self, texts: pa.Array) -> pa.Array:
        return written(self.numbers(texts))

    def hashed_search(self, text: str) -> str:
        return f"{self.hashed(pa.array([text]))[0]}_{len(text.encode())}"

    def search(self, texts: pa.Array, hashed: str, at_start: bool, at_end: bool) -> Array:
        """Returns which texts contain what `hashed_search` made `hashed` from, at their start or end if so asked."""
        wanted, length = as_numbers(pa.array([hashed[:_WIDTH]]))[0], int(hashed[_WIDTH + 1 :])
        return _search(self.load_key(), *text_buffers(texts.fill_null("")), wanted, length, at_start, at_end)


def is_hashed(texts: pa.Array) -> pa.Array:
    """Returns which texts are the hash of a whole value."""
    if not (prefixed := pc.starts_with(texts, _PREFIX)).true_count:
        return prefixed
    return pc.match_substring_regex(texts, f"^{_PREFIX}[{_LETTERS}]{{16}}$")


def written(numbers: Array) -> pa.Array:
    octets, letters = numbers.astype("<i8").view(np.uint8).reshape(-1, 8), np.empty((len(numbers), _WIDTH), np.uint8)
    letters[:, : len(_PREFIX)] = list(_PREFIX.encode())
    letters[:, -16::2], letters[:, -15::2] = _CODES[octets >> 4], _CODES[octets & 15]
    offsets = np.arange(len(numbers) + 1, dtype=np.int32) * _WIDTH
    return pa.StringArray.from_buffers(len(numbers), pa.py_buffer(offsets), pa.py_buffer(letters))


def as_numbers(hashed: pa.Array) -> Array:
    """Undoes `written`."""
    ends, data = text_buffers(hashed)
    digits = np.searchsorted(_CODES, data[ends[0] : ends[-1]].reshape(-1, _WIDTH)[:, -16:]).astype(np.uint8)
    return (digits[:, ::2] << 4 | digits[:, 1::2]).view("<i8")[:, 0].copy()


@kernel
def _hash_each(key: Array, ends: Array, data: Array) -> Array:
    hashes = np.zeros(len(ends) - 1, np.int64)
    for row in range(len(hashes)):
        if ends[row + 1] > ends[row]:
            hashes[row] = _siphash(key, data, np.int64(ends[row]), np.int64(ends[row + 1]))  # type: ignore[arg-type]
    return hashes


@kernel
def _search(key: Array, ends: Array, data: Array, wanted: int, length: int, at_start: bool, at_end: bool) -> Array:
    found = np.zeros(len(ends) - 1, np.bool_)
    for row in range(len(found)):
        first, last = ends[row] + 0, ends[row + 1] - length
        if last >= first:
            for start in range(last if at_end else first, (first if at_start else last) + 1):
                found[row] |= _siphash(key, data, start, start + length) == wanted
    return found


@inlined
def _siphash(key: Array, data: Array, start: int, stop: int) -> np.int64:
    a, b = key[0] ^ np.uint64(0x736F6D6570736575), key[1] ^ np.uint64(0x646F72616E646F6D)
    c, d = key[0] ^ np.uint64(0x6C7967656E657261), key[1] ^ np.uint64(0x7465646279746573)
    for at in range(start, stop + 1, 8):
        # The last word has fewer than eight bytes of the text, and the text's length in its highest byte.
        word = np.uint64(stop - start) << np.uint64(56) if stop - at < 8 else np.uint64(0)
        for index in range(min(8, stop - at)):
            word |= np.uint64(data[at + index]) << np.uint64(8 * index)
        a, b, c, d = _sip_rounds(a, b, c, d ^ word, 2)
        a ^= word
    a, b, c, d = _sip_rounds(a, b, c ^ np.uint64(0xFF), d, 4)
    return np.int64(a ^ b ^ c ^ d)


@inlined
def _sip_rounds(a: np.uint64, b: np.uint64, c: np.uint64, d: np.uint64, rounds: int) -> tuple[np.uint64, ...]:
    for _ in range(rounds):
        a, c = a + b, c + d
        a, b, d = _rotated(a, 32), _rotated(b, 13) ^ a, _rotated(d, 16) ^ c
        a, c = a + d, c + b
        b, c, d = _rotated(b, 17) ^ c, _rotated(c, 32), _rotated(d, 21) ^ a
    return a, b, c, d


@inlined
def _rotated(word: np.uint64, bits: int) -> np.uint64:
    return word << np.uint64(bits) | word >> np.uint64(64 - bits)
