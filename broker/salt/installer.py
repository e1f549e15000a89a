"""Puts the engine and the pillar module on a master. `broker salt install` runs it.

It runs in Salt's own Python, so that it reads the configuration and loads the modules as the master
will. It takes a request as JSON on standard input, and prints a report as its last line.
"""

import inspect
import json
import os
import pwd
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import salt.config
import salt.loader
import salt.utils.yaml

Json = dict[str, Any]

NAME = "bootstrap_broker"
OWN_HEAD = "# Written by `broker salt install`, which keeps any settings that you add.\n"
KEPT_HEAD = """\
# Lists in master.d replace those of the main file, so `broker salt install` copied them here.
# After you change them in the main file, run it again.
"""
LISTS = ("engines", "engines_dirs", "ext_pillar", "pillar_dirs")
# Each install replaces these options. Any other stays, unless the command's variables set it.
CONNECTION = ("url", "token_file", "audience")


class Refused(Exception):
    pass


def load(path: Path) -> Json:
    try:
        settings = salt.utils.yaml.safe_load(path.read_text("utf-8-sig")) if path.exists() else None
        return {**(settings or {})}
    except (salt.utils.yaml.YAMLError, UnicodeError, TypeError) as error:
        raise Refused(f"{path} is not valid: {' '.join(str(error).split())}") from None


def entries(settings: Json, key: str) -> list[Any]:
    found = settings.get(key) or []
    return [{k: v} for k, v in found.items()] if isinstance(found, dict) else list(found)


def is_ours(entry: object) -> bool:
    return entry == NAME or (isinstance(entry, dict) and NAME in entry)


def engine_options(settings: Json) -> list[Json]:
    found = filter(is_ours, entries(settings, "engines"))
    return [{} if entry == NAME else entry[NAME] or {} for entry in found]


class Files:
    """Writes only what differs, and can put everything back."""

    def __init__(self) -> None:
        self.before: dict[Path, tuple[bytes, os.stat_result] | None] = {}

    def put(
        self, path: Path, text: str, mode: int = 0o644, owner: tuple[int, int] = (-1, -1)
    ) -> None:
        path = path.resolve()
        old = (path.read_bytes(), path.stat()) if path.exists() else None
        right = old and old[1].st_mode & 0o777 == mode and owner[0] in (-1, old[1].st_uid)
        if not (old and right and old[0] == text.encode()):
            self.write(path, text.encode(), mode, owner)
            self.before.setdefault(path, old)

    def put_like(self, path: Path, text: str, model: Path) -> None:
        """Settings can hold passwords, so a copy is as private as the original."""
        like = model.stat()
        self.put(path, text, like.st_mode & 0o777, (like.st_uid, like.st_gid))

    def remove(self, path: Path) -> None:
        if path.exists():
            self.before[path] = (path.read_bytes(), path.stat())
            path.unlink()

    def undo(self) -> None:
        for path, old in self.before.items():
            if old:
                self.write(path, old[0], old[1].st_mode, (old[1].st_uid, old[1].st_gid))
            else:
                path.unlink()

    @staticmethod
    def write(path: Path, data: bytes, mode: int, owner: tuple[int, int]) -> None:
        path.parent.mkdir(exist_ok=True)
        draft = path.with_name(f".{path.name}.next")
        try:
            draft.touch(0o600)
            draft.write_bytes(data)
            os.chown(draft, *owner)
            draft.chmod(mode)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


