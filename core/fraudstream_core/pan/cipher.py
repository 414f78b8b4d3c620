"""The cryptography behind tokens: what each kind of sensitive value becomes under the card key.

- A card number becomes `tok_`, the number encrypted as one AES block, and its last four digits. So two cards never
  share a token, a column takes one call, and the key gives back the number, which decides the card's partition.
- A transaction id becomes `enc_` and the encrypted id, since its decision must carry the id as it came.
- Any other text becomes `ref_` and a keyed hash.

Ciphertexts are written in letters, so that nothing takes them for a number again.
"""

import hmac
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from fraudstream_core.pan.card_key import derive_key
from fraudstream_core.pan.card_numbers import MAX_DIGITS, MIN_DIGITS, CardNumbers

TOKEN_PREFIX, HASHED_PREFIX, ENCRYPTED_PREFIX = "tok_", "ref_", "enc_"

_HEX, _LETTERS = "0123456789abcdef", "bcdfghjkmnpqrstv"
_TO_LETTERS, _TO_HEX = str.maketrans(_HEX, _LETTERS), str.maketrans(_LETTERS, _HEX)
BLOCK = f"[{_LETTERS}]{{32}}"
TOKEN = re.compile(f"{TOKEN_PREFIX}({BLOCK})_[0-9]{{4}}")
_TOKEN_TEMPLATE = np.frombuffer(b"tok_" + 32 * b"?" + b"_0000", np.uint8)
_LAST_FOUR = np.indices((10,) * 4, np.uint8).reshape(4, -1).T + ord("0")
_ENCRYPTED_ID = re.compile(f"{ENCRYPTED_PREFIX}((?:[{_LETTERS}]{{2}}){{{16 + MIN_DIGITS},}})")


class CardCipher:
    """Encrypts and hashes under the key that `load_key` returns, which is called only once a value needs it."""

    def __init__(self, load_key: Callable[[], str]) -> None:
        self._load_key = load_key

    def tokenise(self, numbers: CardNumbers) -> pa.Array:
        blocks = np.column_stack([numbers.lengths, numbers.values]).astype(">u8").tobytes()
        letters = _to_letters(self._card_cipher.encryptor().update(blocks)).encode()
        tokens = np.tile(_TOKEN_TEMPLATE, (len(numbers.values), 1))
        tokens[:, 4:36] = np.frombuffer(letters, np.uint8).reshape(-1, 32)
        tokens[:, -4:] = _LAST_FOUR[numbers.values % 10_000]
        offsets = np.arange(len(tokens) + 1, dtype=np.int32) * len(_TOKEN_TEMPLATE)
        return pa.StringArray.from_buffers(len(tokens), pa.py_buffer(offsets), pa.py_buffer(tokens))

    def detokenise(self, tokens: dict[str, re.Match[str]]) -> dict[str, str]:
        """Maps each card id to the same id with the number in place of its `TOKEN` match, if this key made that."""
        plain = self._card_cipher.decryptor().update(_from_letters("".join(match[1] for match in tokens.values())))
        blocks = zip(tokens.items(), np.frombuffer(plain, ">u8").reshape(-1, 2).tolist(), strict=True)
        return {
            card_id: card_id.replace(match[0], f"{value:0{length}}")
            for (card_id, match), (length, value) in blocks
            if MIN_DIGITS <= length <= MAX_DIGITS
        }

    def numbers_of(self, blocks: pa.Array) -> CardNumbers:
        """Decrypts each token's `BLOCK`. A null has no number, nor has a block that this key did not make."""
        plain = self._card_cipher.decryptor().update(_from_letters("".join(blocks.fill_null(32 * "b").to_pylist())))
        lengths, values = np.frombuffer(plain, ">u8").reshape(-1, 2).T.astype(np.uint64)
        return CardNumbers(values, lengths * ((lengths >= MIN_DIGITS) & (lengths <= MAX_DIGITS)))

    def keyed_hash(self, text: str) -> str:
        return HASHED_PREFIX + _to_letters(hmac.digest(self._hash_key, text.encode(), "sha256")[:16])

    def encrypt_id(self, transaction_id: str) -> str:
        return ENCRYPTED_PREFIX + _to_letters(self._id_cipher.encrypt(transaction_id.encode(), None))

    def decrypt_id(self, transaction_id: str) -> str:
        """Reverses `encrypt_id`. An id that this key did not encrypt is returned as it is."""
        from cryptography.exceptions import InvalidTag

        if match := _ENCRYPTED_ID.fullmatch(transaction_id):
            with suppress(InvalidTag):
                return self._id_cipher.decrypt(_from_letters(match[1]), None).decode()
        return transaction_id

    @cached_property
    def _key(self) -> str:
        return self._load_key()

    @cached_property
    def _card_cipher(self) -> Any:
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        # ECB is right here: each number is a single block, and equal numbers must give equal tokens.
        return Cipher(algorithms.AES(derive_key(self._key, "cards")), modes.ECB())

    @cached_property
    def _id_cipher(self) -> Any:
        from cryptography.hazmat.primitives.ciphers.aead import AESSIV

        return AESSIV(derive_key(self._key, "ids 1") + derive_key(self._key, "ids 2"))

    @cached_property
    def _hash_key(self) -> bytes:
        return derive_key(self._key, "texts")


def _to_letters(data: bytes) -> str:
    return data.hex().translate(_TO_LETTERS)


def _from_letters(letters: str) -> bytes:
    return bytes.fromhex(letters.translate(_TO_HEX))
