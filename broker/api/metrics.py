"""Prometheus metrics, worked out at each scrape for the projects that the token sees."""

import math
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import get_args, get_type_hints

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from broker.api import problems
from broker.api.auth import Reader
from broker.api.routing import TheRuntime
from broker.auth import visibility
from broker.hooks import endpoints
from broker.instances import counts, sources
from broker.keys.reasons import Reason
from broker.minions import counts as minion_counts
from broker.minions import masters
from broker.model import Principal, Stage
from broker.ssh import hosts
from broker.store.tables import EndpointState
from broker.store.transaction import Snapshot

QUANTILES = (0.5, 0.9, 0.99)
HEALTHS = get_args(get_type_hints(sources.SourceView)["health"])

Samples = Iterable[tuple[dict[str, str], float]]

router = APIRouter(tags=["Probes"])


def install(app: FastAPI) -> None:
    app.include_router(router)


class Exposition(Response):
    media_type = CONTENT_TYPE_PLAIN_0_0_4


class Scrape(list[Metric]):
    def collect(self) -> Iterable[Metric]:
        return self


@router.get(
    "/metrics",
    response_class=Exposition,
    responses=problems.documented({401: "No valid token", 503: "The database can't be used"}),
)
async def get_metrics(request: Request, runtime: TheRuntime, who: Reader) -> Response:
    """For Prometheus. Scope `read`."""
    scrape = await runtime.read(_scrape, who)
    if who.projects is None:  # these tell of every project's callers
        count = len(request.app.state.waits)
        scrape.append(_metric("open_waits", "Waits open on this replica.", [({}, count)]))
        scrape += ProcessCollector(registry=None).collect()
    return Exposition(generate_latest(scrape))


def _scrape(db: Snapshot, who: Principal) -> Scrape:
    parts = (_sources, _instances, _approvals, _masters, _minions, _webhooks)
    return Scrape(metric for part in parts for metric in part(db, who))


def _sources(db: Snapshot, who: Principal) -> Iterator[Metric]:
    found = sources.describe(db, who) + sources.describe_removed(db, who)
    yield _metric(
        "source_health",
        "1 for the source's present health.",
        [({"source": s["name"], "health": h}, s["health"] == h) for s in found for h in HEALTHS],
    )
    yield _metric(
        "source_staleness_seconds",
        "Time since the source was last listed; infinite if it never was.",
        [({"source": s["name"]}, _age(db, s["listed_at"], never=math.inf)) for s in found],
    )
    yield _metric(
        "source_listing_seconds",
        "How long the last complete listing took.",
        [({"source": s["name"]}, s["listing_seconds"] or 0) for s in found],
    )
    yield _metric(
        "source_deletion_check_lag_seconds",
        "How overdue the oldest check for a deleted VM was, at the last listing.",
        [({"source": s["name"]}, s["deletion_check_lag_seconds"]) for s in found],
    )
    # A project's sources share its calls.
    regions = [
        ({"project": project, "region": region}, spent)
        for project, calls in {s["project"]: s["calls"] for s in found}.items()
        for region, spent in calls.items()
    ]
    yield _metric(
        "compute_calls",
        "Calls to Compute. Listings count as the region global.",
        [(labels, spent["total"]) for labels, spent in regions],
        "counter",
    )
    yield _metric(
        "compute_quota_errors",
        "Calls that Compute refused for quota.",
        [(labels, spent["quota_errors"]) for labels, spent in regions],
        "counter",
    )
    yield _metric(
        "compute_budget_used_ratio",
        "The share of calls_per_minute that was spent in the last minute.",
        [(k, spent["last_minute"] / db.settings.compute.calls_per_minute) for k, spent in regions],
    )


def _instances(db: Snapshot, who: Principal) -> Iterator[Metric]:
    names = [source.name for source in visibility.sources(db.settings, who)]
    stages = counts.instances_by_stage(db, who)
    held, reasons = counts.held_keys(db, who)
    yield _metric("revision", "The revision of the latest event.", [({}, db.revision)])
    yield _metric(
        "instances",
        "VMs that exist.",
        [({"source": n, "stage": stage}, stages[n, stage]) for n in names for stage in Stage],
    )
    changed = hosts.count_changed(db, who)
    yield _metric(
        "changed_host_keys",
        "VMs whose changed SSH host keys await an operator.",
        [({"source": n}, changed[n]) for n in names],
    )
    yield _metric("held_keys", "Keys that are held.", [({"source": n}, held[n]) for n in names])
    yield _metric(
        "held_key_reasons",
        "Keys that are held for a reason. A key can have several.",
        [({"source": n, "reason": why}, reasons[n, why]) for n in names for why in Reason],
    )


