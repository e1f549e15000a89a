import pytest
from cryptography.hazmat.primitives.asymmetric import ec, mldsa, rsa
from cryptography.hazmat.primitives.serialization import PublicFormat

from broker import pem
from tests.support.broker import new_key, pem_of

RSA = rsa.generate_private_key(65537, 2048).public_key()
TEXT = pem_of(RSA)


@pytest.mark.parametrize(
    "saved",
    [TEXT.replace("\n", "\r\n"), f"\ufeff{TEXT}", f"\n\n  {TEXT}  \n\n", TEXT.rstrip()],
    ids=["crlf", "byte-order mark", "outer blanks", "no last newline"],
)
def test_a_key_as_people_save_it_is_the_same_key(saved):
    assert pem.parse(saved) == pem.parse(TEXT)
    assert pem.parse(saved).public_key == TEXT


def test_another_wrapping_is_another_text_to_salt_but_the_same_key_to_a_ban():
    pkcs1 = pem.parse(pem_of(RSA, PublicFormat.PKCS1))
    assert pkcs1.public_key.startswith("-----BEGIN RSA PUBLIC KEY-----")
    assert pkcs1.fingerprint != pem.parse(TEXT).fingerprint
    assert pkcs1.digest == pem.parse(TEXT).digest


def test_the_newer_key_types_of_salt_are_valid():
    assert pem.parse(new_key()).digest
    assert pem.parse(pem_of(mldsa.MLDSA87PrivateKey.generate().public_key())).digest


@pytest.mark.parametrize(
    "text",
    [
        "",
        "\0",
        TEXT + TEXT,
        f"a comment\n{TEXT}",
        TEXT.replace("\n", ""),
        TEXT[:200] + TEXT[208:],
        TEXT.replace("\n", "\n" * 3000),
        pem_of(rsa.generate_private_key(65537, 1024).public_key()),
        pem_of(ec.generate_private_key(ec.SECP256R1()).public_key()),
    ],
    ids=["empty", "nul", "two", "comment", "one line", "cut", "huge", "rsa 1024", "ec"],
)
def test_what_salt_could_not_use_is_invalid_and_not_kept(text):
    parsed = pem.parse(text)
    assert (parsed.digest, parsed.public_key, len(parsed.fingerprint)) == (None, "", 95)
