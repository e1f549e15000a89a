"""Makes the README's picture of the dashboard, from the demo's emulated fleet.

Run `python -m scripts.screenshot`. The picture is set in Inter where Chromium has that font.
"""

import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from broker.auth import sessions
from broker.cli.demo import play_master
from broker.emulator import Control, Emulator, demo
from tests.support.broker import Broker, eventually
from tests.support.browser import chromium

PICTURE = Path(__file__).parent.parent / "docs" / "images" / "dashboard.png"
# A wrong service account, a late key, a swapped key, a forged one and a shared one.
HELD_KEYS = 5


@contextmanager
def busy_broker() -> Iterator[tuple[Broker, Control]]:
    with (
        tempfile.TemporaryDirectory() as folder,
        Emulator() as emulator,
        Control(emulator.url) as cloud,
        demo.DemoFleet(cloud),
        Broker(
            database=f"sqlite:///{folder}/broker.db",
            sources=demo.SOURCES,
            compute={"endpoint": cloud.url, **demo.COMPUTE},
        ) as broker,
    ):
        threading.Thread(target=play_master, args=[broker.url, broker.token], daemon=True).start()
        eventually(lambda: len(broker.keys(state="held")) == HELD_KEYS or time.sleep(1), 120)
        yield broker, cloud


def sign_in_link(broker: Broker) -> str:
    token = broker.create_token("operator", "admin")
    with broker.open_database() as database, database.write() as tx:
        return broker.url + sessions.one_time_link(tx, token)


def main() -> None:
    # Google's libraries would else look for the real metadata server.
    for variable in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
        os.environ[variable] = "127.0.0.1:9"
    with busy_broker() as (broker, _), chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 1000}, device_scale_factor=1.5)
        page.goto(sign_in_link(broker))
        page.screenshot(path=PICTURE)
    print(PICTURE)


if __name__ == "__main__":
    main()
