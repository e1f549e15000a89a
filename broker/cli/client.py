"""Calls the broker's API, as the BROKER_ variables say.

It uses http.client because importing httpx takes longer than a whole command should.
"""

import ipaddress
import json
import os
import re
import ssl
from collections.abc import Iterator, Mapping
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, quote, urlencode, urlsplit

from broker.cli.failures import Exit, Failure
from broker.errors import Problem

DEFAULT_URL = "http://127.0.0.1:8080"
CONNECT_SECONDS = 10
ANSWER_SECONDS = 120
_IDENTITY = "/computeMetadata/v1/instance/service-accounts/default/identity"
_CHECK = "Check BROKER_URL, and that the broker is running."
_PASS_PROXY = (
    "Check BROKER_URL. To pass Identity-Aware Proxy, set BROKER_IAP_CLIENT_ID or BROKER_IAP_TOKEN."
)

# A JSON object from the API, whose OpenAPI document has the types.
Record = dict[str, Any]


class Client:
    def __init__(self) -> None:
        self._url = _broker_url()
        self._tls = _tls() if self._url.scheme == "https" else None

    def get(self, path: str, **query: object) -> Record:
        return self.call("GET", path, query)

    def pages(self, path: str, **query: object) -> Iterator[Record]:
        """A list, in pages small enough to hold in memory."""
        page = self.get(path, **query, paged=True)
        yield page
        while page["next"]:
            page = self.get(path, **query, paged=True, cursor=page["next"])
            yield page

    def each(self, path: str, **query: object) -> Iterator[Record]:
        for page in self.pages(path, **query):
            yield from page[path.removeprefix("/")]

    def text(self, path: str, shape: bytes, **query: object) -> str:
        """Plain text, which must match `shape`, since a proxy's page can come with 200 too."""
        status, answer = self._send("GET", path, query, None, 0)
        if status == 200 and re.fullmatch(shape, answer):
            return answer.decode()
        self._parse(status, answer)
        raise self._no_broker(f"answered {status}, but not as the broker does")

    def post(self, path: str, **body: object) -> Record:
        return self.call("POST", path, body=body)

    def call(
        self,
        method: str,
        path: str,
        query: Mapping[str, object] | None = None,
        body: Mapping[str, object] | None = None,
        hold: float = 0,
    ) -> Record:
        """Raises the broker's refusal as a `Problem`. Parameters that are None are left out."""
        return self._parse(*self._send(method, path, query, body, hold))

    def _send(
        self,
        method: str,
        path: str,
        query: Mapping[str, object] | None,
        body: Mapping[str, object] | None,
        hold: float,
    ) -> tuple[int, bytes]:
        given = {name: value for name, value in (query or {}).items() if value is not None}
        target = f"{self._url.path}/v1{path}?{urlencode(given, doseq=True, errors='replace')}"
        # The token is fetched for each call, since `events --follow` can outlive one.
        headers = {"Authorization": f"Bearer {_token()}", "Content-Type": "application/json"}
        if proxy_token := _proxy_token():
            headers["Proxy-Authorization"] = f"Bearer {proxy_token}"
        payload = None if body is None else json.dumps(body)
        try:
            return _exchange(self._connection(), method, target, headers, payload, hold)
        except ssl.SSLCertVerificationError as error:
            fix = "For a private certificate, set BROKER_CA_FILE."
            message = f"Can't trust {self._url.geturl()}: {error.verify_message}. {fix}"
            raise Failure(Exit.UNREACHABLE, message) from None
        except (OSError, HTTPException) as error:
            raise self._no_broker(f"can't be reached ({_cause(error)})") from None

    def _parse(self, status: int, answer: bytes) -> Record:
        try:
            document: Record = {} if status in (202, 204) and not answer else {**json.loads(answer)}
            if status < 300:
                return document
            problem = Problem(status, document.pop("code"), document.pop("detail"))
        except ValueError, TypeError, KeyError:
            what = f"answered {status}, but not as the broker does"
            raise self._no_broker(
                what, _PASS_PROXY if status in (302, 401, 403) else _CHECK
            ) from None
        problem.extra = document
        raise problem

    def _connection(self) -> HTTPConnection:
        if self._tls:
            return HTTPSConnection(self._url.netloc, timeout=CONNECT_SECONDS, context=self._tls)
        return HTTPConnection(self._url.netloc, timeout=CONNECT_SECONDS)

    def _no_broker(self, what: str, fix: str = _CHECK) -> Failure:
        return Failure(Exit.UNREACHABLE, f"{self._url.geturl()} {what}. {fix}")


def as_engine_options() -> tuple[Record, dict[str, str]]:
    """The same way to the broker, for a master: options, and the text of those that are files."""
    url = _broker_url()
    options: Record = {"url": url.geturl()}
    files = {}
    if url.scheme == "http" and not _is_loopback(url.hostname or ""):
        options["allow_plain_http"] = True
    if _variable("BROKER_TOKEN") or _variable("BROKER_TOKEN_FILE"):
        files["token_file"] = f"{_token()}\n"
    else:
        options["audience"] = _variable("BROKER_AUDIENCE")
    if _variable("BROKER_IAP_CLIENT_ID"):
        options["iap_client_id"] = _variable("BROKER_IAP_CLIENT_ID")
    elif proxy_token := _proxy_token():
        files["iap_token_file"] = f"{proxy_token}\n"
    if url.scheme == "https" and _variable("BROKER_CA_FILE"):
        files["ca_file"] = _file("BROKER_CA_FILE")
    return options, files


