"""Whatever a library or a guest has to say, the log holds no secret and one line an entry."""

import json
import logging
import sys

import pytest
import structlog

from broker import logs

SECRET = "Zm9vYmFyYmF6cXV4MTIzNDU2"


@pytest.fixture
def configure():
    root = logging.getLogger()
    handlers = root.handlers[:]
    yield lambda: logs.configure(logging.WARNING)
    root.handlers[:] = handlers


@pytest.mark.parametrize(
    "text",
    [
        f"Bearer bbt_{SECRET}",
        f"whsec_{SECRET}=",
        f"Bearer ya29.{SECRET}",
        f"eyJhbGciOiJSUzI1NiJ9.{SECRET}.c2lnbmF0dXJl",
        f"postgresql://broker:{SECRET}@db/broker",
        f'"host=db password={SECRET}"',
    ],
)
def test_secrets_are_blanked_wherever_they_stand(text, configure, capsys):
    configure()
    structlog.get_logger().error("ours", cause=text, exc_info=ValueError(text))
    logging.getLogger("library").warning("theirs: %s", text)
    written = capsys.readouterr().err
    assert SECRET not in written
    assert all("***" in str(json.loads(line)) for line in written.splitlines())
    assert len(written.splitlines()) == 2


def test_escapes_stay_text_on_a_terminal(configure, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    configure()
    clear = "\x1b[2J"
    structlog.get_logger().error("ours", value=clear, exc_info=ValueError(clear))
    logging.getLogger("library").warning("theirs: %s", clear)
    written = capsys.readouterr().err
    assert clear not in written
    assert written.count(r"\x1b[2J") == 3
