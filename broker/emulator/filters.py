"""A listing's `filter`, in Google's two dialects, which can't be mixed.

AIP-160:  labels.salt = minion AND (status = RUNNING OR labels.role:*)
RE2:      (labels.salt eq min.*) (status ne TERMINATED)
"""

import operator
import re
from collections import deque
from collections.abc import Callable
from typing import Any

from broker.emulator import errors
from broker.emulator.instance import Instance
from broker.emulator.resources import instance_resource
from broker.emulator.settings import Settings

Test = Callable[[Instance], bool]
Getter = Callable[[Instance], str | None]

_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_TOKEN = re.compile(rf"""{_QUOTED}|[<>!]=|[^\s()=<>!:"']+|\S""")
_REGEX_ALONE = re.compile(r"([\w.-]+)\s+(eq|ne)\s+(.+)")
_REGEX_TERM = re.compile(rf"\(\s*([\w.-]+)\s+(eq|ne)\s+({_QUOTED}|(?:[^()]|\([^()]*\))+)\s*\)\s*")
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_FIELDS = re.compile(
    r"(zone|hostname|description|machineType|cpuPlatform|canIpForward|deletionProtection|selfLink"
    r"|(creation|lastStart|lastStop|lastSuspended)Timestamp|(scheduling|resourceStatus)(\.\w+)+)"
)


def parse(text: str, settings: Settings) -> Test:
    try:
        return _Parser(settings).parse(text.strip())
    except ValueError, IndexError, RecursionError, OverflowError, re.error:
        raise errors.invalid("filter", text, "Invalid list filter expression.") from None


def _all(tests: list[Test]) -> Test:
    return tests[0] if len(tests) == 1 else lambda vm: all(test(vm) for test in tests)


def _any(tests: list[Test]) -> Test:
    return tests[0] if len(tests) == 1 else lambda vm: any(test(vm) for test in tests)


def _unquote(literal: str) -> str:
    return literal[1:-1] if re.fullmatch(_QUOTED, literal) else literal


class _Parser:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.tokens: deque[str] = deque()

    def parse(self, text: str) -> Test:
        if not text:
            return lambda _: True
        if alone := _REGEX_ALONE.fullmatch(text):
            return self._regex(*alone.groups())
        if not _REGEX_TERM.sub("", text):
            return _all([self._regex(*term) for term in _REGEX_TERM.findall(text)])
        self.tokens = deque(_TOKEN.findall(text))
        test = self._conjunction()
        if self.tokens:
            raise ValueError
        return test

    def _regex(self, field: str, comparison: str, literal: str) -> Test:
        get, pattern = self._getter(field), re.compile(_unquote(literal.strip()))
        wanted = comparison == "eq"

        def test(instance: Instance) -> bool:
            value = get(instance)
            return (value is not None and pattern.fullmatch(value) is not None) == wanted

        return test

    def _take(self, token: str) -> bool:
        found = bool(self.tokens) and self.tokens[0] == token
        if found:
            self.tokens.popleft()
        return found

    def _conjunction(self) -> Test:
        tests = [self._disjunction()]
        while self.tokens and self.tokens[0] != ")":
            self._take("AND")
            tests.append(self._disjunction())
        return _all(tests)

    def _disjunction(self) -> Test:
        # In AIP-160, OR binds tighter than AND.
        tests = [self._term()]
        while self._take("OR"):
            tests.append(self._term())
        return _any(tests)

    def _term(self) -> Test:
        if self._take("NOT"):
            negated = self._term()
            return lambda vm: not negated(vm)
        if not self._take("("):
            return self._comparison(*(self.tokens.popleft() for _ in range(3)))
        test = self._conjunction()
        if not self._take(")"):
            raise ValueError
        return test

    def _comparison(self, field: str, comparison: str, literal: str) -> Test:
        if re.fullmatch(r"""[()=<>!:"']=?""", literal):
            raise ValueError
        get, value = self._getter(field), _unquote(literal)
        if (comparison, literal) == (":", "*"):
            absent = (None,) if self.settings.empty_label_filter == "matched" else (None, "")
            return lambda vm: get(vm) not in absent
        if comparison in ("=", ":"):
            return lambda vm: get(vm) == value
        if comparison == "!=":
            return lambda vm: get(vm) != value
        if comparison not in _ORDERINGS:
            raise ValueError
        return lambda vm: (found := get(vm)) is not None and _ORDERINGS[comparison](found, value)

    def _getter(self, field: str) -> Getter:
        if field.startswith("labels."):
            label = field.removeprefix("labels.")
            return lambda vm: vm.labels.get(label)
        if field in ("id", "name", "status"):
            return operator.attrgetter(field)
        if not _FIELDS.fullmatch(field):
            raise ValueError

        def get(instance: Instance) -> str | None:
            value: Any = instance_resource(instance, self.settings)
            for step in field.split("."):
                value = value.get(step) if isinstance(value, dict) else None
            if isinstance(value, bool):
                return str(value).lower()
            return None if value is None else str(value)

        return get
