"""Which job returns count as a highstate. test_joining.py checks the common ones on real Salt."""

import pytest

from broker.minions.reports import Highstate
from broker.salt.engine.highstates import highstates_in

GOOD = {"pkg_|-web_|-nginx_|-installed": {"result": True, "changes": {"new": "secret"}}}
BAD = {"cmd_|-migrate_|-secret_|-run": {"result": False, "comment": "secret"}}
COUNTS = {"succeeded": 1, "changed": 1, "failed": 0, "failed_states": []}
PASSED = {"ok": True, **COUNTS}
FAILED = {"ok": False, **COUNTS, "failed": 1, "failed_states": ["migrate"]}
NOT_RENDERED = {"ok": False, "error": "not_rendered"}

CASES = {
    "a success": ({}, PASSED),
    "state.highstate": ({"fun": "state.highstate"}, PASSED),
    "with a pillar": ({"fun_args": [{"pillar": {"test": True}}, "pillar={a: b}"]}, PASSED),
    "test=False": ({"fun_args": ["test=False"]}, PASSED),
    "a failure": ({"return": GOOD | BAD, "retcode": 2}, FAILED),
    "one that onfail made good": ({"return": GOOD | BAD}, {**FAILED, "ok": True}),
    "no retcode": ({"return": GOOD | BAD, "retcode": None}, FAILED),
    "a broken sls": ({"return": ["Rendering SLS failed: secret"], "retcode": 1}, NOT_RENDERED),
    "an exception": ({"return": "Traceback: secret", "retcode": 1}, NOT_RENDERED),
    "among other functions": (
        {
            "fun": ["test.ping", "state.apply"],
            "fun_args": [[], []],
            "return": {"test.ping": True, "state.apply": GOOD},
            "retcode": {"test.ping": 0, "state.apply": 0},
        },
        PASSED,
    ),
    "another function": ({"fun": "state.sls"}, None),
    "one sls": ({"fun_args": ["web"]}, None),
    "one sls by name": ({"fun_args": [{"mods": "web"}]}, None),
    "some excluded": ({"fun_args": ["exclude=web"]}, None),
    "some chosen": ({"fun_args": [{"whitelist": "web"}]}, None),
    "a dry run": ({"fun_args": [{"test": True, "__kwarg__": True}]}, None),
    "a dry run by position": ({"fun": "state.highstate", "fun_args": [True]}, None),
    "a dry run by the minion's settings": ({"return": {"a": {"result": None}}}, None),
    "a mock": ({"fun_args": ["mock=True"]}, None),
    "busy": ({"return": ['The function "state.apply" is running as PID 1'], "retcode": 1}, None),
    "disabled": ({"return": {"name": "", "result": "False", "comment": "Disabled"}}, None),
}


def summaries(change):
    job = {"jid": "1", "fun": "state.apply", "fun_args": [], "return": GOOD, "retcode": 0}
    return list(highstates_in(job | change))


@pytest.mark.parametrize(("change", "summary"), CASES.values(), ids=CASES)
def test_what_is_reported(change, summary):
    assert summaries(change) == ([{"jid": "1", **summary}] if summary else [])


def test_no_state_id_makes_a_report_that_the_broker_refuses():
    ids = ["\0\n\x7f\ud800", "x" * 1000, 7, None, *map(str, range(100))]
    states = {str(n): {"result": False, "__id__": name} for n, name in enumerate(ids)}
    [summary] = summaries({"return": states, "retcode": 2, "jid": ""})
    accepted = Highstate(**summary, at="2027-01-01T00:00:00Z")
    assert (accepted.failed, accepted.failed_states[:3]) == (104, ("????", "x" * 200, "7"))