class Settings:
    """Salt joins the lists of the files in master.d. The result replaces the main file's list,
    and a list in a file named by `include` replaces both."""

    def __init__(self, folder: Path) -> None:
        self.main_file = folder / "master"
        self.own_file = folder / "master.d/broker.conf"
        self.kept_file = folder / "master.d/broker_kept.conf"  # read after ours
        self.main, self.own = load(self.main_file), load(self.own_file)
        others = sorted(set(folder.glob("master.d/*.conf")) - {self.own_file, self.kept_file})
        for path in others:
            load(path)  # Salt would skip a broken file
        self.drop_ins = self.read([str(path) for path in others])
        self.included = self.read(self.main.get("include"))

    def read(self, patterns: object) -> Json:
        return dict(salt.config.include_config(patterns, str(self.main_file), verbose=False))

    def effective(self) -> Json:
        return dict(salt.config.master_config(str(self.main_file)))

    def without_ours(self) -> Json:
        return {**self.main, **self.drop_ins, **self.included}

    def add(self, key: str, entry: object) -> None:
        """In place of our earlier entry, if there is one."""
        if key in self.included:
            line = json.dumps(entry)
            raise Refused(
                f"A file that {self.main_file} names under `include` sets {key}, and overrides "
                f"master.d. Add `- {line}` to that list, and run this again."
            )
        listed = entries(self.own, key)
        if entry not in listed:
            rest = [each for each in listed if not (is_ours(each) and is_ours(entry))]
            self.own[key] = [entry, *rest]

    def save(self, files: Files) -> None:
        if self.own != load(self.own_file):
            old = self.own_file.read_text() if self.own_file.exists() else ""
            if "#" in old.removeprefix(OWN_HEAD):  # its comments would be lost
                files.put_like(self.own_file.with_suffix(".conf.old"), old, self.own_file)
            text = OWN_HEAD + dump(self.own)
            files.put_like(self.own_file, text, self.own_file if old else self.main_file)
        hidden = [key for key in LISTS if key in self.own and key not in self.drop_ins]
        if kept := {key: entries(self.main, key) for key in hidden if self.main.get(key)}:
            files.put_like(self.kept_file, KEPT_HEAD + dump(kept), self.main_file)
        else:
            files.remove(self.kept_file)


def dump(settings: Json) -> str:
    return str(salt.utils.yaml.safe_dump(settings, default_flow_style=False, sort_keys=False))


def loaded(opts: Json, kind: str) -> Any:
    """The module's entry point, as Salt's loader finds it."""
    if kind == "engines":
        modules, name = salt.loader.engines(opts, {}, {}, None), f"{NAME}.start"
    else:
        modules, name = salt.loader.pillars(opts, {}), NAME
    return inspect.unwrap(modules[name]) if name in modules else None


@contextmanager
def acting_as(user: pwd.struct_passwd) -> Iterator[None]:
    if os.geteuid() != 0:
        yield
        return
    os.initgroups(user.pw_name, user.pw_gid)
    os.setegid(user.pw_gid)
    os.seteuid(user.pw_uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)


