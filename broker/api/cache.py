"""Answers a repeated read of one VM from memory, ahead of all routing.

It only replays what the route would answer, to a token that is already known to be good.
"""

import asyncio
from collections import OrderedDict
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import orjson
from starlette.types import ASGIApp, Receive, Scope, Send

from broker.api.auth import Authenticator
from broker.auth import tokens
from broker.errors import Unavailable
from broker.instances import listing, views
from broker.model import Principal, instance_ref
from broker.runtime.changes import Changes
from broker.runtime.runtime import Runtime

MAX_BYTES = 160 * 2**20
# What Python spends on an entry besides its body.
ENTRY_BYTES = 500

# So many misses mean that somebody reads VM after VM, and loading them in bulk is far cheaper.
READ_AHEAD_AFTER = 100
READ_AHEAD_PAGE = 200

_PREFIX = "/v1/instances/"


class _Entry(NamedTuple):
    project: str
    named: str
    # Empty from when a commit touches the VM until it is loaded again.
    body: bytes


class InstanceCache:
    """Least recently used goes first."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._misses = 0
        self._reading_ahead: asyncio.Task[None] | None = None
        self._reloading: asyncio.Task[None] | None = None
        self._stale: set[str] = set()
        self._by_ref: OrderedDict[str, _Entry] = OrderedDict()
        self._ref_by_name: dict[str, str] = {}
        self._bytes = 0

    def get(self, address: str) -> _Entry | None:
        ref = self._ref_by_name.get(address, address)
        if entry := self._by_ref.get(ref):
            self._by_ref.move_to_end(ref)
        return entry if entry and entry.body else None

    async def load(self, who: Principal, address: listing.Address) -> bytes:
        serial = self._runtime.serial
        vm = await self._runtime.read(listing.get, who, address)
        body = orjson.dumps(vm)
        if serial == self._runtime.serial:  # or it may be out of date already
            self._put(vm, body, by_name=not address.handle.isdigit())
        self._misses += 1
        if self._misses == READ_AHEAD_AFTER:
            self._reading_ahead = asyncio.create_task(self._read_ahead())
        return body

    def close(self) -> None:
        for task in filter(None, (self._reading_ahead, self._reloading)):
            task.cancel()

    async def _read_ahead(self) -> None:
        wanted = listing.InstanceListing(limit=READ_AHEAD_PAGE)
        with suppress(Unavailable):
            while self._bytes < 0.9 * MAX_BYTES:
                serial = self._runtime.serial
                page = await self._runtime.read(listing.page, tokens.OWNER, wanted)
                found = page["instances"] if serial == self._runtime.serial else []
                # A name leads to the newest VM that has it, and namesakes are listed together.
                for before, vm, after in zip(found, found[1:], found[2:], strict=False):
                    if vm["name"] not in (before["name"], after["name"]):
                        self._put(vm, orjson.dumps(vm), by_name=True)
                if page["next"] is None:
                    return
                wanted = wanted.model_copy(update={"cursor": page["next"]})

    async def _reload(self) -> None:
        """Polling touches every VM in turn, which would else keep emptying the cache."""
        with suppress(Unavailable):
            while self._stale:
                refs = list(islice(self._stale, READ_AHEAD_PAGE))
                self._stale.difference_update(refs)
                found = await self._runtime.read(listing.by_ref, refs)
                for ref in refs:
                    entry, vm = self._by_ref.get(ref), found.get(ref)
                    if entry is None or entry.body or ref in self._stale:
                        continue  # overtaken while it was being read
                    if vm:
                        by_name = self._ref_by_name.get(_named(ref, vm["name"])) == ref
                        self._put(vm, orjson.dumps(vm), by_name=by_name)
                    else:
                        self._drop(ref)

    def _put(self, vm: views.Instance, body: bytes, *, by_name: bool) -> None:
        ref = instance_ref(vm["project"], vm["zone"], vm["instance_id"])
        body = bytes(memoryview(body))  # orjson's buffer is several times the size of its content
        entry = _Entry(vm["project"], _named(ref, vm["name"]), body)
        self._bytes += len(body) + ENTRY_BYTES
        self._drop(ref)
        self._by_ref[ref] = entry
        if by_name:
            self._ref_by_name[entry.named] = ref
        while self._bytes > MAX_BYTES:
            self._drop(next(iter(self._by_ref)))

    def on_changes(self, news: Changes) -> None:
        if news.everything:
            self._misses = 0
            for ref in list(self._by_ref):
                self._drop(ref)
        for vm in news.changed:
            self._ref_by_name.pop(_named(vm.ref, vm.name), None)
        for ref in news.touched:
            if entry := self._by_ref.get(ref):
                self._bytes -= len(entry.body)
                self._by_ref[ref] = entry._replace(body=b"")
                self._stale.add(ref)
        if self._stale and (self._reloading is None or self._reloading.done()):
            self._reloading = asyncio.create_task(self._reload())

    def _drop(self, ref: str) -> None:
        if entry := self._by_ref.pop(ref, None):
            self._bytes -= len(entry.body) + ENTRY_BYTES
            self._ref_by_name.pop(entry.named, None)


class Shortcut:
    def __init__(self, app: ASGIApp, cache: InstanceCache, authenticator: Authenticator) -> None:
        self._app = app
        self._cache = cache
        self._authenticator = authenticator

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = self._remembered(scope) if scope.get("method") == "GET" else None
        if body is None:
            return await self._app(scope, receive, send)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        return await send({"type": "http.response.body", "body": body})

    def _remembered(self, scope: Scope) -> bytes | None:
        path: str = scope["path"]
        entry = self._cache.get(path.removeprefix(_PREFIX)) if path.startswith(_PREFIX) else None
        if entry is None:
            return None
        header = next((v for k, v in scope["headers"] if k == b"authorization"), b"").decode(
            "latin-1"
        )
        scheme, _, secret = header.partition(" ")
        who = self._authenticator.remembered(tokens.digest(secret)) if scheme == "Bearer" else None
        return entry.body if who and who.sees(entry.project) else None


def _named(ref: str, name: str) -> str:
    return f"{ref.rpartition('/')[0]}/{name}"
