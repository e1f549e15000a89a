"""Callers whom Google vouches for, so that nothing on Google Cloud needs a stored token."""

import asyncio
import time
from typing import Any

import httpx
from google.auth import jwt

from broker.config import Google
from broker.errors import Problem, Unavailable
from broker.model import Principal

IAP_HEADER = "x-goog-iap-jwt-assertion"
CLOCK_SKEW_SECONDS = 30
KEEP_CERTS_SECONDS = 3600
# A token with an unknown key id has the keys fetched again, but anyone can send one.
REFETCH_SECONDS = 10


class GoogleCallers:
    def __init__(self, settings: Google) -> None:
        self.settings = settings
        self._callers = {caller.email: caller for caller in settings.callers}
        accounts = ("https://accounts.google.com", "accounts.google.com")
        self._accounts = _Issuer(accounts, settings.certs_url, settings.audience)
        proxy = ("https://cloud.google.com/iap",)
        self._proxy = _Issuer(proxy, settings.iap_certs_url, settings.iap_audience)

    async def by_id_token(self, token: str) -> Principal:
        claims = await self._accounts.verify(token)
        if claims.get("email_verified") is not True:
            raise _refused("it has no verified e-mail address; on a VM, ask for format=full")
        return self._principal(claims)

    async def by_iap_assertion(self, assertion: str) -> Principal:
        return self._principal(await self._proxy.verify(assertion))

    def require_unchanged(self, who: Principal) -> None:
        if self._principal({"email": who.name}) != who:
            detail = f"The access of {who.name} changed while this request was held. Send it again."
            raise Problem(403, "forbidden", detail)

    def _principal(self, claims: dict[str, Any]) -> Principal:
        email = str(claims.get("email")).lower()
        caller = self._callers.get(email)
        if caller is None:
            detail = f"{email} has no scope here. Add it to the broker's [[google.callers]]."
            raise Problem(403, "unknown_caller", detail)
        # Google's token expires, but the caller's access lasts as long as the settings grant it.
        return Principal(caller.email, caller.scope, caller.projects)


class _Issuer:
    def __init__(self, names: tuple[str, ...], certs_url: str, audience: str | None) -> None:
        self._names = names
        self._certs_url = certs_url
        self._audience = audience
        self._certs: dict[str, str] = {}
        self._tried_at = float("-inf")
        self._fetching = asyncio.Lock()

    async def verify(self, token: str) -> dict[str, Any]:
        if self._audience is None:
            raise _refused("the broker's [google] settings name no audience for its kind")
        try:
            certs = await self._certs_with(jwt.decode_header(token).get("kid"))  # type: ignore[no-untyped-call]
            claims: dict[str, Any] = jwt.decode(  # type: ignore[no-untyped-call]
                token, certs, audience=self._audience, clock_skew_in_seconds=CLOCK_SKEW_SECONDS
            )
        except ValueError, TypeError:
            # The library's own message can quote the token.
            raise _refused(f"it is expired, not for {self._audience}, or not Google's") from None
        if claims.get("iss") not in self._names:
            raise _refused("it has the wrong issuer")
        return claims

    async def _certs_with(self, key_id: str | None) -> dict[str, str]:
        async with self._fetching:
            age = time.monotonic() - self._tried_at
            if age > (KEEP_CERTS_SECONDS if key_id in self._certs else REFETCH_SECONDS):
                self._tried_at = time.monotonic()
                self._certs = await asyncio.to_thread(self._fetch) or self._certs
        if not self._certs:
            detail = f"Can't fetch Google's keys from {self._certs_url}. Try again shortly."
            raise Unavailable("google_unavailable", detail)
        return self._certs

    def _fetch(self) -> dict[str, str]:
        try:
            use_proxy = self._certs_url.startswith("https:")
            return dict(httpx.get(self._certs_url, trust_env=use_proxy).raise_for_status().json())
        except httpx.HTTPError, ValueError:
            return {}


def _refused(why: str) -> Problem:
    return Problem(401, "invalid_token", f"The Google token is refused: {why}.")