def has_credentials() -> bool:
    return any(map(_variable, ("BROKER_TOKEN", "BROKER_TOKEN_FILE", "BROKER_AUDIENCE")))


def segment(text: str) -> str:
    """Escapes text for use as one segment of a URL's path."""
    return quote(text, safe="", errors="replace")


def _exchange(
    connection: HTTPConnection,
    method: str,
    target: str,
    headers: Mapping[str, str],
    payload: str | None = None,
    hold: float = 0,
) -> tuple[int, bytes]:
    with closing(connection):
        connection.request(method, target, payload, headers)
        connection.sock.settimeout(hold + ANSWER_SECONDS)
        response = connection.getresponse()
        return response.status, response.read()


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or type(error).__name__


def _variable(name: str) -> str:
    return os.environ.get(name, "").removeprefix("\ufeff").strip()


def _file(variable: str) -> str:
    try:
        return Path(_variable(variable)).expanduser().read_text("utf-8-sig")
    except OSError as error:
        raise Failure(Exit.USAGE, f"Can't read {variable}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise Failure(Exit.USAGE, f"{variable} is not UTF-8 text; save it as UTF-8.") from None


def _broker_url() -> SplitResult:
    text = _variable("BROKER_URL").rstrip("/") or DEFAULT_URL
    host = r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?|\[[0-9a-f:]+\]"
    try:
        url = urlsplit(text)
        shaped = re.fullmatch(rf"(?ai)https?://({host})(:\d+)?(/[\w.~/-]*)?", text)
        if not shaped or url.port == 0:
            raise ValueError
    except ValueError:  # The error doesn't quote the text, as it may hold a password.
        message = "BROKER_URL must look like https://broker.internal:8080."
        raise Failure(Exit.USAGE, message) from None
    allowed = _variable("BROKER_ALLOW_PLAIN_HTTP").lower() in ("1", "true", "yes")
    if url.scheme == "http" and not (allowed or _is_loopback(url.hostname or "")):
        raise Failure(
            Exit.USAGE,
            "BROKER_URL is plain http, which shows the token to the network. "
            "Use https, or set BROKER_ALLOW_PLAIN_HTTP=true.",
        )
    return url


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _tls() -> ssl.SSLContext:
    if not _variable("BROKER_CA_FILE"):
        return ssl.create_default_context()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        # Python refuses non-ASCII text here, even in comments that OpenSSL would skip.
        context.load_verify_locations(cadata=re.sub(r"[^\n -~]", "", _file("BROKER_CA_FILE")))
    except ssl.SSLError, ValueError:
        raise Failure(Exit.USAGE, "BROKER_CA_FILE must hold a certificate in PEM form.") from None
    return context


def _token() -> str:
    if _variable(origin := "BROKER_TOKEN"):
        token = _variable(origin)
    elif _variable(origin := "BROKER_TOKEN_FILE"):
        token = _file(origin).strip()
    elif _variable(origin := "BROKER_AUDIENCE"):
        token = _google_token(origin)
    else:
        raise Failure(
            Exit.DENIED,
            "Set BROKER_TOKEN, BROKER_TOKEN_FILE or BROKER_AUDIENCE. "
            "`broker token create NAME --scope read` makes a token.",
        )
    return _checked(token, origin)


def _proxy_token() -> str | None:
    """For Identity-Aware Proxy, which then leaves `Authorization` to the broker."""
    if _variable(origin := "BROKER_IAP_TOKEN"):
        return _checked(_variable(origin), origin)
    if _variable(origin := "BROKER_IAP_CLIENT_ID"):
        return _checked(_google_token(origin), origin)
    return None


def _checked(token: str, origin: str) -> str:
    if not re.fullmatch(r"[!-~]{1,8192}", token):
        raise Failure(Exit.DENIED, f"{origin} must give one token, and nothing else.")
    return token


def _google_token(variable: str) -> str:
    """This VM's ID token, for the audience in a variable."""
    host, slash, prefix = (_variable("GCE_METADATA_HOST") or "metadata.google.internal").partition(
        "/"
    )
    query = urlencode({"audience": _variable(variable), "format": "full"}, errors="replace")
    try:
        status, answer = _exchange(
            HTTPConnection(host, timeout=CONNECT_SECONDS),
            "GET",
            f"{slash}{prefix}{_IDENTITY}?{query}",
            {"Metadata-Flavor": "Google"},
        )
        if status == 200:
            return answer.decode().strip()
        cause = f"it answered {status}"
    except (OSError, HTTPException, ValueError) as error:
        cause = _cause(error)
    raise Failure(
        Exit.DENIED,
        f"The metadata server gave no ID token ({cause}). "
        f"{variable} works on a VM that has a service account.",
    )
