"""Applying records to a master's folders: odd files, odd ids, crashes and races.

Salt's own calls are recorded here, not made; the tests with real masters make them.
"""

import cProfile
import itertools
import pstats
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from broker.salt.engine.common import Problem
from broker.salt.engine.rules import Decision
from tests.salt.folders import Folders
from tests.salt.records import pem
from tests.salt.records import record as r

A = r("approved", "A", 1)
INSTALLED = (Decision.of(A), None)
LEFTOVERS = ("minions_pre", "minions_denied", "minions_rejected")


def test_an_approved_key_is_installed_once_and_announced(folders):
    for _ in range(2):
        assert folders.apply([A]) == {"web": INSTALLED}
    assert folders.files() == {"minions/web": pem("A")}
    assert folders.announced == [{"act": "accept", "id": "web", "pub": pem("A")}]
    assert folders.rotations == []


def test_squatters_are_cleared_and_the_target_cache_is_dropped(folders):
    for folder in LEFTOVERS:
        folders.put(f"{folder}/web", pem("S"))
    folders.put("minions/.key_cache", "stale")
    folders.apply([A])
    assert folders.files() == {"minions/web": pem("A")}


def test_a_key_accepted_by_hand_is_a_conflict_and_survives_a_revocation(folders):
    folders.put("minions/web", pem("H"))
    installed, conflict = folders.apply([A])["web"]
    assert not installed
    assert "salt-key -d web" in conflict
    after = [r("gone", "A", 2), r("turned down", "H", 3), r("banned while held", "H", 4)]
    assert folders.apply(after) == {"web": (None, None)}
    assert folders.files() == {"minions/web": pem("H")}


@pytest.mark.parametrize("text", [pem("A"), "\ufeff" + pem("A").replace("\n", " \r\n")])
def test_a_rejection_of_the_approved_key_on_the_master_stands(folders, text):
    folders.put("minions_rejected/web", text)
    assert "rejected on the master" in folders.apply([A])["web"].conflict
    assert list(folders.files()) == ["minions_rejected/web"]


@pytest.mark.parametrize("text", [pem("A").replace("\n", "\r\n"), f"\n {pem('A').strip()}"])
def test_an_identical_key_is_owned_without_a_rewrite(folders, text):
    folders.put("minions/web", text)
    assert folders.apply([A]) == {"web": INSTALLED}
    assert folders.announced == []
    folders.apply([r("gone", "A", 2)])
    assert folders.files() == {}


@pytest.mark.parametrize("text", ["\ufeff" + pem("A"), pem("A").replace("\n", " \n"), ""])
def test_a_file_that_salt_would_misread_is_written_afresh(folders, text):
    folders.put("minions/web", text)
    assert folders.apply([A]) == {"web": INSTALLED}
    assert folders.files() == {"minions/web": pem("A")}
    assert folders.rotations == []


@pytest.mark.parametrize(
    "odd",
    ["../master.pem", "/etc/passwd", "web*", "web,db", ".key_cache", "-A", "web\n", "a\0", "é", ""],
)
def test_an_odd_id_is_reported_and_holds_up_nothing(folders, odd):
    folders.put("master.pem", "secret")
    found = folders.apply([r("approved", "B", 1, vm="2", minion_id=odd), A], [odd])
    assert "not safe" in found[odd].conflict
    folders.apply([r("banned", "B", 2, vm="2", minion_id=odd)], [odd])
    assert folders.files() == {"minions/web": pem("A"), "master.pem": "secret"}


def test_the_longest_id_fits_and_a_longer_one_is_refused(folders):
    longest, too_long = "a" * 253, "a" * 254
    records = [r("approved", "A", 1, minion_id=name) for name in (longest, too_long)]
    assert "not safe" in folders.apply(records)[too_long].conflict
    assert list(folders.files()) == [f"minions/{longest}"]


def test_one_unusable_file_holds_up_no_other_key(folders):
    (folders.pki / "minions/web").mkdir()
    found = folders.apply([A, r("approved", "B", 1, vm="2", minion_id="db")])
    assert "minions/web" in found["web"].conflict
    assert folders.files() == {"minions/db": pem("B")}


def test_a_sign_in_that_undid_an_accept_is_repaired_from_the_ledger(folders):
    folders.apply([A])
    (folders.pki / "minions/web").rename(folders.pki / "minions_pre/web")
    folders.put("minions_pre/stranger", pem("S"))
    folders.apply([], ["web", "stranger"])
    assert folders.files() == {"minions/web": pem("A"), "minions_pre/stranger": pem("S")}


def test_a_key_that_the_broker_forgot_stays_until_it_is_deleted_and_then_stays_out(folders):
    folders.apply([A])
    assert folders.apply([], ["web"], forgotten=[Decision.of(A)])["web"].installed
    (folders.pki / "minions/web").unlink()
    for forgotten in ([Decision.of(A)], []):
        assert not folders.apply([], ["web"], forgotten=forgotten)["web"].installed
        assert folders.files() == {}


def test_a_revoked_key_that_was_accepted_again_is_removed_again(folders):
    folders.apply([A, r("rejected", "A", 2)])
    folders.put("minions/web", pem("A"))
    folders.apply([], ["web"], rotate_seconds=3600)
    assert folders.files() == {}
    assert folders.rotations[-1] == {}


def test_deleted_vms_share_a_rotation_but_a_rejection_rotates_at_once(folders):
    def decide(what, name, at):
        folders.apply([r(what, name, at, vm=name, minion_id=name)], rotate_seconds=3600)
        return len(folders.rotations)

    assert [decide("approved", name, 1) for name in "abcde"] == [0] * 5
    assert [decide("gone", name, 2) for name in "abc"] == [1, 1, 1]
    assert decide("rejected", "d", 3) == 2
    assert decide("gone", "e", 4) == 2
    for _ in range(2):
        folders.apply([], rotate_seconds=0)
        assert len(folders.rotations) == 3


def test_a_revocation_rotates_even_if_the_file_was_already_deleted(folders):
    folders.apply([A])
    (folders.pki / "minions/web").unlink()
    folders.apply([r("banned", "A", 2)], rotate_seconds=3600)
    assert folders.rotations == [{}]


class Crash(BaseException):
    pass


def test_a_crash_at_any_step_of_a_replacement_is_repaired_without_the_broker(folders, monkeypatch):
    replacement = [r("replaced", "A", 2), r("approved", "B", 2, by="ops")]
    steps = [(Path, "unlink"), (Path, "write_text"), (Path, "replace")]
    steps += [(folders, "forget"), (folders, "rotate"), (folders, "announce")]

    def crashing(function, calls, last):
        def step(*arguments, **options):
            if next(calls) == last:
                raise Crash
            return function(*arguments, **options)

        return step

    for last in itertools.count():
        shutil.rmtree(folders.pki)
        folders.make()
        folders.apply([A])
        calls = itertools.count()
        with monkeypatch.context() as patch:
            for owner, name in steps:
                patch.setattr(owner, name, crashing(getattr(owner, name), calls, last))
            try:
                folders.apply(replacement, rotate_seconds=3600)
                break
            except Crash:
                pass
        folders.apply([], ["web"], rotate_seconds=3600)
        assert folders.files() == {"minions/web": pem("B")}
        assert ({"web"}, []) in folders.forgotten[1:]
        assert folders.rotations
        assert pem("A") not in folders.rotations[-1].values()
    assert last >= len(steps)


def test_callers_that_race_end_with_the_newest_decision(folders):
    records = [r("approved", f"K{at}", at, by="ops") for at in range(20)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda record: folders.apply([record]), records[::2] + records[1::2]))
    assert folders.files() == {"minions/web": pem("K19")}