class Installation:
    def __init__(self, request: Json) -> None:
        self.request, self.folder = request, Path(request["config_dir"])
        self.files, self.settings = Files(), Settings(self.folder)
        self.before = self.settings.effective()
        try:
            self.user = pwd.getpwnam(self.before["user"])
        except KeyError:
            raise Refused(f"The master's user, {self.before['user']}, does not exist.") from None

    def run(self) -> Json:
        try:
            self.place("engines", self.folder / "engines")
            self.place("pillar", self.folder / "pillar_modules")
            self.configure_engine()
            self.configure_pillar()
            self.settings.save(self.files)
            after = self.settings.effective()
            fingerprint = self.check(after)
        except BaseException:
            self.files.undo()
            raise
        return {
            "changed": [str(path) for path in self.files.before],
            "warnings": list(warnings(self.before, after)),
            "fingerprint": fingerprint,
            "interface": after["interface"],
        }

    def place(self, kind: str, folder: Path) -> None:
        """An installed module is upgraded where it is, or it might hide the new one."""
        found = loaded(self.before, kind)
        path = Path(inspect.getfile(found)) if found else folder / f"{NAME}.py"
        self.files.put(path, self.request["modules"][kind])
        if not found and str(folder) not in entries(self.before, f"{kind}_dirs"):
            self.settings.add(f"{kind}_dirs", str(folder))

    def configure_engine(self) -> None:
        elsewhere = engine_options(self.settings.without_ours())
        old = next(iter(elsewhere or engine_options(self.settings.own)), {})
        wanted = dict(self.request["options"])
        for option, (name, text) in self.request["files"].items():
            theirs = Path(old.get(option) or self.folder / name)
            if option == "ca_file" and theirs != self.folder / name:  # other programs may use it
                if theirs.is_file() and theirs.read_text("utf-8-sig") == text:
                    wanted[option] = str(theirs)
                    continue
                theirs = self.folder / name
            wanted[option] = str(theirs)
            self.files.put(theirs, text, 0o600, (self.user.pw_uid, self.user.pw_gid))
        if not elsewhere:
            kept = {option: value for option, value in old.items() if option not in CONNECTION}
            self.settings.add("engines", {NAME: {**kept, **wanted}})
        elif differing := {
            k: v for k, v in wanted.items() if str(old.get(k)).rstrip("/") != str(v)
        }:
            raise Refused(
                f"The engine is configured outside {self.settings.own_file}, with other options. "
                f"Give it {json.dumps(differing)} there, or remove that entry, and run this again."
            )

    def configure_pillar(self) -> None:
        theirs = self.settings.without_ours()
        if not any(map(is_ours, entries(theirs, "ext_pillar"))):
            self.settings.add("ext_pillar", {NAME: {}})
        # ext_pillar_first affects the operator's other external pillars too, so their choice stays.
        chosen = "ext_pillar_first" in theirs and not all(
            map(is_ours, entries(self.before, "ext_pillar"))
        )
        if not (chosen or self.before.get("ext_pillar_first")):
            self.settings.own.setdefault("ext_pillar_first", True)

    def check(self, opts: Json) -> str | None:
        """Try the result as the master's user. Returns the master's fingerprint, if any."""
        for key in ("engines", "ext_pillar"):
            now = entries(opts, key)
            if sum(map(is_ours, now)) != 1:
                raise Refused(f"As Salt reads its settings, {key} must name {NAME} exactly once.")
            theirs = entries(self.settings.without_ours(), key)
            if lost := [entry for entry in theirs if entry not in now]:
                names = ", ".join(next(iter(e)) if isinstance(e, dict) else e for e in lost)
                raise Refused(f"The master would lose {names} from {key}. Write {key} as a list.")
        with acting_as(self.user):
            found = {kind: loaded(opts, kind) for kind in self.request["modules"]}
            for kind, text in self.request["modules"].items():
                if not found[kind] or Path(inspect.getfile(found[kind])).read_text() != text:
                    raise Refused(
                        f"As {self.user.pw_name}, Salt doesn't load the new {NAME}.py from "
                        f"{kind}_dirs. Check that this user can read those folders."
                    )
            engine = found["engines"].__globals__
            try:
                return engine["check"](opts, engine_options(opts)[0])  # type: ignore[no-any-return]
            except engine["Problem"] as problem:
                raise Refused(f"The engine would not work: {problem}") from None


def warnings(before: Json, opts: Json) -> Iterator[str]:
    lets_in = [
        name
        for name in ("auto_accept", "open_mode", "autosign_file", "autosign_grains_dir")
        if opts.get(name)
    ]
    lets_in += [str(path) for path in Path(opts["pki_dir"]).glob("minions_autosign/*")][:1]
    for what in lets_in:
        yield f"{what} lets keys in without the broker. Remove it once your minions are adopted."
    if any("salt/auth" in str(tag) for entry in entries(opts, "reactor") for tag in entry):
        yield "A reactor follows salt/auth. Remove it if it accepts or deletes keys."
    if not opts.get("rotate_aes_key", True):
        yield "rotate_aes_key is off, so a revoked minion that is connected goes on getting jobs."
    if not opts.get("auth_events", True):
        yield "auth_events is off, so new minions wait longer for their keys."
    pillars = entries(opts, "ext_pillar")
    if not opts.get("ext_pillar_first"):
        yield "ext_pillar_first is off, so the pillar's top file can't match on `bootstrap`."
    elif not before.get("ext_pillar_first") and len(pillars) > 1:
        yield (
            "ext_pillar_first is now on: where a pillar file and an external pillar set the same "
            "key, the file wins. To undo that, set it to false in master.d/broker.conf."
        )
    if not is_ours(pillars[0]):
        yield f"External pillars before {NAME} see what a minion claims under `bootstrap`."


if __name__ == "__main__":
    os.umask(0o022)
    try:
        report = Installation(json.load(sys.stdin)).run()
    except Refused as refusal:
        report = {"refused": str(refusal)}
    except OSError as error:
        report = {"refused": f"{error}. Run this as root."}
    print(f"\n{json.dumps(report)}")
