"""`broker salt install`, on real masters."""

import json
import os
import subprocess

import pytest

from tests.salt.sites import Site, id_of
from tests.support.broker import COMMAND, KEY, PROJECT
from tests.support.salt import Master, Minion, eventually, write_config
from tests.support.tools import SALT_VERSIONS

# As the first release's manual had it.
RELEASED = """\
# By hand.
engines_dirs: [{config}/engines]
engines:
  - bootstrap_broker:
      url: https://old.internal
      token_file: {config}/broker.token
      rotate_seconds: 7
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("site")) as site:
        yield site


def install(site, master, *options, token=None):
    variables = {"BROKER_URL": site.broker.url, "BROKER_TOKEN": token or site.token}
    variables["PATH"] = f"{master.bin}:{os.environ['PATH']}"
    command = [COMMAND, "salt", "install", "--config-dir", master.config, *options]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def contents(master):
    return {path: path.read_bytes() for path in master.config.rglob("*") if path.is_file()}


@pytest.mark.parametrize("version", SALT_VERSIONS)
def test_a_master_keeps_its_engines_and_pillars_and_gets_ours(site, version):
    user = {"user": "nobody"} if os.geteuid() == 0 else {}
    with Master(version, autosign_file="/nowhere", **user) as master:
        (modules := master.root / "modules").mkdir()
        (modules / "theirs.py").write_text("def ext_pillar(_, __): return {'theirs': 'kept'}")
        master.configure(ext_pillar=[{"theirs": {}}], pillar_dirs=[str(modules)])
        engine = master.config / "engines/bootstrap_broker.py"
        if version == "3006":  # an upgrade
            engine.write_text("def start(**options): pass")
            (master.config / "master.d").mkdir()
            (master.config / "master.d/broker.conf").write_text(RELEASED.format_map(vars(master)))
        else:
            engine.unlink()
        master.root.chmod(0o755)

        first = install(site, master)
        assert first.returncode == 0, first.stderr
        for words in ("autosign_file lets keys in", "the file wins", "has no key yet"):
            assert words in first.stderr
        token = master.config / "broker.token"
        assert (token.owner(), token.stat().st_mode & 0o777) == (master.settings["user"], 0o600)
        if version == "3006":
            assert "rotate_seconds: 7" in (master.config / "master.d/broker.conf").read_text()
            assert "# By hand." in (master.config / "master.d/broker.conf.old").read_text()

        master.start()  # which waits for their engine, the recorder
        vm = site.vm()
        with Minion(master, id_of(vm)) as minion:
            site.cloud.publish(vm, KEY, minion.public_key)
            eventually(lambda: master.key(minion.id))
            pillar = minion.pillar()
        assert (pillar["theirs"], pillar["bootstrap"]["name"]) == ("kept", vm.name)

        before = contents(master)
        again = json.loads(install(site, master, "--json").stdout)
        assert (again["changed"], contents(master)) == ([], before)
        assert again["metadata"][PROJECT].items() >= site.metadata_for(master).items()
        assert again["metadata"][PROJECT]["bootstrap-proof"] == "serial"


@pytest.mark.parametrize(
    ("settings", "files", "words"),
    [
        (
            {"include": "more.conf"},
            {"more.conf": "engines: [test]"},
            "under `include` sets engines",
        ),
        ({}, {"master.d/a.conf": "engines: [\n"}, "a.conf is not valid"),
        ({}, {"master.d/a.conf": "engines: {test: {}}"}, "would lose test from engines"),
        ({"keys.cache_driver": "mmap_key"}, {}, "The engine would not work"),
        ({"engines": [{"bootstrap_broker": {"url": "https://old"}}]}, {}, "configured outside"),
    ],
)
def test_what_would_not_work_is_refused_and_changes_nothing(site, settings, files, words):
    with Master(SALT_VERSIONS[-1]) as master:
        write_config(master.config / "master", master.settings | settings)
        (master.config / "master.d").mkdir()
        for name, text in files.items():
            (master.config / name).write_text(text)
        before = contents(master)
        done = install(site, master)
        assert (done.returncode, contents(master)) == (1, before)
        assert words in done.stderr


def test_a_token_that_cannot_report_is_refused(site):
    with Master(SALT_VERSIONS[-1]) as master:
        done = install(site, master, token=site.broker.create_token("reader", "read"))
        assert "needs a token with the scope salt" in done.stderr
        assert not master.token_file.exists()
