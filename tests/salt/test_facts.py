"""Which facts the broker vouches for, and which of them a master keeps."""

from dataclasses import replace

import pytest

from broker.keys import trust
from broker.pem import PublishedKey
from broker.salt import pillar
from tests.keys.test_trust import ANN, PROD, A, vm
from tests.salt.records import record as r


def test_only_an_operator_takes_in_newer_facts():
    case = trust.publish(vm(labels={"role": "web"}, proof_demanded=True), A, 0, proven=True)
    first = case.approved_facts
    assert (first["labels"], first["taken_by"]) == ({"role": "web"}, None)
    assert trust.approve(case, "A", ANN) == case

    elsewhere = {"source_name": "db", "source": PROD.model_copy(update={"name": "db"})}
    moved = trust.review(replace(case, labels={"role": "db"}, group="dbs", **elsewhere))
    rotated = trust.publish(moved, PublishedKey("B", "pem", "B"), 0, proven=True)
    key = trust.find(rotated, "B")
    assert (key.state, key.source, key.facts) == ("approved", "db", first)

    newer = {"labels": {"role": "db"}, "group": "dbs", "source": "db", "taken_by": "ann"}
    assert trust.approve(rotated, "B", ANN).approved_facts.items() >= newer.items()

    renamed = trust.review(replace(case, former_source_names=["prod"], **elsewhere))
    assert renamed.approved_facts == {**first, "source": "db"}


def approval(key, at, role, taken_at=None, taken_by=None, **fields):
    time = f"2027-01-01T00:00:0{taken_at or at}Z"
    facts = {"source": "acme", "labels": {"role": role}, "taken_at": time, "taken_by": taken_by}
    return r("approved", key, at, proven=True, facts=facts, current_labels={}, **fields)


def served(folders):
    return pillar._facts(folders.pki / "bootstrap_broker.db", folders.pki / "minions/web")


WEB = approval("A", 1, "web")
DEMOTED = [approval("A", 1, "db", None, "ops", by="ops"), approval("A", 2, "web", None, "ops")]
STORIES = {
    "an operator approves again": ([WEB, approval("A", 2, "db", None, "ops", by="ops")], "db"),
    "a rotation tells of that approval": (
        [WEB, r("rotated", "A", 3), approval("B", 3, "db", 2, "ops")],
        "db",
    ),
    "a successor keeps the disk": ([WEB, r("gone", "A", 2), approval("A", 3, "db", vm="2")], "db"),
    "emptied: the key is approved afresh": ([WEB, approval("A", 5, "db")], "web"),
    "emptied: and rotated": ([WEB, r("rotated", "A", 5), approval("B", 5, "db")], "web"),
    "restored: an operator's older facts": ([*DEMOTED, DEMOTED[0]], "web"),
    "upgraded: an installed key gets them": ([r("approved", "A", 1), WEB], "web"),
}


@pytest.mark.parametrize(("records", "role"), STORIES.values(), ids=STORIES)
def test_the_facts_on_the_master(folders, records, role):
    for record in records:
        folders.apply([record])
    assert served(folders)["labels"] == {"role": role}


def test_an_approved_key_without_facts_is_an_error(folders):
    folders.apply([r("approved", "A", 1)])
    with pytest.raises(LookupError, match="sent none"):
        served(folders)
