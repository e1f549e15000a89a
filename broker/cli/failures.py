"""The ways a command can fail, each with an exit code that scripts can tell apart."""

from enum import IntEnum
from typing import Self

from broker.errors import Problem


class Exit(IntEnum):
    meaning: str

    FAILED = 1, "It can't start, a check failed, or not all was done"
    USAGE = 2, "The command, its input or a BROKER_ variable is malformed or ambiguous"
    NOT_FOUND = 3, "No such VM, attribute, key or the like"
    TIMEOUT = 4, "The time ran out"
    HOPELESS = 5, "Waiting can't help"
    DENIED = 6, "The token is missing, wrong or too narrow"
    UNREACHABLE = 7, "The broker doesn't answer"
    REFUSED = 8, "The rules refuse it, or the name is taken"
    INTERRUPTED = 130, "Interrupted"

    def __new__(cls, code: int, meaning: str) -> Self:
        member = int.__new__(cls, code)
        member._value_, member.meaning = code, meaning
        return member

    @classmethod
    def of(cls, problem: Problem) -> Exit:
        match problem.status:
            case 400 | 413 | 422:
                return cls.USAGE
            case 401 | 403:
                return cls.DENIED
            case 404:
                return cls.NOT_FOUND
            case 408:
                return cls.TIMEOUT
            case 409:
                return cls.USAGE if problem.code == "ambiguous" else cls.REFUSED
            case 410 | 424:
                return cls.HOPELESS
            case 503:
                return cls.UNREACHABLE
        return cls.FAILED


class Failure(Exception):
    """An error that the command finds itself. An error from the broker is a `Problem`."""

    def __init__(self, code: Exit, message: str) -> None:
        super().__init__(message)
        self.exit = code
