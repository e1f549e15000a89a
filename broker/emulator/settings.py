"""What can be tuned while the emulator runs: latency, limits, and the switches.

A switch stands for a behaviour that Google doesn't document. Its first value is the default and
the likeliest; a correct client works under all of them.
"""

from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field


class Switches(BaseModel):
    model_config = ConfigDict(extra="forbid")

    # getGuestAttributes
    etag_header: Literal["absent", "sent"] = "absent"
    read_by_id: Literal["values", "not_found"] = "values"
    read_without_query: Literal["values", "invalid"] = "values"
    namespace_without_slash: Literal["values", "not_found"] = "values"
    single_key_shape: Literal["items", "variable_value"] = "items"
    attribute_order: Literal["written", "shuffled"] = "written"
    empty_value: Literal["sent", "omitted"] = "sent"
    no_attributes: Literal["not_found", "empty"] = "not_found"
    emptied_namespace: Literal["not_found", "empty"] = "not_found"
    read_while_stopping: Literal["values", "not_ready", "unavailable"] = "values"
    read_while_suspended: Literal["values", "not_ready"] = "values"

    # Errors and quotas
    org_policy_reason: Literal["conditionNotMet", "failedPrecondition"] = "conditionNotMet"
    permission_reason: Literal["forbidden", "insufficientPermissions"] = "forbidden"
    quota_domain: Literal["usageLimits", "global"] = "usageLimits"
    quota_metrics: Literal["legacy", "simplified"] = "legacy"

    # Listings
    unversioned_listing: Literal["all_or_error", "partial"] = "all_or_error"
    version_with_partial_success: Literal["ignored", "invalid"] = "ignored"
    unreachable_spelling: Literal["scope", "name", "url", "opaque", "region"] = "scope"
    missing_zone_warning: Literal["UNREACHABLE", "PARTIAL_SUCCESS"] = "UNREACHABLE"
    empty_label_filter: Literal["matched", "missed"] = "matched"
    pages: Literal["full", "short", "some_empty"] = "full"
    page_position: Literal["name", "offset"] = "name"
    empty_zonal_items: Literal["absent", "sent"] = "absent"
    dollar_fields: Literal["honoured", "ignored"] = "honoured"
    field_mask_header: Literal["honoured", "ignored"] = "honoured"

    # Instances
    unset_effective_metadata: Literal["absent", "false"] = "absent"
    fingerprint_on_project_metadata: Literal["new", "kept"] = "new"
    fingerprint_on_publish: Literal["kept", "new"] = "kept"
    start_time_on_reboot: Literal["kept", "new"] = "kept"
    recreated_attributes: Literal["empty", "inherited"] = "empty"
    repaired_id: Literal["new", "kept"] = "new"
    repaired_creation_time: Literal["new", "kept"] = "new"

    # Serial ports
    serial_delay: Literal[0, 1] = 0
    serial_line_ends: Literal["crlf", "lf"] = "crlf"
    serial_after_reboot: Literal["kept", "cleared"] = "kept"
    serial_after_stop: Literal["cleared", "kept"] = "cleared"
    serial_while_stopped: Literal["not_ready", "contents"] = "not_ready"
    serial_quota: Literal["reads", "queries"] = "reads"

    # The metadata server
    guest_limit_counts: Literal["guest", "guest_and_api"] = "guest"
    guest_limit_status: Literal[429, 503] = 429
    odd_attribute_names: Literal["refused", "accepted"] = "refused"
    non_utf8_values: Literal["accepted", "refused"] = "accepted"
    missing_flavor_header: Literal["refused", "accepted"] = "refused"
    forwarded_requests: Literal["refused", "accepted"] = "refused"


class Settings(Switches):
    latency: float = Field(0, ge=0, le=60, description="Seconds added to each Compute API call")
    page_seconds: float = Field(0, ge=0, le=60, description="What a full page of a listing takes")
    script_bytes: int = Field(0, ge=0, le=256 * 1024, description="Added to each VM's metadata")
    calls_per_minute: int | None = Field(None, ge=0, description="For each region and metric")
    listings_per_minute: int | None = Field(None, ge=0, description="Aggregated pages, by project")
    guest_limit: bool = Field(False, description="10 queries a minute and 3 a second for each VM")


SWITCHES: dict[str, tuple[Any, ...]] = {
    name: get_args(field.annotation) for name, field in Switches.model_fields.items()
}

# Google publishes no default quotas today. These follow its older pages.
GOOGLE_LIMITS: dict[str, Any] = {
    "calls_per_minute": 1500,
    "listings_per_minute": 750,
    "guest_limit": True,
}
