"""Lets the engine write key files without Salt."""

from broker.salt.engine.key_files import Master


class Folders:
    """A master's key folders with no master behind them. It notes the calls meant for Salt."""

    def __init__(self, pki, **opts):
        self.pki = pki
        self.opts = {"pki_dir": str(pki), **opts}
        self.make()

    def make(self):
        self.announced = []
        self.forgotten = []  # the ids, and those of them that had a key then
        self.rotations = []  # the files as they were at each
        for folder in ("minions", "minions_pre", "minions_denied", "minions_rejected"):
            (self.pki / folder).mkdir(parents=True, exist_ok=True)

    def cluster_member(self, name):
        (own := self.pki.with_name(name)).mkdir()
        return Folders(self.pki, pki_dir=str(own), cluster_id="test", cluster_pki_dir=str(self.pki))

    def apply(self, *arguments, rotate_seconds=0, **options):
        return Master(self, rotate_seconds).apply(*arguments, **options)

    def put(self, path, text):
        (self.pki / path).write_text(text, "utf-8", newline="")

    def files(self):
        return {
            str(path.relative_to(self.pki)): path.read_text()
            for path in self.pki.rglob("*")
            if path.is_file() and "bootstrap_broker" not in path.name
        }

    def announce(self, changes):
        self.announced.extend(changes)

    def rotate(self):
        self.rotations.append(self.files())

    def expire_pillars(self, minion_ids):
        pass

    def forget(self, minion_ids):
        accepted = [i for i in minion_ids if (self.pki / "minions" / i).exists()]
        self.forgotten.append((minion_ids, accepted))
