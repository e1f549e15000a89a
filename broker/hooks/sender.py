"""Makes one signed request to an endpoint, in bounded time and memory whatever comes back.

Requests are addressed to an IP address that was checked, never to a name, so no later answer
from DNS can turn a connection elsewhere. They go straight to httpx's transport, which knows no
proxy, redirect or cookie, and logs no URL.
"""

import asyncio
import base64
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import cache
from importlib.metadata import version
from typing import NamedTuple

import httpx
from standardwebhooks import Webhook

from broker.hooks import destinations
from broker.store.tables import Endpoint

TIMEOUT_SECONDS = 15
CONNECT_SECONDS = 5
# A reply's body is read only so that its connection can be used again.
DRAIN_SECONDS = 0.25
DRAIN_BYTES = 64 * 2**10
RESOLVE_EVERY_SECONDS = 30

_USER_AGENT = f"bootstrap-broker/{version('bootstrap-broker')}"


class Message(NamedTuple):
    id: str
    type: str
    revision: int | None
    body: bytes


class Outcome(NamedTuple):
    message: Message
    at: datetime
    seconds: float
    status: int | None
    # In the broker's own words: a receiver's or a library's could quote a secret.
    error: str | None
    retry_after: float


class Sender:
    """One for each endpoint: it shares no connection, queue or thread that another could block."""

    def __init__(self, url: str, allowed: destinations.Networks) -> None:
        self._url = httpx.URL(url)
        self._allowed = allowed
        self._resolver = ThreadPoolExecutor(1, "resolver")
        self._targets: list[httpx.URL] = []
        self._resolve_at = 0.0
        self._transport = httpx.AsyncHTTPTransport(verify=_tls())
        self._extensions = {
            "sni_hostname": self._url.raw_host.decode(),
            "timeout": {"connect": CONNECT_SECONDS},
        }
        self._headers = {
            "host": self._url.netloc.decode(),
            "user-agent": _USER_AGENT,
            "content-type": "application/json",
        }
        if self._url.userinfo:
            login = f"{self._url.username}:{self._url.password}".encode()
            self._headers["authorization"] = f"Basic {base64.b64encode(login).decode()}"

    async def aclose(self) -> None:
        self._resolver.shutdown(wait=False, cancel_futures=True)
        await self._transport.aclose()

    async def send(self, endpoint: Endpoint, message: Message) -> Outcome:
        at, began = datetime.now(UTC), time.monotonic()
        headers = self._headers | _signed(endpoint, message, at)
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                reply = await self._post(headers, message.body)
        except (httpx.TransportError, OSError, destinations.Refused) as error:
            self._resolve_at = 0
            return Outcome(message, at, time.monotonic() - began, None, _explain(error), 0)
        seconds = time.monotonic() - began
        await _drain(reply)
        if reply.is_success:
            return Outcome(message, at, seconds, reply.status_code, None, 0)
        advice = " Redirects are not followed; use the final URL." if reply.is_redirect else ""
        refusal = f"The receiver answered {reply.status_code}.{advice}"
        return Outcome(message, at, seconds, reply.status_code, refusal, _retry_after(reply))

    async def _post(self, headers: dict[str, str], body: bytes) -> httpx.Response:
        if time.monotonic() >= self._resolve_at:
            addresses = await destinations.resolve(self._url, self._allowed, self._resolver)
            self._targets = [self._url.copy_with(host=str(a), userinfo=b"") for a in addresses]
            self._resolve_at = time.monotonic() + RESOLVE_EVERY_SECONDS
        while True:
            request = httpx.Request(
                "POST", self._targets[0], headers=headers, content=body, extensions=self._extensions
            )
            try:
                return await self._transport.handle_async_request(request)
            except httpx.ConnectError, httpx.ConnectTimeout:
                del self._targets[0]
                if not self._targets:
                    raise


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()  # the system's authorities, which are slow to load


def _signed(endpoint: Endpoint, message: Message, at: datetime) -> dict[str, str]:
    secrets = [endpoint.secret]
    if endpoint.old_secret and endpoint.old_secret_until and at < endpoint.old_secret_until:
        secrets.append(endpoint.old_secret)
    signatures = (Webhook(secret).sign(message.id, at, message.body) for secret in secrets)
    return {
        "webhook-id": message.id,
        "webhook-timestamp": str(int(at.timestamp())),
        "webhook-signature": " ".join(signatures),
    }


async def _drain(reply: httpx.Response) -> None:
    """The status has decided, so a body that is slow, long or broken only loses its connection."""
    with suppress(httpx.TransportError, OSError):
        async with aclosing(reply), asyncio.timeout(DRAIN_SECONDS):
            async for _ in reply.aiter_raw():
                if reply.num_bytes_downloaded > DRAIN_BYTES:
                    break


def _retry_after(reply: httpx.Response) -> float:
    asked = reply.headers.get("retry-after", "")
    if asked.isdecimal():
        return float(asked)
    try:
        when = parsedate_to_datetime(asked)
    except ValueError, OverflowError:
        return 0
    return (when.replace(tzinfo=when.tzinfo or UTC) - datetime.now(UTC)).total_seconds()


def _explain(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLCertVerificationError):
        cause = cause.__cause__ or cause.__context__
    match cause or error:
        case ssl.SSLCertVerificationError(verify_message=why):
            return (
                f"The receiver's certificate is not trusted: {why.rstrip('.')}. "
                "Add a private authority to the broker's system store, or to its SSL_CERT_FILE."
            )
        case destinations.Refused(detail=detail):
            return detail
        case socket.gaierror():
            return "The host's name doesn't resolve. Check the URL, and the broker's DNS."
        case httpx.ConnectError() | httpx.ConnectTimeout():
            return "Can't connect. Check that the receiver runs, and the URL's scheme and port."
        case TimeoutError():
            return f"No answer within {TIMEOUT_SECONDS} s. Answer first, and do the work after."
        case _:
            return "The receiver hung up, or its answer was not HTTP."
