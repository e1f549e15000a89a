"""The engine's options in the master's configuration."""

import re
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from broker.salt.engine.common import SAFE_NAME, Json, Problem

LOOPBACK = re.compile(r"localhost|::1|127(\.\d+){3}")


class Options(NamedTuple):
    url: str = ""
    token_file: str = ""
    audience: str = ""
    iap_client_id: str = ""
    iap_token_file: str = ""
    ca_file: str = ""
    sources: Sequence[str] = ()
    name: str = ""
    allow_plain_http: bool = False
    rotate_seconds: float = 3600
    reconcile_seconds: float = 300

    @classmethod
    def of(cls, config: Json) -> "Options":
        for option, value in config.items():
            if option not in cls._fields:
                raise Problem(f"{option!r} is no option. There are: {', '.join(cls._fields)}.")
            if option == "sources":
                kind = "a list of names, such as [acme-prod]"
                good = isinstance(value, list) and all(isinstance(v, str) for v in value)
            elif option == "allow_plain_http":
                kind, good = "true or false", isinstance(value, bool)
            elif option.endswith("_seconds"):
                kind, good = "a number, 1 or more", type(value) in (int, float) and value >= 1
            else:
                kind, good = "text", isinstance(value, str)
            if not good:
                raise Problem(f"{option} must be {kind}.")
        options = cls(**config)
        if not re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:]+])(:\d+)?(/[\w./~-]*)?", options.url):
            raise Problem("url must be the broker's address, such as https://broker.internal:8080.")
        url = urlsplit(options.url)
        plain = url.scheme == "http" and not LOOPBACK.fullmatch(url.hostname or "")
        if plain and not options.allow_plain_http:
            raise Problem(
                "over plain http, anyone on the network could hand this master a key. "
                "Use an https url, or set allow_plain_http."
            )
        if bool(options.token_file) == bool(options.audience):
            raise Problem("set either token_file or, for a Google ID token, audience.")
        if not SAFE_NAME.fullmatch(options.name):
            raise Problem("set name to what the broker should call this master: A-Z a-z 0-9 . _ -")
        return options
