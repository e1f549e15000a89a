"""Structured logs on standard error: JSON for machines, columns for a terminal."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import structlog

# Nothing logs these on purpose, but a library's message or a traceback might quote one.
_SECRETS = re.compile(
    r"(?<=bbt_)[\w-]{16,}"  # a token
    r"|(?<=whsec_)[\w+/=]{16,}"  # a webhook's secret
    r"|(?<=ya29\.)[\w.-]{16,}"  # Google's access token
    r"|\beyJ[\w-]+\.[\w-]+\.[\w-]+"  # an ID token
    r"|(?<=://)[^\s/:@\"]*:[^\s/@\"*]+(?=@)"  # a user and password in a URL
    r"|(?<=password=)[^\s&'\"\\]+"
)
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _Formatter(structlog.stdlib.ProcessorFormatter):
    def format(self, record: logging.LogRecord) -> str:
        return _SECRETS.sub("***", super().format(record))


def _escape_controls(
    _: object, __: str, entry: structlog.typing.EventDict
) -> structlog.typing.EventDict:
    """A terminal gets these two fields as they are, and every other as its `repr`."""
    for field in entry.keys() & {"event", "exception"}:
        entry[field] = _CONTROLS.sub(lambda found: repr(found[0])[1:-1], str(entry[field]))
    return entry


def configure(level: int = logging.INFO) -> None:
    shared: list[structlog.typing.Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("iso"),
        # Plain tracebacks: prettier ones show local variables, and with them secrets.
        structlog.processors.format_exc_info,
        _escape_controls,
    ]
    renderer: structlog.typing.Processor = (
        structlog.dev.ConsoleRenderer(
            repr_native_str=True, exception_formatter=structlog.dev.plain_traceback
        )
        if sys.stderr.isatty()
        else structlog.processors.JSONRenderer()
    )
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(processor=renderer, foreign_pre_chain=shared))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("broker").setLevel(level)
    for chatty in ("urllib3", "google.auth"):  # the broker reports their failures itself
        logging.getLogger(chatty).setLevel(logging.ERROR)
    structlog.configure(
        [
            structlog.stdlib.filter_by_level,
            *shared,
            structlog.stdlib.ProcessorFormatter.wrap_for_formatter,
        ],
        logger_factory=structlog.stdlib.LoggerFactory(),
    )


@contextmanager
def silenced() -> Iterator[None]:
    """For a trial run, whose lines would tell of things that did not happen."""

    def drop(*_: object) -> NoReturn:
        raise structlog.DropEvent

    processors = structlog.get_config()["processors"]
    structlog.configure([drop])
    try:
        yield
    finally:
        structlog.configure(processors)
