"""Refusals, worded and shaped as Google's are."""

from collections.abc import Mapping, Sequence
from typing import Any


class Refusal(Exception):
    """The Compute API sends `body()`. The metadata server and control API send the message."""

    def __init__(
        self, status: int, reason: str, message: str, domain: str = "global", **extra: Any
    ) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason
        self.message = message
        self.domain = domain
        self.extra = extra

    def body(self) -> dict[str, Any]:
        errors = [{"message": self.message, "domain": self.domain, "reason": self.reason}]
        error = {"code": self.status, "message": self.message, "errors": errors}
        return {"error": error | self.extra}


def not_found(resource: str) -> Refusal:
    return Refusal(404, "notFound", f"The resource '{resource}' was not found")


def attribute_not_found(path: str) -> Refusal:
    return Refusal(
        404, "notFound", f"The resource '{path}' of type 'Guest Attribute' was not found."
    )


def already_exists(resource: str) -> Refusal:
    return Refusal(409, "alreadyExists", f"The resource '{resource}' already exists")


def not_ready(resource: str) -> Refusal:
    return Refusal(400, "resourceNotReady", f"The resource '{resource}' is not ready")


def invalid(field: str, value: object, why: str) -> Refusal:
    return Refusal(400, "invalid", f"Invalid value for field '{field}': '{value}'. {why}")


def unavailable() -> Refusal:
    return Refusal(503, "backendError", "The service is currently unavailable.")


def quota_exceeded(metric: str, regional: bool, project_number: int, domain: str) -> Refusal:
    limit = f"{metric} per minute{' per region' if regional else ''}"
    message = (
        f"Quota exceeded for quota metric '{metric}' and limit '{limit}' of service "
        f"'compute.googleapis.com' for consumer 'project_number:{project_number}'."
    )
    info = {
        "@type": "type.googleapis.com/google.rpc.ErrorInfo",
        "reason": "RATE_LIMIT_EXCEEDED",
        "domain": "googleapis.com",
    }
    return Refusal(403, "rateLimitExceeded", message, domain, details=[info])


def explain(problems: Sequence[Mapping[str, Any]]) -> str:
    """One line for pydantic's list of errors."""
    return "; ".join(
        f"{'.'.join(str(part) for part in each['loc']) or 'body'}: {each['msg']}"
        for each in problems[:5]
    )
