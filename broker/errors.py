"""Errors that a person reads. Each names its cause and, where there is one, its fix."""


class CannotStart(Exception):
    """The settings or the surroundings are wrong. Commands print it as one message."""


class Problem(Exception):
    """A request that can't be met. The API serves it as an RFC 9457 document."""

    def __init__(self, status: int, code: str, detail: str, **extra: object) -> None:
        super().__init__(detail)
        self.status = status
        self.code = code
        self.detail = detail
        self.extra = extra


class Unavailable(Problem):
    """A passing condition: the same request can succeed later."""

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(503, code, detail)
