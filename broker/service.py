"""The running broker: the API and the leased jobs, on one event loop."""

import asyncio
import gc
import os
import resource
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import structlog
import uvloop

from broker import dashboard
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

log = structlog.get_logger()


def serve(settings: Settings, on_ready: Callable[[str], None] = lambda url: None) -> None:
    """Run as the whole process, until SIGTERM or SIGINT."""

    async def until_signalled() -> None:
        stop, loop = asyncio.Event(), asyncio.get_running_loop()

        def on_signal(*_: object) -> None:
            _exit_within(STOP_SECONDS)
            with suppress(RuntimeError):  # a second signal, after the loop has closed
                loop.call_soon_threadsafe(stop.set)

        # Not the loop's own handlers, which would sleep through a start that hangs.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, on_signal)
        await run(settings, stop, on_ready)

    # Each open wait is a socket.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2**20), most))
    # Requests shouldn't wait long on a thread that parses a listing, or on the collector.
    sys.setswitchinterval(0.001)
    gc.freeze()
    gc.set_threshold(20_000, 20, 50)
    uvloop.run(until_signalled())


async def run(settings: Settings, stop: asyncio.Event, on_ready: Callable[[str], None]) -> None:
    if not settings.sources:
        raise CannotStart(
            "There is nothing to watch. Add [[sources]] to broker.toml, "
            "or pass --project and --label."
        )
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
            working = tasks.create_task(JobRunner(runtime, partial(_jobs, compute)).run())
            http = server.Server(application, settings, tls)
            answering = tasks.create_task(http.serve([listener]))
            url = server.url_of(settings, listener)
            log.info("serving", url=url, database=database.backend.name)
            on_ready(url)

            await stop.wait()
            log.info("stopping")
            runtime.begin_stopping()
            http.should_exit = True
            working.cancel()
            await asyncio.wait([answering, working])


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
