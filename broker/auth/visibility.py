"""The sources and projects that a caller may see. Any other is answered as if it did not exist."""

from collections.abc import Sequence

from broker.config import Settings, Source
from broker.errors import Problem
from broker.model import Principal


def sources(settings: Settings, who: Principal, names: Sequence[str] = ()) -> list[Source]:
    """The named sources, or all that the caller sees."""
    seen = {source.name: source for source in settings.sources if who.sees(source.project)}
    for name in names:
        if name not in seen:
            detail = f"No source is called {name!r}. This token sees: {', '.join(seen) or 'none'}."
            raise Problem(404, "unknown_source", detail)
    return [seen[name] for name in names or seen]


def require_project(settings: Settings, who: Principal, project: str) -> None:
    if not (who.sees(project) and project in settings.projects):
        raise Problem(
            404,
            "unknown_project",
            f"No source that this token sees watches the project {project}. "
            "Check the name, or add it to the broker's [[sources]].",
        )
