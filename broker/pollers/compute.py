"""The only code that talks to the Compute API. It returns plain values, and one kind of error.

It uses Google's authorised session and not the generated client, which can't limit a reply's size,
retries behind the budget's back, and is slow at parsing listings.
"""

import asyncio
import os
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import google.auth
import requests
from google.api_core.exceptions import GoogleAPICallError, from_http_response
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError, TransportError
from google.auth.transport import mtls
from google.auth.transport.requests import AuthorizedSession
from google.oauth2 import service_account
from google.protobuf.json_format import ParseError
from requests.adapters import HTTPAdapter

from broker import config
from broker.errors import CannotStart
from broker.instances.facts import Facts
from broker.model import Fault
from broker.pollers import faults, replies, serial_port
from broker.pollers.replies import ALL_FIELDS, BRIEF_FIELDS, LISTING_FIELDS, Page

Query = Mapping[str, str | None]

MAX_REPLY_BYTES = 8 * 2**20
CALL_SECONDS = 10
LIST_SECONDS = 60
# In this version, a zone that is down doesn't fail the listing of the others.
API_VERSION = "2026-11-01"
# Threads are made as needed, and each zone's calls are capped, so a hung zone can't use these up.
MAX_THREADS = 2048


class ComputeError(Exception):
    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.detail)
        self.fault = fault
        self.is_passing = not fault.lasting and fault.code != faults.QUOTA


class NoSuchInstance(Exception):
    """A read found no VM of that name. That proves no deletion, but is a reason to check."""


class Oversized(Exception):
    """The guest's attributes are too large to read in one call, or are not text."""


class Compute:
    def __init__(self, settings: config.Compute) -> None:
        credentials = _credentials(settings)
        host = f"compute.{credentials.universe_domain}"
        self.session = AuthorizedSession(credentials, default_host=host)  # type: ignore[no-untyped-call]
        self.session.trust_env = not settings.emulated
        self.session.headers["x-goog-api-version"] = API_VERSION
        self.session.headers["User-Agent"] = "bootstrap-broker (gzip)"  # or nothing is compressed
        for scheme in ("http://", "https://"):
            self.session.mount(scheme, HTTPAdapter(pool_maxsize=64))
        if not settings.emulated:
            # This comes last: a client certificate lives in the adapter that it mounts.
            self.session.configure_mtls_channel()  # type: ignore[no-untyped-call]
            if mtls.should_use_mtls_endpoint(self.session.is_mtls):
                host = "compute.mtls.googleapis.com"
        self.endpoint = (settings.endpoint or f"https://{host}").rstrip("/")
        self._threads = ThreadPoolExecutor(MAX_THREADS, "compute")

    async def list_page(
        self,
        project: str,
        labels: Mapping[str, str],
        token: str,
        *,
        detailed: bool,
        names: str = "",
    ) -> Page:
        """The VMs with these labels and, if that is given, a name that matches this pattern."""
        return await self._call(
            "list", project, self._list, _filter(labels, names), token, detailed
        )

    async def get(self, project: str, zone: str, handle: str) -> Facts | None:
        """By name or instance id. None if there is no such VM."""
        return await self._call("get", project, self._get, zone, handle)

    async def read(self, project: str, zone: str, name: str, path: str | None) -> dict[str, str]:
        """All of a VM's attributes, or just the one at `path`."""
        return await self._call("getGuestAttributes", project, self._read, zone, name, path)

    async def read_port(self, project: str, zone: str, name: str) -> str:
        """The end of what the VM has written to serial port 4."""
        return await self._call("getSerialPortOutput", project, self._read_port, zone, name)

    async def _call[T](self, method: str, project: str, call: Callable[..., T], *args: object) -> T:
        loop = asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(self._threads, call, project, *args)
        except GoogleAPICallError as error:
            reasons = [each.get("reason", "") for each in error.errors if isinstance(each, dict)]
            fault = faults.refused(method, project, error.code or 0, reasons, _message(error))
        except GoogleAuthError as error:
            fault = _credentials_fault(error)
        except (requests.RequestException, ParseError) as error:
            fault = faults.no_answer(self.endpoint, error)
        raise ComputeError(fault)

    def _list(self, project: str, matching: str, token: str, detailed: bool) -> Page:
        mask = LISTING_FIELDS.format(ALL_FIELDS if detailed else BRIEF_FIELDS)
        query = {"filter": matching or None, "pageToken": token or None, "fields": mask}
        reply = self._send(f"{project}/aggregated/instances", query, LIST_SECONDS)
        return replies.page(project, reply.content, detailed=detailed)

    def _get(self, project: str, zone: str, handle: str) -> Facts | None:
        try:
            reply = self._send(f"{project}/zones/{zone}/instances/{handle}", {"fields": ALL_FIELDS})
        except GoogleAPICallError as error:
            if _is_about_the_instance(error):
                return None
            raise
        return replies.instance(project, zone, reply.content)

    def _read(self, project: str, zone: str, name: str, path: str | None) -> dict[str, str]:
        query = {"variableKey": path} if path else {"queryPath": ""}
        try:
            reply = self._send(f"{project}/zones/{zone}/instances/{name}/getGuestAttributes", query)
        except GoogleAPICallError as error:
            if error.code == 404 and "Guest Attribute" in error.message:
                return {}
            if _is_about_the_instance(error):
                raise NoSuchInstance from None
            raise
        body = bytearray()
        with reply:
            for chunk in reply.iter_content(2**16):
                body += chunk
                if len(body) > MAX_REPLY_BYTES:
                    raise Oversized
        try:
            return replies.attributes(bytes(body), path)
        except ParseError:
            # A value that isn't text spoils the whole reply, but must not hide the key.
            raise Oversized from None

    def _read_port(self, project: str, zone: str, name: str) -> str:
        query = {"port": str(serial_port.PORT), "start": str(-serial_port.TAIL_BYTES)}
        try:
            reply = self._send(f"{project}/zones/{zone}/instances/{name}/serialPort", query)
        except GoogleAPICallError as error:
            if _is_about_the_instance(error):
                raise NoSuchInstance from None
            raise
        return replies.serial_output(reply.content)

    def _send(self, path: str, query: Query, seconds: float = CALL_SECONDS) -> requests.Response:
        """The reply's body has not been read yet."""
        url = f"{self.endpoint}/compute/v1/projects/{path}?prettyPrint=false"
        reply = self.session.get(url, params=query, timeout=seconds, stream=True)
        if not reply.ok:
            raise from_http_response(reply)  # type: ignore[no-untyped-call]
        return reply


