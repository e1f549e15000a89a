"""Every call into Salt. Each imports what it needs, so the other parts run without Salt."""

from collections.abc import Iterable
from typing import Any

from broker.salt.engine.common import Json


class Salt:
    def __init__(self, opts: Json) -> None:
        self.opts = opts

    def version(self) -> str:
        import salt.version

        return str(salt.version.__version__)

    def bus(self, listen: bool) -> Any:
        import salt.utils.event

        return salt.utils.event.get_master_event(
            self.opts, self.opts["sock_dir"], listen=listen, raise_errors=True
        )

    def announce(self, changes: Iterable[Json]) -> None:
        with self.bus(listen=False) as bus:
            for change in changes:
                bus.fire_event({"result": True, **change}, "salt/key")

    def forget(self, minion_id: str) -> None:
        """Drop cached grains, pillar and mine data, which a successor must not inherit."""
        import salt.cache

        if not self.opts.get("preserve_minion_cache"):
            cache = salt.cache.factory(self.opts)
            cache.flush(f"minions/{minion_id}")  # up to 3007
            for bank in ("grains", "pillar", "mine"):  # from 3008
                cache.flush(bank, minion_id)

    def rotate(self) -> None:
        import salt.key

        # Deleting no keys is the one way to ask for a new AES key that all versions share.
        with salt.key.get_key(self.opts) as keys:
            keys.delete_key(match_dict={})
