"""Reads a published key the way a salt-master will."""

import hashlib
import re
from dataclasses import dataclass

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519, mldsa, rsa

MIN_RSA_BITS = 2048
MAX_LENGTH = 16_384

_ONE_PUBLIC_KEY = re.compile(
    r"-----BEGIN ((?:RSA )?PUBLIC KEY)-----[ \t]*\n[A-Za-z0-9+/= \t\n]+\n[ \t]*-----END \1-----\n"
)
_OTHER_SALT_KEY_TYPES = (
    ed25519.Ed25519PublicKey,
    mldsa.MLDSA44PublicKey,
    mldsa.MLDSA65PublicKey,
    mldsa.MLDSA87PublicKey,
)


@dataclass(frozen=True, slots=True)
class PublishedKey:
    fingerprint: str
    # The guest's own text, since Salt compares text. Empty if the key is invalid.
    public_key: str = ""
    # Of the DER form, which no re-wrapping changes. None if the key is invalid.
    digest: str | None = None


def parse(text: str) -> PublishedKey:
    pem = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff").strip()) + "\n"
    der = _usable_der(pem)
    if der is None:
        return PublishedKey(_fingerprint(pem.encode()))
    body = [line + "\n" for line in pem.split("\n") if line.strip()][1:-1]
    return PublishedKey(_fingerprint("".join(body).encode()), pem, hashlib.sha256(der).hexdigest())


def holds_private_key(text: str) -> bool:
    return re.search(r"-----BEGIN [A-Z0-9 ]{0,32}PRIVATE KEY", text) is not None


def _fingerprint(body: bytes) -> str:
    return hashlib.sha256(body).digest().hex(":")


def _usable_der(pem: str) -> bytes | None:
    if len(pem) > MAX_LENGTH or not _ONE_PUBLIC_KEY.fullmatch(pem):
        return None
    try:
        key = serialization.load_pem_public_key(pem.encode())
    except ValueError, UnsupportedAlgorithm:
        return None
    strong_rsa = isinstance(key, rsa.RSAPublicKey) and key.key_size >= MIN_RSA_BITS
    if not strong_rsa and not isinstance(key, _OTHER_SALT_KEY_TYPES):
        return None
    return key.public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )
