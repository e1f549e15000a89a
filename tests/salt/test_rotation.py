"""What a master does as a whole fleet rotates its keys."""

import time_machine

from tests.salt.records import pem
from tests.salt.records import record as r


def rotate(folders, number, rotate_seconds):
    vm = {"vm": str(number), "minion_id": f"web-{number}"}
    for record in (
        r("approved", f"old{number}", 1, **vm),
        r("rotated", f"old{number}", 2, **vm),
        r("approved", f"new{number}", 2, proven=True, **vm),
    ):
        folders.apply([record], rotate_seconds=rotate_seconds)


def test_the_aes_key_is_replaced_once_when_the_fleet_is_done(folders):
    with time_machine.travel(1e9, tick=False) as clock:
        for number in range(10):
            rotate(folders, number, 3600)
            clock.shift(30)
        assert not folders.rotations
        for _ in range(3):
            clock.shift(30)
            folders.apply([], rotate_seconds=3600)
    assert folders.rotations == [{f"minions/web-{n}": pem(f"new{n}") for n in range(10)}]


def test_rotations_that_never_end_put_it_off_only_for_rotate_seconds(folders):
    with time_machine.travel(1e9, tick=False) as clock:
        for number in range(5):
            rotate(folders, number, 100)
            clock.shift(30)
    assert len(folders.rotations) == 1
