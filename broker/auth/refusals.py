"""Logs refused credentials. Anyone can send those, so a flood is logged as a count."""

import asyncio

import structlog

from broker.errors import Problem

LINES_PER_PERIOD = 20
PERIOD_SECONDS = 60

log = structlog.get_logger()


class RefusalLog:
    def __init__(self) -> None:
        self._logged: set[tuple[str, str]] = set()
        self._left_out = 0

    def add(self, client: str, request: str, refusal: Problem) -> None:
        """One line in each period for a client and a cause."""
        if not self._logged:
            asyncio.get_running_loop().call_later(PERIOD_SECONDS, self._end_period)
        if (client, refusal.detail) in self._logged or len(self._logged) >= LINES_PER_PERIOD:
            self._left_out += 1
            return
        self._logged.add((client, refusal.detail))
        log.warning(
            "credentials refused",
            client=client,
            request=request[:200],
            code=refusal.code,
            cause=refusal.detail,
        )

    def _end_period(self) -> None:
        if self._left_out:
            log.warning("more credentials refused", count=self._left_out, seconds=PERIOD_SECONDS)
        self._logged, self._left_out = set(), 0
