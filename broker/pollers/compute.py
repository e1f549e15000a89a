"""The one adapter around Google's client: plain values out, and one kind of error."""

import asyncio
import io
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import google.auth
import requests
from google.api_core.exceptions import GoogleAPICallError, from_http_response
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError, TransportError
from google.cloud import compute_v1
from google.protobuf.json_format import ParseError
from requests.adapters import HTTPAdapter

from broker import config
from broker.errors import CannotStart
from broker.instances.facts import Facts
from broker.model import Fault
from broker.pollers import faults, replies
from broker.pollers.replies import Page

T = TypeVar("T")

MAX_REPLY_BYTES = 8 * 2**20
CALL_SECONDS = 10
LIST_SECONDS = 60
# In this version, a zone that is down doesn't fail the listing of the others.
LISTING_VERSION = "2026-11-01"
# Threads are made on demand, and each zone's calls are capped, so a hung zone can't use these up.
MAX_THREADS = 2048

_MASK_HEADER = "x-goog-fieldmask"


class ComputeError(Exception):
    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.detail)
        self.fault = fault
        self.is_passing = not fault.lasting and fault.code != faults.QUOTA


class NoSuchInstance(Exception):
    """A read found no VM of that name. It proves nothing, but is worth a look."""


class Oversized(Exception):
    """The guest's attributes can't be taken in whole."""


class Compute:
    def __init__(self, settings: config.Compute) -> None:
        self._client = compute_v1.InstancesClient(
            credentials=_credentials(settings),
            client_options={"api_endpoint": settings.endpoint and settings.endpoint.rstrip("/")},
        )
        # The client has no option for the size of its pool or of a reply.
        self.session: requests.Session = self._client.transport._session  # type: ignore[attr-defined]
        self.session.trust_env = not settings.emulated
        for scheme in ("http://", "https://"):
            self.session.mount(scheme, _Adapter(pool_maxsize=64))
        self._threads = ThreadPoolExecutor(MAX_THREADS, "compute")

    async def list_page(
        self, project: str, labels: Mapping[str, str], token: str, *, detailed: bool
    ) -> Page:
        return await self._call(
            "list", project, partial(self._list, project, labels, token, detailed)
        )

    async def get(self, project: str, zone: str, handle: str) -> Facts | None:
        """By name or instance id. None if there is no such VM."""
        return await self._call("get", project, partial(self._get, project, zone, handle))

    async def read(self, project: str, zone: str, name: str, path: str | None) -> dict[str, str]:
        """All of a VM's attributes, or just the one at `path`."""
        return await self._call(
            "getGuestAttributes", project, partial(self._read, project, zone, name, path)
        )

    async def _call(self, method: str, project: str, call: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, call)
        except GoogleAPICallError as error:
            reasons = [each.get("reason", "") for each in error.errors if isinstance(each, dict)]
            fault = faults.refused(method, project, error.code or 0, reasons, _message(error))
        except GoogleAuthError as error:
            passing = error.retryable or TransportError in map(type, (error, error.__cause__))
            fault = faults.no_token(str(error), lasting=not passing)
        except (requests.RequestException, ParseError, UnicodeError) as error:
            fault = faults.no_answer(self._client.api_endpoint, error)
        raise ComputeError(fault)

    def _list(self, project: str, labels: Mapping[str, str], token: str, detailed: bool) -> Page:
        terms = (
            f"(labels.{k}:*)" if v in ("*", "") else f'(labels.{k} = "{v}")'
            for k, v in labels.items()
        )
        # Every VM is listed every few seconds, and the client would spend most of a poller's time
        # on turning those pages into messages. So only its session is used here.
        reply = self.session.get(
            f"{self._client.transport.host}/compute/v1/projects/{project}/aggregated/instances",
            params={"filter": " ".join(terms) or None, "pageToken": token or None},
            headers={
                "x-goog-api-version": LISTING_VERSION,
                _MASK_HEADER: replies.listing_mask(detailed=detailed),
            },
            timeout=LIST_SECONDS,
        )
        if not reply.ok:
            raise from_http_response(reply)  # type: ignore[no-untyped-call]
        return replies.page(project, reply.content, detailed=detailed)

    def _get(self, project: str, zone: str, handle: str) -> Facts | None:
        try:
            vm = self._client.get(
                project=project, zone=zone, instance=handle, **_options(replies.ALL_FIELDS)
            )
        except GoogleAPICallError as error:
            if _is_about_the_instance(error):
                return None
            raise
        return replies.facts(project, zone, compute_v1.Instance.pb(vm))

    def _read(self, project: str, zone: str, name: str, path: str | None) -> dict[str, str]:
        query = {"variable_key": path} if path else {"query_path": ""}
        request = {"project": project, "zone": zone, "instance": name, **query}
        try:
            reply = self._client.get_guest_attributes(request, **_options())
        except GoogleAPICallError as error:
            if error.code == 404 and "Guest Attribute" in error.message:
                return {}
            if _is_about_the_instance(error):
                raise NoSuchInstance from None
            raise
        except (ParseError, UnicodeError):
            # A value that isn't text spoils the whole reply, but must not hide the key.
            raise Oversized from None
        items = compute_v1.GuestAttributes.pb(reply).query_value.items
        if path and not items:
            return {path: reply.variable_value}
        return {f"{item.namespace}/{item.key}": item.value for item in items}


class _Adapter(HTTPAdapter):
    def send(
        self, request: requests.PreparedRequest, *args: Any, **kwargs: Any
    ) -> requests.Response:
        # The client can only send a mask as a header, but `fields` is what Compute documents.
        mask = request.headers.pop(_MASK_HEADER, None)
        request.prepare_url(request.url, {"fields": mask, "prettyPrint": "false"})
        response = super().send(request, *args, **kwargs)
        if "/getGuestAttributes" in request.path_url:
            body = io.BytesIO()
            for chunk in response.iter_content(2**16):
                body.write(chunk)
                if body.tell() > MAX_REPLY_BYTES:
                    response.close()
                    raise Oversized
            response._content = body.getvalue()
        return response


def _credentials(settings: config.Compute) -> Any:
    if settings.emulated:
        return AnonymousCredentials()  # type: ignore[no-untyped-call]
    try:
        return google.auth.default(["https://www.googleapis.com/auth/compute.readonly"])[0]
    except DefaultCredentialsError as error:
        cause = str(error.args[0]).partition(". ")[0].rstrip(".")
        raise CannotStart(
            f"No Google credentials: {cause}. Attach a service account to this VM, or run "
            "`gcloud auth application-default login`. To try it without Google, run `broker demo`."
        ) from None


def _options(mask: str = "") -> dict[str, Any]:
    # The client's own retries would spend calls that the budget never sees.
    return {
        "retry": None,
        "timeout": CALL_SECONDS,
        "metadata": [(_MASK_HEADER, mask)] if mask else [],
    }


def _message(error: GoogleAPICallError) -> str:
    """Google's words, without the method and URL that the client puts first."""
    return re.sub(r"^GET \S+: ", "", error.message)[:500]


def _is_about_the_instance(error: GoogleAPICallError) -> bool:
    """A missing project, or a proxy's error page, is a 404 too."""
    return error.code == 404 and "/instances/" in _message(error) and bool(error.errors)
