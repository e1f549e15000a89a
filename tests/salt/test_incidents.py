"""Cutting minions off with a real master: the commands of docs/incidents.md, and a stray key."""

import re
import shlex
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.salt.sites import Site, id_of
from tests.support.broker import KEY, LABELS, PROJECT, SOURCE, ZONE
from tests.support.salt import Minion, eventually
from tests.support.tools import SALT_VERSIONS

RUNBOOK = (Path(__file__).parents[2] / "docs/incidents.md").read_text()


def test_the_runbook_cuts_a_group_off_keeps_replacements_out_and_lets_them_in(tmp_path):
    with Site(tmp_path) as site, ExitStack() as running:
        master = site.master(SALT_VERSIONS[-1]).start()
        steps = iter(re.findall(r"(?s)```sh\n(.*?)```", RUNBOOK))

        def next_step():
            commands = [shlex.split(line)[1:] for line in next(steps).splitlines()]
            return "".join(site.command(*c, *(["--yes"] if "ban" in c else [])) for c in commands)

        def boot(name, group):
            vm = site.cloud.create(PROJECT, ZONE, name, labels=LABELS, group=group)
            minion = running.enter_context(Minion(master, id_of(vm)))
            site.cloud.publish(vm, KEY, minion.public_key)
            return vm, minion.start()

        web, db = [boot(name, "web") for name in ("web-a", "web-b")], boot("db", "db")[1]
        group = [minion.id for _, minion in web]
        eventually(lambda: master.pings(db.id, *group))

        next_step()
        rotations = master.rotations()
        assert "Banned 2 keys" in next_step()
        site.await_applied(master)
        eventually(lambda: master.rotations() > rotations and master.pings(db.id))
        assert True not in master.job(group, "test.ping").values()
        assert not web[0][1].signs_in()

        for vm, minion in web:
            minion.stop()
            site.cloud.delete(vm)
        vm, replacement = boot("web-a", "web")
        assert site.broker.await_key(vm, "held")["reasons"] == ["paused"]
        assert not replacement.signs_in()
        assert "INC-7" in next_step()

        assert vm.name in next_step()
        eventually(lambda: master.pings(replacement.id, db.id))
        assert master.key(replacement.id) == replacement.public_key
        assert next(steps, None) is None


@pytest.mark.slow
def test_a_master_learns_the_revocation_of_a_key_that_has_left_its_sources(tmp_path):
    dev = {**SOURCE, "name": "dev", "labels": {"env": "dev"}}
    prod = {**SOURCE, "name": "prod", "labels": {"env": "prod"}}
    with Site(tmp_path, sources=[dev, prod]) as site:
        master = site.master(
            SALT_VERSIONS[-1], {"sources": ["dev"], "reconcile_seconds": 1}
        ).start()
        vm, key = site.vm_with_key(labels=dev["labels"])
        eventually(lambda: master.key(id_of(vm)) == key)
        for sources in ([prod], [dev, prod]):
            site.broker.restart(sources=sources)
            site.cloud.relabel(vm, prod["labels"])
            eventually(lambda: site.broker.keys(vm)[0]["source"] == "prod")
        site.cloud.delete(vm)
        eventually(lambda: master.key(id_of(vm)) is None)
