import itertools
from contextlib import ExitStack

import pytest

from tests.support.guest import Guest

NAMES = (f"web-{number}" for number in itertools.count(1))


@pytest.fixture
def shell():
    """Tests marked `in_both_shells` also run in busybox. Between them they use every program."""
    return "dash"


@pytest.fixture
def new_guest(cloud, shell):
    """A new VM whose pauses are only logged. `salt_master="m"` sets bootstrap-salt-master."""
    with ExitStack() as stack:

        def new_guest(project="acme-prod", vm=None, **settings):
            metadata = {f"bootstrap-{k.replace('_', '-')}": v for k, v in settings.items()}
            made = cloud.create(project, "us-east1-b", next(NAMES), metadata=metadata, **vm or {})
            guest = stack.enter_context(Guest(made, shell))
            guest.stand_in("sleep", 'echo "$1" >>"$BOOTSTRAP_ROOT/sleep.log"')
            return guest

        yield new_guest


@pytest.fixture
def failure(cloud):
    """Boot a guest that must fail, and give the reason that it published."""

    def failure(guest):
        done = guest.boot(check=False)
        verdict, _, why = cloud.attributes(guest.vm)["bootstrap/status"].partition(": ")
        assert (done.returncode, verdict) == (1, "failed")
        assert why in done.stderr
        return why

    return failure