def test_a_damaged_ledger_is_named_and_nothing_is_touched(folders):
    folders.apply([A])
    (folders.pki / "bootstrap_broker.db").write_text("not a database, " * 20)
    with pytest.raises(Problem, match=r"bootstrap_broker\.db.*restore"):
        folders.apply([r("gone", "A", 2)])
    assert folders.files() == {"minions/web": pem("A")}


def put_released_ledger(folder):
    with closing(sqlite3.connect(folder / "bootstrap_broker.db")) as db:
        db.executescript(Path(__file__).with_name("released_ledger.sql").read_text())


@pytest.mark.parametrize("in_a_cluster", [False, True])
def test_a_ledger_of_the_released_engine_still_counts(folders, in_a_cluster):
    folders = folders.cluster_member("one") if in_a_cluster else folders
    put_released_ledger(Path(folders.opts["pki_dir"]))
    found = folders.apply([r("approved", "B", 5, vm="2", minion_id="db")], ["web"])
    assert "an operator has revoked or banned this key" in found["db"].conflict
    assert folders.files() == {"minions/web": pem("A")}
    assert len(folders.rotations) == 1  # the released engine crashed before it asked for that


def test_a_cluster_member_that_is_behind_undoes_nothing(folders):
    ahead, behind = (folders.cluster_member(name) for name in ("ahead", "behind"))
    for member in (ahead, behind):
        member.apply([A])
    ahead.apply([r("rejected", "A", 2)])
    behind.apply([A], ["web"])
    assert folders.files() == {}

    # Nor does it take a newer approval for one that the broker forgot.
    ahead.apply([r("approved", "B", 3, vm="2")])
    (folders.pki / "minions/web").unlink()
    behind.apply([], ["web"], forgotten=[Decision.of(A)])
    assert folders.files() == {"minions/web": pem("B")}


def test_a_file_that_holds_another_minions_key_is_put_right(folders):
    folders.apply([A, r("approved", "B", 1, vm="2", minion_id="db")])
    for minion_id in ("web", "by-hand"):
        folders.put(f"minions/{minion_id}", pem("B"))
    assert folders.apply([], ["web", "by-hand"], rotate_seconds=3600)["web"] == INSTALLED
    assert folders.files() == {"minions/web": pem("A")} | dict.fromkeys(
        ["minions/db", "minions/by-hand"], pem("B")
    )
    assert folders.rotations


@pytest.mark.parametrize(
    "records",
    [
        [r("gone", "A", 2)],
        [r("gone", "A", 2), r("approved", "A", 3, vm="2")],
        [r("approved", "A", 3, vm="2")],
    ],
    ids=["deleted", "re-created with its disk", "and the broker missed that"],
)
@pytest.mark.parametrize("file_is_lost", [False, True])
def test_cached_data_goes_with_its_vm_and_only_then(folders, records, file_is_lost):
    folders.put("minions/web", pem("A"))  # adopted
    folders.apply([A])
    folders.apply([A, r("approved", "A", 1.5)])
    assert folders.forgotten == []
    if file_is_lost:
        (folders.pki / "minions/web").unlink()
    folders.apply(records)
    assert [ids for ids, _ in folders.forgotten] == [{"web"}]


@pytest.mark.parametrize(
    "listing",
    [
        lambda count: [r("gone", f"K{n}", n, vm=str(n)) for n in range(count)],
        lambda count: [r("rejected", "K", n, vm=str(n)) for n in range(count)],
        lambda count: [
            r("approved", "K", n, vm=str(n), minion_id=f"clone-{n}", by="ops") for n in range(count)
        ],
    ],
    ids=["a name that is re-created", "with one key", "clones"],
)
def test_a_full_check_does_work_in_proportion_to_the_listing(tmp_path, listing):
    def function_calls(count):
        folders, records = Folders(tmp_path / str(count)), listing(count)
        with cProfile.Profile() as profile:
            for _ in range(2):
                folders.apply(records)
        return pstats.Stats(profile).total_calls

    assert function_calls(200) < 4.5 * function_calls(50)