def _approvals(db: Snapshot, who: Principal) -> Iterator[Metric]:
    names = {source.name for source in visibility.sources(db.settings, who)}
    yield _metric(
        "creation_to_approval_seconds",
        "From a VM's creation to the broker's own approval of its key, in the last hour.",
        [
            ({"source": name, "quantile": str(rank)}, seconds[math.ceil(rank * len(seconds)) - 1])
            for name, seconds in counts.approval_seconds(db).items()
            if name in names
            for rank in QUANTILES
        ],
        "summary",
    )


def _masters(db: Snapshot, who: Principal) -> Iterator[Metric]:
    found = [({"master": master["name"]}, master) for master in masters.describe(db, who)]
    yield _metric(
        "master_silence_seconds",
        "Time since the master last reported.",
        [(labels, _age(db, master["reported_at"])) for labels, master in found],
    )
    yield _metric(
        "master_lag_keys",
        "Approvals and revocations that the master has yet to apply.",
        [(labels, master["lag"]) for labels, master in found],
    )
    yield _metric(
        "master_revision",
        "How far along the feed the master has applied.",
        [(labels, master["revision"]) for labels, master in found],
    )
    yield _metric(
        "master_conflicts",
        "Approved keys that the master would not install.",
        [(labels, len(master["conflicts"])) for labels, master in found],
    )
    yield _metric(
        "master_problem",
        "1 if the master reports that it can't install any key.",
        [(labels, master["problem"] is not None) for labels, master in found],
    )
    yield _metric(
        "master_outdated",
        "1 if the master's engine must be installed again.",
        [(labels, master["outdated"]) for labels, master in found],
    )


def _minions(db: Snapshot, who: Principal) -> Iterator[Metric]:
    names = [source.name for source in visibility.sources(db.settings, who)]
    overdue, failed = minion_counts.not_joined(db, who), minion_counts.failed_highstates(db, who)
    yield _metric(
        "minions_not_joined",
        "VMs that have run for 10 minutes, and whose key is installed, but that have not joined.",
        [({"source": name}, overdue[name]) for name in names],
    )
    yield _metric(
        "minions_highstate_failed",
        "Running VMs whose last highstate failed.",
        [({"source": name}, failed[name]) for name in names],
    )


def _webhooks(db: Snapshot, who: Principal) -> Iterator[Metric]:
    found = [({"webhook": hook["id"]}, hook) for hook in endpoints.describe(db, who)]
    yield _metric(
        "webhook_state",
        "1 for the endpoint's present state.",
        [({**k, "state": s}, hook["state"] == s) for k, hook in found for s in EndpointState],
    )
    yield _metric(
        "webhook_degraded",
        "1 if the endpoint is delivering, but its filter names a source that was removed.",
        [(labels, hook["health"] == "degraded") for labels, hook in found],
    )
    yield _metric(
        "webhook_lag_revisions",
        "The events that the endpoint has yet to get.",
        [(labels, hook["lag"]) for labels, hook in found],
    )
    yield _metric(
        "webhook_lag_seconds",
        "The age of the first event that the endpoint has yet to get.",
        [(labels, _age(db, hook["behind_since"])) for labels, hook in found],
    )
    yield _metric(
        "webhook_failures",
        "Attempts that have failed in a row.",
        [(labels, hook["failures"]) for labels, hook in found],
    )


def _metric(name: str, meaning: str, samples: Samples, kind: str = "gauge") -> Metric:
    metric = Metric(f"broker_{name}", meaning, kind)
    for labels, value in samples:
        metric.add_sample(metric.name + ("_total" if kind == "counter" else ""), labels, value)
    return metric


def _age(db: Snapshot, time: str | None, never: float = 0) -> float:
    if time is None:
        return never
    return max((db.now - datetime.fromisoformat(time)).total_seconds(), 0)
