"""Picks the well-formed host keys out of what a guest wrote."""

import base64
import hashlib
from collections.abc import Mapping

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPublicKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat, load_ssh_public_key

NAMESPACE = "hostkeys"
TYPES = (
    "ecdsa-sha2-nistp256",
    "ecdsa-sha2-nistp384",
    "ecdsa-sha2-nistp521",
    "ssh-ed25519",
    "ssh-rsa",
)
RSA_BITS = range(2048, 16_385)
MAX_LENGTH = 4096

# Each type's key, as `TYPE BASE64`.
KeySet = dict[str, str]


def parse(values: Mapping[str, str]) -> KeySet:
    """Takes each type's bare base64, and leaves out whatever is not exactly one such key."""
    lines = {kind: f"{kind} {values[kind].strip()}" for kind in TYPES if kind in values}
    return {kind: line for kind, line in lines.items() if _is_a_key(line)}


def from_attributes(attributes: Mapping[str, str]) -> KeySet:
    return parse({kind: attributes.get(f"{NAMESPACE}/{kind}", "") for kind in TYPES})


def fingerprints(keys: KeySet) -> dict[str, str]:
    """As `ssh-keygen -l` prints them."""
    return {kind: _fingerprint(line) for kind, line in keys.items()}


def _fingerprint(line: str) -> str:
    digest = hashlib.sha256(base64.b64decode(line.partition(" ")[2])).digest()
    return f"SHA256:{base64.b64encode(digest).decode().rstrip('=')}"


def _is_a_key(line: str) -> bool:
    if len(line) > MAX_LENGTH:
        return False
    try:
        key = load_ssh_public_key(line.encode())
    except ValueError, UnsupportedAlgorithm, NotImplementedError:
        return False
    if isinstance(key, RSAPublicKey) and key.key_size not in RSA_BITS:
        return False
    # The parser skips comments and stray characters. Written out again, the key has none.
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode() == line
