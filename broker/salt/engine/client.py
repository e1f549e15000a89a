"""Calls the broker's API."""

import http.client
import json
import os
import re
import ssl
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

from broker.salt.engine.common import Json, Outage, Problem, read_text
from broker.salt.engine.options import Options

HOLD_SECONDS = 20  # the longest wait on the event feed, and between two reports


def send(
    method: str, url: str, headers: Json, body: str | None = None, tls: ssl.SSLContext | None = None
) -> bytes:
    """One request, made directly: http.client knows neither proxies nor redirects."""
    scheme, host, path, query, _ = urlsplit(url)
    timeout = HOLD_SECONDS + 10
    connection = (
        http.client.HTTPSConnection(host, timeout=timeout, context=tls)
        if scheme == "https"
        else http.client.HTTPConnection(host, timeout=timeout)
    )
    try:
        with closing(connection):
            connection.request(method, f"{path}?{query}" if query else path, body, headers)
            response = connection.getresponse()
            answer = response.read()
    except ssl.SSLCertVerificationError as error:
        raise Problem(
            f"{host}'s certificate is not trusted: {error.verify_message}. "
            "Check url, and name a private authority in ca_file."
        ) from error
    except (OSError, http.client.HTTPException) as error:
        raise Outage(f"can't reach {host}: {error!r}. Is it running?") from error
    if response.status >= 300:
        detail = answer.decode(errors="replace")
        with suppress(ValueError, LookupError, TypeError):
            detail = str(json.loads(answer)["detail"])
        if response.status < 400:
            detail = "Redirects are not followed. Set url to the final address."
        if response.getheader("X-Goog-IAP-Generated-Response"):
            detail = f"To pass Identity-Aware Proxy, check iap_client_id. {detail}"
        kind = Outage if response.status == 410 or response.status >= 500 else Problem
        raise kind(f"{host}{path} answered {response.status}: {detail[:300]!r}")
    return answer


class Broker:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.credentials: tuple[Json, ssl.SSLContext | None, float] | None = None
        self.stored_token = ""

    def forget_credentials(self) -> None:
        """Only now is `token_file` read again, since a new token may see keys not yet listed."""
        self.credentials, self.stored_token = None, ""

    def call(self, method: str, path: str, body: Json | None = None, **query: Any) -> Any:
        credentials = self.credentials
        if not credentials or credentials[2] < time.monotonic():
            # A Google ID token lasts an hour, but may come from a cache near its end.
            credentials = self.credentials = self.headers(), self.tls(), time.monotonic() + 120
        headers, tls, _ = credentials
        url = f"{self.options.url.rstrip('/')}/v1/{path}?{urlencode(query, doseq=True)}"
        try:
            answer = send(method, url, headers, json.dumps(body) if body else None, tls)
            return json.loads(answer or "null")
        except Problem:
            self.forget_credentials()  # they may have been replaced
            raise
        except ValueError as error:
            raise Problem(f"{self.options.url} is no broker: {error}. Check url.") from error

    def headers(self) -> Json:
        options, headers = self.options, {"Content-Type": "application/json"}
        headers["Authorization"] = self.stored_token or self.bearer(options.audience, "token_file")
        if not options.audience:
            self.stored_token = headers["Authorization"]
        # Identity-Aware Proxy takes this one, and leaves the other to the broker.
        if options.iap_client_id or options.iap_token_file:
            headers["Proxy-Authorization"] = self.bearer(options.iap_client_id, "iap_token_file")
        return headers

    def bearer(self, audience: str, file_option: str) -> str:
        """This VM's Google ID token for `audience`, or else the token in a file."""
        if audience:
            host = os.environ.get("GCE_METADATA_HOST") or "metadata.google.internal"
            query = urlencode({"audience": audience, "format": "full"})
            url = f"http://{host}/computeMetadata/v1/instance/service-accounts/default/identity"
            token = send("GET", f"{url}?{query}", {"Metadata-Flavor": "Google"}).decode().strip()
        else:
            token = self.file(file_option)
        if not re.fullmatch(r"[!-~]+", token):
            raise Problem(
                f"the token must be one word of plain text. Check {file_option}; "
                "`broker token create NAME --scope salt` prints a token for the broker."
            )
        return f"Bearer {token}"

    def tls(self) -> ssl.SSLContext | None:
        if not self.options.ca_file:
            return ssl.create_default_context() if self.options.url.startswith("https") else None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            # OpenSSL skips comments, but Python hands it nothing that is not ASCII.
            context.load_verify_locations(cadata=re.sub(r"[^\n -~]", "", self.file("ca_file")))
        except (ssl.SSLError, ValueError) as error:
            raise Problem("ca_file must hold a certificate in PEM form.") from error
        return context

    def file(self, option: str) -> str:
        try:
            return read_text(Path(getattr(self.options, option)))
        except OSError as error:
            raise Problem(f"the master's user can't read {option}: {error}") from error