def _credentials(settings: config.Compute) -> Any:
    if settings.emulated:
        return AnonymousCredentials()  # type: ignore[no-untyped-call]
    try:
        found: Any = google.auth.default(["https://www.googleapis.com/auth/compute.readonly"])[0]
    except DefaultCredentialsError as error:
        cause = str(error.args[0]).partition(". ")[0].rstrip(".")
        raise CannotStart(
            f"No Google credentials: {cause}. Attach a service account to this VM, or run "
            "`gcloud auth application-default login`. To try it without Google, run `broker demo`."
        ) from None
    except OSError as error:
        raise CannotStart(
            f"Can't read the Google credentials in {error.filename}: {error.strerror}. "
            f"Let the broker's user, whose number is {os.getuid()}, read that file."
        ) from None
    if isinstance(found, service_account.Credentials):
        # As in Google's clients, a key file signs its own tokens and needs no token server.
        return found.with_always_use_jwt_access(True)  # type: ignore[no-untyped-call]
    return found


def _credentials_fault(error: GoogleAuthError) -> Fault:
    for cause in (error, error.__cause__):
        if isinstance(cause, TransportError):
            # google-auth reports the metadata server's 404 as it does a failed connection.
            if re.search(r"/service-accounts/.* Status: 404", str(cause)):
                return faults.no_service_account()
            return faults.no_token(str(error), lasting=False)
    return faults.no_token(str(error), lasting=not error.retryable)


def _filter(labels: Mapping[str, str], names: str) -> str:
    if not names:
        terms = [
            f"labels.{k}:*" if v in ("*", "") else f'labels.{k} = "{v}"' for k, v in labels.items()
        ]
    else:  # Compute's other dialect, in which every term is a regular expression
        terms = [f'name eq "{names}"', *(f'labels.{k} eq "{v}"' for k, v in labels.items() if v)]
    return " ".join(f"({term})" for term in terms)


def _message(error: GoogleAPICallError) -> str:
    """Google's words, without the method and URL that its library puts first."""
    return re.sub(r"^GET \S+: ", "", error.message)[:500]


def _is_about_the_instance(error: GoogleAPICallError) -> bool:
    """A missing project, or a proxy's error page, is a 404 too."""
    return error.code == 404 and "/instances/" in _message(error) and bool(error.errors)
