"""Every call into Salt. Each imports what it needs, so the other parts run without Salt."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from broker.salt.engine.common import Json, read_text


class Salt:
    def __init__(self, opts: Json) -> None:
        self.opts = opts
        self.caches: dict[str | None, Any] = {}

    def version(self) -> str:
        import salt.version

        return str(salt.version.__version__)

    def bus(self, listen: bool) -> Any:
        import salt.utils.event

        return salt.utils.event.get_master_event(
            self.opts, self.opts["sock_dir"], listen=listen, raise_errors=True
        )

    def announce(self, changes: list[Json]) -> None:
        if self.opts.get("cluster_id"):
            # Each peer repeats a `salt/key` event on its key folder, late and without our lock.
            # So give it no key to write, and no reason to delete one that has just been replaced.
            changes = list({c["id"]: {"act": c["act"], "id": c["id"]} for c in changes}.values())
        with self.bus(listen=False) as bus:
            for change in changes:
                bus.fire_event({"result": True, **change}, "salt/key")

    def own_key(self) -> str | None:
        """The public key that minions check."""
        name = "cluster.pub" if self.opts.get("cluster_id") else "master.pub"
        with suppress(OSError):
            return read_text(Path(self.opts.get("cluster_pki_dir") or self.opts["pki_dir"], name))
        return None

    def cache(self, driver: str | None = None) -> Any:
        import salt.cache

        if driver not in self.caches:
            self.caches[driver] = salt.cache.Cache(self.opts, driver=driver)
        return self.caches[driver]

    def last_heard_from(self, minion_id: str) -> float | None:
        """When it last fetched its pillar. Salt cuts the time to seconds, so this rounds up."""
        cache = self.cache()
        for entry in (("grains", minion_id), (f"minions/{minion_id}", "data")):  # 3008, and before
            if cache.contains(*entry) and (seconds := cache.updated(*entry)):
                return float(seconds + 1)
        return None

    def forget(self, minion_ids: set[str]) -> None:
        """Delete cached pillar, grains and mine data, which a successor must not inherit."""
        # The pillar holds secrets, so it goes whatever `preserve_minion_cache` says.
        self.clear_pillars(minion_ids)
        if not self.opts.get("preserve_minion_cache"):
            for bank in ("minions", "grains", "mine"):  # the first up to 3007, the others from 3008
                self.clear(minion_ids, bank)

    def expire_pillars(self, minion_ids: set[str]) -> None:
        """Have the next request render them anew, as it does anyway without `pillar_cache`."""
        if self.opts.get("pillar_cache"):
            self.clear_pillars(minion_ids)

    def clear_pillars(self, minion_ids: set[str]) -> None:
        self.clear(minion_ids, "pillar", self.opts.get("pillar.cache_driver"))  # from 3008
        for minion_id in minion_ids:
            Path(self.opts["cachedir"], "pillar_cache", minion_id).unlink(missing_ok=True)

    def clear(self, minion_ids: set[str], bank: str, driver: str | None = None) -> None:
        cache = self.cache(driver)
        for entry in cache.list(bank):
            if entry.partition(":")[0] in minion_ids:  # pillar is also kept as ID:PILLARENV
                cache.flush(*([f"{bank}/{entry}"] if bank == "minions" else [bank, entry]))

    def rotate(self) -> None:
        import salt.key

        # Deleting no keys is the one way to ask for a new AES key that all versions share.
        with salt.key.get_key(self.opts) as keys:
            keys.delete_key(match_dict={})
