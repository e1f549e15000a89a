"""The running broker: the API and the leased jobs, on one event loop."""

import asyncio
import ctypes
import gc
import os
import resource
import signal
import ssl
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import structlog
import uvloop

from broker import dashboard, systemd
from broker.api import app, server
from broker.config import Settings
from broker.errors import CannotStart
from broker.hooks.dispatcher import Dispatcher
from broker.instances import settings_changes, source_health
from broker.pollers.compute import Compute
from broker.pollers.project import ProjectPoller
from broker.runtime import housekeeping
from broker.runtime.jobs import HeldLease, Job, JobRunner, Jobs
from broker.runtime.runtime import Runtime
from broker.ssh import pins
from broker.store import leases
from broker.store.database import Database
from broker.store.transaction import Snapshot

# Docker kills after ten.
STOP_SECONDS = 7
_M_ARENA_MAX = -8

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Reloads:
    read_settings: Callable[[], Settings]
    asked: asyncio.Event = field(default_factory=asyncio.Event)


def serve(
    settings: Settings,
    on_ready: Callable[[str], None] = lambda url: None,
    read_settings: Callable[[], Settings] | None = None,
) -> None:
    """Run as the whole process, until SIGTERM or SIGINT. SIGHUP calls `read_settings`."""

    async def until_signalled() -> None:
        stop, loop = asyncio.Event(), asyncio.get_running_loop()
        reloads = Reloads(read_settings) if read_settings else None

        def on_signal(*_: object) -> None:
            _exit_within(STOP_SECONDS)
            with suppress(RuntimeError):  # a second signal, after the loop has closed
                loop.call_soon_threadsafe(stop.set)

        # Not the loop's own handlers, which would sleep through a start that hangs.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, on_signal)
        if reloads:
            loop.add_signal_handler(signal.SIGHUP, reloads.asked.set)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
        await run(settings, stop, on_ready, reloads)

    # Each open wait is a socket.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2**20), most))
    # Requests shouldn't wait long on a thread that parses a listing, or on the collector.
    sys.setswitchinterval(0.001)
    gc.freeze()
    gc.set_threshold(20_000, 20, 50)
    # glibc gives each thread a heap, and each would keep the memory of its largest answer.
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    uvloop.run(until_signalled())


async def run(
    settings: Settings,
    stop: asyncio.Event,
    on_ready: Callable[[str], None],
    reloads: Reloads | None = None,
) -> None:
    _require_sources(settings)
    tls, compute = server.tls_context(settings), Compute(settings.compute)
    with (
        server.listen(settings) as listener,
        Database(settings) as database,
        database.backend.serving(),
    ):
        database.verify()
        runtime = Runtime(database)
        async with (
            runtime.running(),
            app.serving(runtime, dashboard.install) as application,
            asyncio.TaskGroup() as tasks,
        ):
            http = server.Server(application, settings, tls)
            working = tasks.create_task(_work(runtime, http, compute, reloads))
            answering = tasks.create_task(http.serve([listener]))
            url = server.url_of(settings, listener)
            log.info("serving", url=url, database=database.backend.name)
            systemd.report_ready()
            on_ready(url)

            await stop.wait()
            log.info("stopping")
            runtime.begin_stopping()
            http.should_exit = True
            working.cancel()
            await asyncio.wait([answering, working])


async def _work(
    runtime: Runtime, http: server.Server, compute: Compute, reloads: Reloads | None
) -> None:
    """Run the jobs, and start them anew when the settings change. Requests go on meanwhile."""
    async with asyncio.TaskGroup() as tasks:
        jobs = tasks.create_task(JobRunner(runtime, partial(_jobs, compute)).run())
        while reloads and await reloads.asked.wait():
            reloads.asked.clear()
            old = runtime.settings
            try:
                new, tls, compute = await asyncio.to_thread(_prepare, reloads, old, compute)
            except Exception as error:  # whatever is wrong with the files, serving must go on
                log.error("settings not reloaded; the old ones stay in force", cause=str(error))
                systemd.report_reload(f"Kept the old settings. {error}")
                continue
            if new != old:
                # First, so that no job sees two sets of settings. Each hands over as at a stop.
                jobs.cancel()
                await asyncio.wait([jobs])
                runtime.change_settings(new)
                jobs = tasks.create_task(JobRunner(runtime, partial(_jobs, compute)).run())
            http.configure(new, tls)
            log.info("settings reloaded", changed=old.differences(new))
            systemd.report_reload("Reloaded.")


def _prepare(
    reloads: Reloads, old: Settings, compute: Compute
) -> tuple[Settings, ssl.SSLContext | None, Compute]:
    """All that can fail in a reload, done before anything changes."""
    new = reloads.read_settings()
    _require_sources(new)
    tls = server.tls_context(new)
    fixed = [name for name in old.differences(new) if name in ("database", "host", "port")]
    if bool(new.tls_cert) != bool(old.tls_cert):
        fixed.append("whether TLS is on")
    if fixed:
        raise CannotStart(f"Only a restart can change {' and '.join(fixed)}.")
    return new, tls, compute if new.compute == old.compute else Compute(new.compute)


def _require_sources(settings: Settings) -> None:
    if not settings.sources:
        raise CannotStart(
            "There is nothing to watch. Add [[sources]] to broker.toml, "
            "or pass --project and --label."
        )


def _jobs(compute: Compute, db: Snapshot) -> Jobs:
    jobs: dict[str, Callable[[HeldLease], Job]] = {
        leases.polling(project): partial(ProjectPoller, compute, project)
        for project in (*db.settings.projects, *source_health.removed_projects(db))
    }
    tidying = partial(
        housekeeping.Housekeeping, [pins.pin_due, settings_changes.close_removed_projects]
    )
    return {**jobs, "webhooks": Dispatcher, housekeeping.LEASE: tidying}


def _exit_within(seconds: float) -> None:
    """Nothing can interrupt a thread in a call that hangs, and Python would wait for it.

    Leaving it behind is safe: whatever was not committed has not been told to anyone.
    """

    def leave() -> None:
        log.warning("stopped without waiting for a call to Compute or the database")
        os._exit(0)

    timer = threading.Timer(seconds, leave)
    timer.daemon = True
    timer.start()
