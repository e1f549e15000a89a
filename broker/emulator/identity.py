"""Signs ID tokens and Identity-Aware Proxy assertions, and serves the keys that verify them.

The keys are made on first use and are lost when the emulator stops.
"""

import base64
import secrets
import time
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from google.auth import crypt, jwt
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from broker.emulator.instance import Instance, project_number


class Signer:
    def __init__(self) -> None:
        self._key_id = secrets.token_hex(20)

    @cached_property
    def _rsa(self) -> rsa.RSAPrivateKey:
        return rsa.generate_private_key(65537, 2048)

    @cached_property
    def _ec(self) -> ec.EllipticCurvePrivateKey:
        return ec.generate_private_key(ec.SECP256R1())

    def id_token(self, claims: dict[str, Any]) -> str:
        signer = crypt.RSASigner(self._rsa, self._key_id)  # type: ignore[no-untyped-call]
        return _sign(signer, "https://accounts.google.com", 3600, claims)

    def iap_assertion(self, claims: dict[str, Any]) -> str:
        signer = crypt.ES256Signer(self._ec, self._key_id)
        return _sign(signer, "https://cloud.google.com/iap", 600, claims)

    def instance_token(self, instance: Instance, audience: str, full: bool) -> str:
        account = str(project_number(instance.service_account or ""))
        claims: dict[str, Any] = {"aud": audience, "sub": account, "azp": account}
        if full:
            facts = {
                "project_id": instance.project,
                "project_number": project_number(instance.project),
                "zone": instance.zone,
                "instance_id": instance.id,
                "instance_name": instance.name,
                "instance_creation_timestamp": int(instance.created_at),
            }
            claims |= {
                "email": instance.service_account,
                "email_verified": True,
                "google": {"compute_engine": facts},
            }
        return self.id_token(claims)

    def routes(self) -> list[Route]:
        """At the paths that Google uses, on www.googleapis.com and www.gstatic.com."""
        return [
            Route("/oauth2/v1/certs", self._certificates),
            Route("/oauth2/v3/certs", self._rsa_key_set),
            Route("/iap/verify/public_key", self._iap_keys),
            Route("/iap/verify/public_key-jwk", self._iap_key_set),
        ]

    async def _certificates(self, _: Request) -> JSONResponse:
        name, now = x509.Name.from_rfc4514_string("CN=emulator"), datetime.now(UTC)
        certificate = x509.CertificateBuilder(
            issuer_name=name,
            subject_name=name,
            public_key=self._rsa.public_key(),
            serial_number=1,
            not_valid_before=now - timedelta(days=1),
            not_valid_after=now + timedelta(days=14),
        ).sign(self._rsa, hashes.SHA256())
        return JSONResponse({self._key_id: certificate.public_bytes(Encoding.PEM).decode()})

    async def _iap_keys(self, _: Request) -> JSONResponse:
        pem = self._ec.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
        return JSONResponse({self._key_id: pem.decode()})

    async def _rsa_key_set(self, _: Request) -> JSONResponse:
        key = self._rsa.public_key().public_numbers()
        return self._key_set(kty="RSA", alg="RS256", n=_number(key.n, 256), e=_number(key.e, 3))

    async def _iap_key_set(self, _: Request) -> JSONResponse:
        key = self._ec.public_key().public_numbers()
        x, y = _number(key.x, 32), _number(key.y, 32)
        return self._key_set(kty="EC", alg="ES256", crv="P-256", x=x, y=y)

    def _key_set(self, **key: str) -> JSONResponse:
        return JSONResponse({"keys": [{"kid": self._key_id, "use": "sig", **key}]})


def _sign(signer: crypt.Signer, issuer: str, lifetime: int, claims: dict[str, Any]) -> str:
    now = int(time.time())
    claims = {"iss": issuer, "iat": now, "exp": now + lifetime} | claims
    given = {name: value for name, value in claims.items() if value is not None}
    token: bytes = jwt.encode(signer, given)  # type: ignore[no-untyped-call]
    return token.decode()


def _number(value: int, size: int) -> str:
    return base64.urlsafe_b64encode(value.to_bytes(size)).rstrip(b"=").decode()
