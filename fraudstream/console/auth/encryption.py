"""Encrypts what the console keeps for one session with that session's secret, of which only a hash is stored."""

import hmac
import secrets

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_NONCE_BYTES = 12


def encrypt(secret: str, data: bytes) -> bytes:
    nonce = secrets.token_bytes(_NONCE_BYTES)
    return nonce + _cipher(secret).encrypt(nonce, data, None)


def decrypt(secret: str, encrypted: bytes) -> bytes | None:
    """Returns None if the data was encrypted with another secret."""
    try:
        return _cipher(secret).decrypt(encrypted[:_NONCE_BYTES], encrypted[_NONCE_BYTES:], None)
    except InvalidTag:
        return None


def _cipher(secret: str) -> AESGCM:
    return AESGCM(hmac.digest(secret.encode(), b"encryption", "sha256"))
