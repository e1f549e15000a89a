"""Schemathesis over the OpenAPI document, under each scope, with another project to keep hidden."""

import tempfile
from collections.abc import Iterator

import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

from broker.emulator import Control, Emulator
from broker.model import Scope
from soak.result import Result
from tests.support.broker import KEY, LABELS, PROJECT, QUICK, SOURCE, ZONE, Broker, new_key
from tests.support.postgres import Postgres

HIDDEN = "hidden-project"
# Only an answer that leaks could hold this: no request does.
SECRET = "c0ffee-secret"
CHECKS = [not_a_server_error, status_code_conformance, response_schema_conformance]


def _exercise(broker: Broker, scope: Scope, examples: int) -> tuple[int, list[str]]:
    token = broker.create_token(f"schema-{scope}", scope, projects=[PROJECT])
    schema = schemathesis.openapi.from_url(f"{broker.url}/openapi.json")
    sent, faults = 0, []
    for operation in (found.ok() for found in schema.get_all_operations()):
        cases = st.one_of(*(operation.as_strategy(mode) for mode in schemathesis.GenerationMode))

        @settings(
            max_examples=examples,
            derandomize=True,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(cases, st.sampled_from([None, PROJECT, HIDDEN]))
        def send(case, project):
            nonlocal sent
            sent += 1
            if project:  # chance alone would never name a VM that exists
                for parameters in filter(None, [case.path_parameters, case.query]):
                    real = {"project": project, "zone": ZONE, "instance": "web-1"}
                    parameters.update(
                        {name: real[name] for name in real.keys() & parameters.keys()}
                    )
            holds = {"/v1/wait": "timeout", "/v1/events": "wait"}
            if case.path in holds:
                case.query = {**(case.query or {}), holds[case.path]: 0}
            if isinstance(case.body, dict) and "url" in case.body:
                case.body["url"] = "http://127.0.0.1:9/"  # never a generated host
            response = case.call_and_validate(
                headers={"Authorization": f"Bearer {token}"}, checks=CHECKS
            )
            assert SECRET not in response.text
            if case.method != "GET" and case.path != "/v1/refresh" and scope is Scope.READ:
                assert response.status_code >= 400

        try:
            send()
        except (Exception, BaseExceptionGroup) as fault:
            faults.append(f"{operation.label} as {scope}: {fault!r:.600}")
    if not sent:
        faults.append(f"no request was generated as {scope}")
    return sent, faults


def run(quick: bool) -> Iterator[Result]:
    with (
        tempfile.TemporaryDirectory() as folder,
        Postgres() as postgres,
        Emulator() as emulator,
        Control(emulator.url) as cloud,
    ):
        databases = {"PostgreSQL": postgres.new_database()}
        if not quick:
            databases["SQLite"] = f"sqlite:///{folder}/broker.db"
        vms = [
            cloud.create(PROJECT, ZONE, "web-1", labels=LABELS, attributes={KEY: new_key()}),
            cloud.create(
                HIDDEN, ZONE, "web-1", labels=LABELS, attributes={KEY: new_key(), "app/a": SECRET}
            ),
        ]
        sources = [SOURCE, {**SOURCE, "project": HIDDEN, "minion_id": f"{{name}}.{SECRET}"}]
        for name, url in databases.items():
            compute = {"endpoint": cloud.url, **QUICK}
            with Broker(database=url, compute=compute, sources=sources) as broker:
                for vm in vms:
                    broker.await_key(vm, "approved")
                scopes = [Scope.READ, Scope.ADMIN] if quick else list(Scope)
                outcomes = [_exercise(broker, scope, 8 if quick else 60) for scope in scopes]
            faults = [fault for _, found in outcomes for fault in found]
            seen = (
                "; ".join(faults)
                or f"{sum(sent for sent, _ in outcomes):,} requests; no 5xx, no leak"
            )
            yield Result(f"Schemathesis under each scope, on {name}", seen, not faults)
