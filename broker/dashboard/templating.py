"""The templates' environment. Whatever they print is escaped, with invisible characters shown."""

import re
from datetime import datetime
from urllib.parse import urlencode

import jinja2
from fastapi import Request
from markupsafe import Markup

from broker.dashboard import sent_forms, wording
from broker.keys import reasons
from broker.store.transaction import iso

# Control characters but for tabs and line ends, and those that reorder or hide text.
_INVISIBLE = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u061c\u200b-\u200f\u2028-\u202e\u2060-\u2069\ufeff]"
)
# Persian and Indic scripts and emoji need joiners, and right-to-left text needs direction marks.
_SCRIPT = r"[\u0590-\u061b\u061d-\u1fff\u2190-\ufefe\U00010000-\U0001ffff]"
_PART_OF_A_WORD = re.compile(
    rf"(?<={_SCRIPT})[\u061c\u200c-\u200f]|[\u061c\u200c-\u200f](?={_SCRIPT})"
)
_UNITS = (("d", 86_400), ("h", 3600), ("min", 60))


def _show_invisible(value: object) -> object:
    if not isinstance(value, str) or isinstance(value, Markup) or value.isprintable():
        return value
    return _INVISIBLE.sub(_spell_out, value)


def _spell_out(found: re.Match[str]) -> str:
    belongs = _PART_OF_A_WORD.match(found.string, found.start())
    return found[0] if belongs else found[0].encode("unicode_escape").decode()


def _duration(seconds: float) -> str:
    unit, length = next((pair for pair in _UNITS if seconds >= pair[1]), ("s", 1))
    return f"{int(seconds // length)} {unit}"


@jinja2.pass_context
def _when(context: jinja2.runtime.Context, time: datetime | str) -> Markup:
    """How long ago or ahead, with the exact time on hover."""
    time = datetime.fromisoformat(time) if isinstance(time, str) else time
    age = (context["now"] - time).total_seconds()
    text = "just now" if abs(age) < 1 else f"{_duration(age)} ago"
    text = f"in {_duration(-age)}" if age <= -1 else text
    exact = time.isoformat(timespec="seconds")
    title = f"{exact[:10]} {exact[11:19]} UTC"
    return Markup(f'<time datetime="{exact}" title="{title}">{text}</time>')


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _with_code(sentence: str) -> Markup:
    """The broker's own messages set commands between backticks."""
    escaped = str(Markup.escape(_show_invisible(sentence)))
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", escaped))


def _link(request: Request, **changes: object) -> str:
    """A link to this page with other filters. It goes to the first page of rows by default."""
    query = {**request.query_params, "page": None, "before": None, **changes}
    given = {name: value for name, value in query.items() if value}
    return f"{request.url.path}?{urlencode(given)}".removesuffix("?")


TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("broker.dashboard"),
    autoescape=True,
    auto_reload=False,
    finalize=_show_invisible,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters.update(
    when=_when,
    iso=iso,
    duration=_duration,
    counted=counted,
    number="{:,}".format,
    with_code=_with_code,
)
TEMPLATES.globals.update(
    link=_link, words=wording, holds=reasons, new_form_id=sent_forms.new_id, zip=zip
)
