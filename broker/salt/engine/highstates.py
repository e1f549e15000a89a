"""Sums up a highstate from a job's return. Comments and changes hold secrets, so they stay here."""

from collections.abc import Iterator
from typing import Any

from broker.salt.engine.common import Json

NO_STATES = "no_|-states_|-states_|-None"  # Salt's entry when the top file matches nothing
NOT_WHOLE = ("test", "mock", "mods", "exclude", "whitelist")  # for a dry run or a partial one


def highstates_in(job: Json) -> Iterator[Json]:
    calls = [(job.get("fun"), job.get("fun_args"), job.get("return"), job.get("retcode"))]
    if isinstance(job.get("fun"), list):  # as from `salt '*' test.ping,state.apply ,`
        calls = [
            (name, *(part_of(job.get(f), n, name) for f in ("fun_args", "return", "retcode")))
            for n, name in enumerate(job["fun"])
        ]
    for function, arguments, result, retcode in calls:
        if is_highstate(function, arguments or []) and (summary := summary_of(result, retcode)):
            yield {"jid": printable(job.get("jid")), **summary}


def part_of(values: Any, position: int, name: str) -> Any:
    if isinstance(values, dict):
        return values.get(name)
    return values[position] if isinstance(values, list) and position < len(values) else values


def is_highstate(function: Any, arguments: list[Any]) -> bool:
    if function not in ("state.highstate", "state.apply"):
        return False
    unnamed, named = [], {}
    for argument in arguments:
        if isinstance(argument, dict):
            named.update(argument)
        elif "=" in str(argument):  # salt-call sends its arguments as they were typed
            name, _, value = str(argument).partition("=")
            named[name] = value
        else:
            unnamed.append(argument)
    # The first argument of state.apply is `mods`, and that of state.highstate is `test`.
    values = [*unnamed[:1], *map(named.get, NOT_WHOLE)]
    return all(str(value).lower() in ("none", "false", "", "[]") for value in values)


def summary_of(result: Any, retcode: Any) -> Json | None:
    """None if no highstate was tried."""
    if not isinstance(result, dict):
        busy = "is running as PID" in str(result)
        return None if busy or not retcode else {"ok": False, "error": "not_rendered"}
    if NO_STATES in result:
        return {"ok": False, "error": "no_states"}
    # Otherwise it was queued or disabled, or the minion's own settings made it a dry run.
    if not all(isinstance(s, dict) and s.get("result") is not None for s in result.values()):
        return None
    failed = [
        printable(state.get("__id__") or str(tag).partition("_|-")[2].partition("_|-")[0])
        for tag, state in result.items()
        if not state["result"]
    ]
    return {
        # Salt's own judgement, which forgives a failure that an `onfail` state made good.
        "ok": not failed if retcode is None else retcode == 0,
        "succeeded": len(result) - len(failed),
        "changed": sum(bool(state.get("changes")) for state in result.values()),
        "failed": len(failed),
        "failed_states": list(dict.fromkeys(failed))[:50],
    }


def printable(value: object) -> str:
    return "".join(c if c.isprintable() else "?" for c in str(value)[:200]) or "?"
