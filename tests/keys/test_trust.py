"""The trust rules, as tables of examples. The VM is `web` in the source `prod`."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from broker.config import Source
from broker.keys import trust
from broker.keys.case import Ban, Case, Key, Operator
from broker.keys.reasons import WAIVED_BY_DEFAULT, Reason, Refusal
from broker.model import KeyState, Principal, Revocation, Scope
from broker.pem import PublishedKey

NOW = datetime(2027, 1, 2, tzinfo=UTC)
EARLIER, LATER = NOW - timedelta(days=1), NOW + timedelta(days=1)
PROD = Source(project="prod", labels={"salt": "minion"}, service_accounts=["minion@prod.test"])
A, NONSENSE = PublishedKey("A", "pem", "A"), PublishedKey("nonsense")
THIS_VM, OTHER_VM, VM_IN_QA = "prod/zone/1", "prod/zone/2", "qa/zone/3"
ANN = Operator(Principal("ann", Scope.APPROVE), WAIVED_BY_DEFAULT)
ONLY_PROD = replace(ANN, who=replace(ANN.who, projects=frozenset({"prod"})))


def held(name, **changes):
    key = Key(THIS_VM, name, "pem", name, "web", "prod", True, EARLIER, 0, EARLIER)
    return replace(key, **changes)


def approved(name, **changes):
    return held(name, **{"state": KeyState.APPROVED, "approved_at": EARLIER, **changes})


def revoked(name, because, **changes):
    return approved(name, state=KeyState.REVOKED, revoked_because=Revocation(because), **changes)


def vm(*keys, others=(), banned=(), banned_in="prod", **changes):
    others = [replace(key, ref=OTHER_VM) if key.ref == THIS_VM else key for key in others]
    precedents = [key for key in (*keys, *others) if key.approved_at]
    case = Case(
        *(NOW, THIS_VM, keys, "web", "minion@prod.test", "prod", PROD),
        namesakes=[key for key in precedents if key.minion_id == "web"],
        copies={digest: [key for key in precedents if key.digest == digest] for digest in "AB"},
        bans=dict.fromkeys(banned, Ban(banned_in, EARLIER, "bob")),
    )
    return replace(case, **changes)


def outcome(rule, *arguments):
    """Such as `A revoked replaced, B approved`, or the code of the refusal."""
    try:
        case = rule(*arguments)
    except Refusal as refusal:
        return refusal.code
    keys = [
        [key.fingerprint, key.state, key.revoked_because, *key.reasons]
        + ([] if key.source == "prod" else ["in", key.source])
        for key in case.keys
    ]
    return ", ".join(" ".join(filter(None, words)) for words in [*keys, [case.flag]] if words[0])


def table(columns, examples):
    return pytest.mark.parametrize(columns, examples.values(), ids=list(examples))


# fmt: off
@table("case, expected", {
    "a new VM":                  (vm(), "A approved"),
    "another service account":   (vm(service_account="x@example.com"), "A held service_account"),
    "no source selects it":      (vm(selected=False), "A held service_account"),
    "its source is paused":      (vm(paused=True), "A held paused"),
    "its first key is held":     (vm(held("B")), "B held superseded, A held key_changed"),
    "it goes back to this key":  (vm(approved("A"), held("B", pinned=False, first_seen_at=NOW)),
                                  "A approved, B held key_changed superseded"),
    "a banned key":              (vm(banned={"A"}), "A held banned"),
    "a second key":              (vm(approved("B")), "B approved, A held key_changed"),
    "a namesake exists":         (vm(others=[approved("B")]), "A held id_taken"),
    "a namesake was deleted":    (vm(others=[revoked("B", "gone")]), "A approved"),
    "it was in another source":  (vm(others=[revoked("B", "gone", source="qa")]),
                                  "A held other_source"),
    "it was in another project": (vm(others=[revoked("B", "gone", ref=VM_IN_QA)]),
                                  "A held other_source"),
    "the source was renamed":    (vm(others=[revoked("B", "gone", source="old")],
                                     former_source_names=["old"]), "A approved"),
    "another minion's key":      (vm(others=[approved("A", minion_id="db")]),
                                  "A held duplicate_key"),
    "a deleted minion's key":    (vm(others=[revoked("A", "gone", minion_id="db")]),
                                  "A held duplicate_key"),
    "its predecessor's disk":    (vm(others=[revoked("A", "gone")]), "A approved"),
    "that, after a rejection":   (vm(others=[revoked("A", "rejected")]), "A held duplicate_key"),
})
def test_a_vm_publishes_the_key_a(case, expected):
    assert outcome(trust.publish, case, A, 60) == expected


@table("key, age, expected", {
    "just in time":  (A, 1800, "A approved"),
    "late":          (A, 1801, "A held too_late"),
    "no key at all": (NONSENSE, 60, "nonsense held invalid_key"),
})
def test_a_new_vm_publishes(key, age, expected):
    assert outcome(trust.publish, vm(), key, age) == expected


@table("case, expected", {
    "it is deleted":             (vm(approved("A"), gone=True), "A revoked gone"),
    "it proves to exist":        (vm(revoked("A", "gone")), "A approved"),
    "it loses its labels":       (vm(approved("A"), selected=False), "A approved"),
    "an operator revoked it":    (vm(revoked("A", "rejected")), "A revoked rejected"),
    "its hold's cause has gone": (vm(held("A", reasons=("id_taken",))), "A approved"),
})
def test_a_vm_is_reviewed(case, expected):
    assert outcome(trust.review, case) == expected


@table("key, changes, expected", {
    "it passes the new rules": (approved("A", source="dev"), {}, "A approved"),
    "its account is unlisted": (approved("A", source="dev"), {"service_account": "dev@example.com"},
                                "A approved in dev, not_admitted"),
    "it would be late":        (approved("A", source="dev", age_seconds=9999), {},
                                "A approved in dev, not_admitted"),
    "the source is paused":    (approved("A", source="dev"), {"paused": True},
                                "A approved in dev, not_admitted"),
    "dev's operator allowed it": (approved("A", source="dev", waived_account="dev@example.com"),
                                  {"service_account": "dev@example.com"},
                                  "A approved in dev, not_admitted"),
    "dev was only renamed":    (approved("A", source="dev", waived_account="x", age_seconds=9999),
                                {"service_account": "x", "former_source_names": ["dev"]},
                                "A approved"),
    "renamed and narrowed":    (approved("A", source="dev"),
                                {"service_account": "x", "former_source_names": ["dev"]},
                                "A approved in dev, not_admitted"),
    "it only seemed deleted":  (revoked("A", "gone", source="dev"), {"service_account": "x"},
                                "A approved in dev, not_admitted"),
    "only its account moves":  (approved("A"), {"service_account": "x"},
                                "A approved, unlisted_account"),
})
def test_a_vm_with_an_approved_key_moves_to_prod(key, changes, expected):
    assert outcome(trust.review, vm(key, **changes)) == expected


@table("action, case, expected", {
    "approve a late key":      (trust.approve, vm(held("A", age_seconds=9999)), "A approved"),
    "approve a second key":    (trust.approve, vm(approved("B"), held("A", pinned=False)),
                                "B revoked replaced, A approved"),
    "approve a banned key":    (trust.approve, vm(held("A"), banned={"A"}), "banned"),
    "approve a taken id":      (trust.approve, vm(held("A"), others=[approved("B")]), "id_taken"),
    "approve on a deleted VM": (trust.approve, vm(held("A"), gone=True), "instance_gone"),
    "approve a replaced key":  (trust.approve, vm(held("A", superseded=True)), "superseded"),
    "approve it into prod":    (trust.approve, vm(approved("A", source="dev"), service_account="x"),
                                "A approved"),
    "approve an unknown key":  (trust.approve, vm(held("B")), "no_such_key"),
    "reject a held key":       (trust.reject, vm(held("A")), "A rejected"),
    "reject an approved key":  (trust.reject, vm(approved("A")), "A revoked rejected"),
    "ban a held key":          (trust.ban, vm(held("A")), "A held banned"),
    "ban an approved key":     (trust.ban, vm(approved("A")), "A revoked banned banned"),
    "ban a copy":              (trust.ban, vm(held("A"), others=[approved("A", minion_id="db")]),
                                "approved_elsewhere"),
})
def test_an_operator_acts_on_the_key_a(action, case, expected):
    assert outcome(action, case, "A", ANN) == expected


@table("case, expected", {
    "a held key":           (vm(held("A"), banned={"A"}), "A approved"),
    "a revoked key":        (vm(revoked("A", "banned"), banned={"A"}), "A revoked banned"),
    "no ban":               (vm(held("A")), "not_banned"),
    "a ban made elsewhere": (vm(held("A"), banned={"A"}, banned_in="qa"), "banned_elsewhere"),
})
def test_an_operator_unbans_the_key_a(case, expected):
    assert outcome(trust.unban, case, "A", ONLY_PROD, NOW) == expected


@table("action, own, unseen, expected", {
    "take its id":          (trust.approve, held("A"), revoked("B", "gone"), "id_elsewhere"),
    "take its key":         (trust.approve, held("A"), approved("A", minion_id="db"),
                             "key_elsewhere"),
    "ban its held key":     (trust.ban, held("A"), held("A"), "ban_too_wide"),
    "it had the key first": (trust.ban, approved("A", first_seen_at=NOW), held("A"),
                             "ban_too_wide"),
    "it copied our key":    (trust.ban, approved("A"), held("A", first_seen_at=NOW),
                             "A revoked banned banned"),
})
def test_a_token_meets_a_project_outside_its_limits(action, own, unseen, expected):
    unseen = replace(unseen, ref=VM_IN_QA)
    by = replace(ONLY_PROD, unseen_copies=[unseen] if unseen.digest == "A" else [])
    assert outcome(action, vm(own, others=[unseen]), "A", by) == expected


@table("case, minion_id, publishers, expected", {
    "id and key match":        (vm(held("A")), "web", 1, "matches"),
    "only the key matches":    (vm(held("A")), "old", 1, "other_id"),
    "so do other VMs' keys":   (vm(held("A")), "old", 2, "refused"),
    "only the id matches":     (vm(held("B")), "web", 0, "differs"),
    "it has a newer key":      (vm(held("A", superseded=True)), "web", 1, "differs"),
    "nothing matches":         (None, "web", 0, "no_vm"),
    "it is approved":          (vm(approved("A")), "web", 1, "approved_already"),
    "another key is approved": (vm(approved("B"), held("A")), "web", 1, "differs"),
    "an operator revoked it":  (vm(revoked("A", "rejected")), "web", 1, "refused"),
})
def test_a_master_has_accepted_the_key_a(case, minion_id, publishers, expected):
    assert trust.check_adoption(case, minion_id, A, publishers > 1)[0] == expected
# fmt: on


def test_a_decision_is_later_than_the_last_even_if_the_clock_is_not():
    [key] = trust.publish(vm(last_decision=LATER), A, 60).keys
    assert key.approved_at > LATER


def test_a_superseded_key_is_approved_only_alone_and_by_name():
    case = vm(held("A", superseded=True), held("B", pinned=False, first_seen_at=NOW))
    by = replace(ANN, waive=set(Reason))
    assert outcome(trust.approve, case, "A", by) == "A approved, B held key_changed"
    both = replace(by, batch={key.id for key in case.keys})
    assert outcome(trust.approve, case, "A", both) == "superseded"
