"""What each failure of Compute means, and how to fix it."""

import re
from collections.abc import Collection

from broker.model import Fault

QUOTA = "quota_exceeded"
# The request was wrong, not the project: someone named a zone that doesn't exist, say.
INVALID = "invalid_request"


def refused(method: str, project: str, status: int, reasons: Collection[str], said: str) -> Fault:
    def lasting(code: str, fix: str) -> Fault:
        return Fault(code, f"{said.rstrip('.')}. {fix}", lasting=True)

    # Some refusals are about the credentials' quota project, which need not be the watched one.
    named = re.search(r"(?:used in|to use) project ([a-z0-9][a-z0-9.:-]*[a-z0-9]|[0-9])", said)
    billed = named[1] if named else project
    # Google refuses much with 403, and not every reply gives reasons, so its words count too.
    spent = any("LimitExceeded" in r or r == "quotaExceeded" for r in reasons)
    if status == 429 or spent or said.startswith("Quota exceeded"):
        return Fault(QUOTA, f"{said} {_quota_fix(said)}")
    if status == 401:
        return no_token(said, lasting=True)
    if status == 403 and ("accessNotConfigured" in reasons or "has not been used in" in said):
        fix = f"Run: gcloud services enable compute.googleapis.com --project {billed}"
        return lasting("api_disabled", fix)
    if status == 403 and "serviceusage.services.use" in said:
        fix = (
            f"The credentials name {billed} as their quota project. Grant them "
            "roles/serviceusage.serviceUsageConsumer there, or give them another quota project."
        )
        return lasting("permission_denied", fix)
    if status == 403 and "authentication scopes" in said:
        fix = "Stop the broker's VM, and give it the access scope cloud-platform."
        return lasting("scope_missing", fix)
    # A zone that is closed to the project, or doesn't exist, can be a 403 too.
    if (status == 400 and "invalid" in reasons) or (status == 403 and "'locations/" in said):
        return Fault(INVALID, said, lasting=True)
    if status == 403 and "vpcServiceControls" in said:
        fix = f"Let the broker into the VPC Service Controls perimeter around {project}."
        return lasting("policy_forbids", fix)
    if status == 403:
        fix = (
            f"Grant the broker's service account compute.instances.{method} in {project}."
            if "compute.instances." in said
            else f"Check that {project} exists, has billing, and lets these credentials use it."
        )
        return lasting("permission_denied", fix)
    if status == 412:
        return lasting("policy_forbids", f"Exempt {project} from that organisation policy.")
    if status == 404:
        fix = "Check the source's project, and compute.endpoint if it is set."
        return lasting("project_not_found", fix)
    what = f"Compute answered {status}: {said.rstrip('.')}."
    return Fault("compute_error", f"{what} The broker keeps trying.")


def _quota_fix(said: str) -> str:
    if re.search(r"filtered.list.cost.overhead", said, re.IGNORECASE):
        return (
            "Listings that leave out over 10,000 VMs spend this quota, which can't be raised. "
            "Raise compute.list_seconds, so that the project is listed less often."
        )
    return "Lower compute.calls_per_minute, or raise the quota."


def no_service_account() -> Fault:
    fix = "Stop it and attach one, or set GOOGLE_APPLICATION_CREDENTIALS and restart the broker."
    return Fault("credentials", f"The broker's VM has no service account. {fix}", lasting=True)


def no_token(said: str, *, lasting: bool) -> Fault:
    fix = "Check the broker's Application Default Credentials."
    return Fault("credentials", f"Google refused the credentials: {said[:300]} {fix}", lasting)


def no_answer(endpoint: str, error: Exception) -> Fault:
    what = f"No usable answer from {endpoint} ({type(error).__name__})."
    return Fault("compute_unreachable", f"{what} Check the network; the broker keeps trying.")
