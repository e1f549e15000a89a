import pytest

from broker.pollers import faults


@pytest.mark.parametrize(
    ("status", "reason", "said", "code", "lasting", "fix"),
    [
        (403, "rateLimitExceeded", "Quota exceeded.", "quota_exceeded", False, "calls_per_minute"),
        (429, "", "Too many.", "quota_exceeded", False, "calls_per_minute"),
        (403, "", "Quota exceeded for quota metric", "quota_exceeded", False, "calls_per_minute"),
        (403, "forbidden", "Needs compute.instances.get", "permission_denied", True, "get in"),
        (
            403,
            "forbidden",
            "It requires billing",
            "permission_denied",
            True,
            "p exists, has billing",
        ),
        (403, "", "vpcServiceControlsUniqueIdentifier: x", "policy_forbids", True, "perimeter"),
        (403, "", "API has not been used in project 1", "api_disabled", True, "--project 1"),
        (403, "accessNotConfigured", "It is disabled.", "api_disabled", True, "--project p"),
        (
            403,
            "",
            "Quota exceeded for quota metric 'Filtered list cost overhead'",
            "quota_exceeded",
            False,
            "Raise compute.list_seconds",
        ),
        (
            403,
            "forbidden",
            "No permission to use project billing-1. Grant serviceusage.services.use",
            "permission_denied",
            True,
            "name billing-1 as their quota project",
        ),
        (403, "", "Insufficient authentication scopes.", "scope_missing", True, "cloud-platform"),
        (401, "authError", "Invalid.", "credentials", True, "Default Credentials"),
        (412, "conditionNotMet", "Constraint violated.", "policy_forbids", True, "Exempt p"),
        (404, "notFound", "'projects/p' was not found", "project_not_found", True, "project"),
        (400, "invalid", "Unknown zone.", "invalid_request", True, ""),
        (400, "resourceNotReady", "Not ready.", "compute_error", False, "keeps trying"),
        (503, "backendError", "Later.", "compute_error", False, "keeps trying"),
    ],
)
def test_each_refusal_keeps_googles_words_and_adds_a_fix(status, reason, said, code, lasting, fix):
    fault = faults.refused("get", "p", status, [reason], said)
    assert (fault.code, fault.lasting) == (code, lasting)
    assert said in fault.detail
    assert fix in fault.detail.replace(said, "")
