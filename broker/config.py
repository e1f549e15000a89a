"""The settings, from a TOML file and the environment, checked whole before anything starts."""

import difflib
import os
import re
import tomllib
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    IPvAnyNetwork,
    PlainValidator,
    SecretStr,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails
from pydantic_settings import (
    BaseSettings,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from broker.errors import CannotStart
from broker.model import MINION_ID_PATTERN, PROJECT_PATTERN, Scope

DEFAULT_FILE = Path("broker.toml")

# As a custom hostname, this could pose as a VM of another project.
_GOOGLES_NAME = re.compile(r".*\.c\..*\.internal\.?")
_UNKNOWN = "Unknown setting {}; docs/settings.md lists them all"
_FORMS = {
    "endpoint": "a scheme and a host, such as http://127.0.0.1:9000",
    "project": "a project id in lower case, such as acme-prod",
    "name": "letters, digits, dots and dashes",
    "labels": 'a label in lower-case letters, digits, dashes and underscores, or "*" as a value',
    "projects": "project ids in lower case, such as acme-prod; a pattern would match none",
    "service_accounts": (
        'a whole e-mail address, or "*" alone for any; a pattern or a prefix would match none'
    ),
    "ignore_namespaces": "a whole namespace, such as guestInventory; a pattern would match none",
    "key_attribute": 'NAMESPACE/KEY, or ""',
    "email": "one e-mail address",
    "certs_url": "an https:// URL",
    "iap_certs_url": "an https:// URL",
}

LabelKey = Annotated[str, StringConstraints(pattern=r"^\p{Ll}[\p{Ll}\p{Lo}0-9_-]{0,62}$")]
LabelValue = Annotated[str, StringConstraints(pattern=r"^(\*|[\p{Ll}\p{Lo}0-9_-]{0,63})$")]
Project = Annotated[str, StringConstraints(pattern=f"^{PROJECT_PATTERN}$")]
Namespace = Annotated[str, StringConstraints(pattern=r"^[\w-]+$")]
ServiceAccount = Annotated[
    str, StringConstraints(to_lower=True, pattern=r"^(\*|[\w.+-]+@[\w-]+(\.[\w-]+)+)$")
]
# Whoever serves these keys can make any caller, so plain HTTP is for an emulator on loopback.
CertsUrl = Annotated[str, StringConstraints(pattern=r"^(https://\S+|http://127\.0\.0\.1:\d+/\S*)$")]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, str_strip_whitespace=True, allow_inf_nan=False
    )


class Compute(Section):
    endpoint: str | None = Field(None, pattern=r"^https?://[^/\s]+/?$")
    calls_per_minute: int = Field(600, ge=2)
    list_seconds: float = Field(10, gt=0)
    settled_seconds: float = Field(300, gt=0)
    speed: float = Field(1, ge=1)

    @property
    def emulated(self) -> bool:
        return self.endpoint is not None and self.endpoint.startswith("http://")

    @property
    def minute(self) -> float:
        """The seconds in the minute that the budget and the pace of reads count by."""
        return 60 / self.speed

    @model_validator(mode="after")
    def _only_an_emulator_runs_fast(self) -> Self:
        if self.speed != 1 and not self.emulated:
            raise ValueError("speed would overspend Google's quota; it needs an http:// endpoint")
        return self


class Source(Section):
    project: Project
    name: str = Field(
        default_factory=lambda given: given.get("project", ""),
        pattern=r"^[A-Za-z0-9][A-Za-z0-9._:-]{0,127}$",
    )
    labels: dict[LabelKey, LabelValue] = Field(min_length=1)
    service_accounts: tuple[ServiceAccount, ...] = ()
    minion_id: str = "{name}.{zone}.c.{project}.internal"
    approve_within_seconds: float = Field(1800, ge=0)
    require_proof: bool = False
    key_attribute: str = Field("salt/minion-pub", pattern=r"^([\w-]+/[\w-]+)?$")
    ignore_namespaces: tuple[Namespace, ...] = ("guestInventory",)

    def selects(self, labels: Mapping[str, str]) -> bool:
        return labels_match(self.labels, labels)

    @property
    def project_in_ids(self) -> str:
        return _as_in_dns(self.project)

    def name_minion(
        self, zone: str, name: str, instance_id: str, hostname: str | None = None
    ) -> str:
        """Whoever creates a VM chooses its hostname, so an unsafe one gives way to Google's."""
        project = self.project_in_ids
        fill = partial(
            self.minion_id.format, project=project, zone=zone, name=name, instance_id=instance_id
        )
        if hostname and not _GOOGLES_NAME.fullmatch(hostname := hostname.lower()):
            chosen = fill(hostname=hostname)
            if re.fullmatch(MINION_ID_PATTERN, chosen):
                return chosen
        return fill(hostname=f"{name}.{zone}.c.{project}.internal")

    @field_validator("service_accounts")
    @classmethod
    def _default_accounts_have_numbers(cls, accounts: tuple[str, ...]) -> tuple[str, ...]:
        for account in accounts:
            owner = account.removesuffix("-compute@developer.gserviceaccount.com")
            if owner != account and not owner.isdigit():
                raise ValueError(
                    f"no VM runs as {account}: a default account starts with its project's number"
                )
        return accounts

    @field_validator("project")
    @classmethod
    def _is_an_id(cls, project: str) -> str:
        # Compute takes a number too, but minions name themselves by the id.
        if project.isdigit():
            raise ValueError(
                f"{project} is a project's number; give its id, which this prints: "
                f"gcloud projects describe {project} --format 'value(projectId)'"
            )
        return project

    @model_validator(mode="after")
    def _names_every_minion_safely(self) -> Self:
        literal = re.sub(r"\{(name|zone|project|instance_id|hostname)\}", "", self.minion_id)
        if "{" in literal or "}" in literal:
            raise ValueError(
                "minion_id may only use {name}, {zone}, {project}, {instance_id} and {hostname}"
            )
        if not re.search(r"\{(name|instance_id|hostname)\}", self.minion_id):
            raise ValueError(
                "minion_id needs {name}, {instance_id} or {hostname}, or all VMs would share it"
            )
        if not re.fullmatch(MINION_ID_PATTERN, self.name_minion("z" * 32, "n" * 63, "1" * 20)):
            raise ValueError(
                "minion_id must start with a letter or digit, hold only those, dots, dashes and "
                "underscores, and stay within 253 characters for the longest VM name"
            )
        return self


def _as_in_dns(project: str) -> str:
    """example.com:lab is lab.example.com in host names and service accounts."""
    domain, _, project = project.rpartition(":")
    return f"{project}.{domain}" if domain else project


class _SourceEntry(Section):
    """A `[[sources]]` entry as it is written. It stands for one source in each of its projects."""

    model_config = ConfigDict(extra="allow")

    project: Project | None = None
    projects: tuple[Project, ...] | None = Field(None, min_length=1)
    name: str = "{project}"
    service_accounts: tuple[str, ...] = ()

    @classmethod
    def expand(cls, written: object) -> list[Source]:
        if isinstance(written, Source):
            return [written]
        entry = cls.model_validate(written)
        projects = entry.projects or ((entry.project,) if entry.project else ())
        if not projects or (entry.project and entry.projects):
            raise ValueError("give either project or projects")
        if len(set(projects)) < len(projects):
            raise ValueError("a project stands twice in projects")
        if len(projects) > 1 and "{project}" not in entry.name:
            raise ValueError("with several projects, name needs {project}, as in web-{project}")
        return [entry._source_in(project) for project in projects]

    def _source_in(self, project: str) -> Source:
        name = self.name.replace("{project}", project)
        accounts = [a.replace("{project}", _as_in_dns(project)) for a in self.service_accounts]
        filled = {"project": project, "name": name, "service_accounts": accounts}
        return Source.model_validate({**(self.model_extra or {}), **filled})


_SOURCE_ENTRIES = TypeAdapter(list[Annotated[list[Source], PlainValidator(_SourceEntry.expand)]])


class Webhooks(Section):
    allow_networks: tuple[IPvAnyNetwork, ...] = ()


class Caller(Section):
    email: Annotated[str, StringConstraints(to_lower=True, pattern=r"^[^\s@*]+@[^\s@*]+$")]
    scope: Scope
    projects: frozenset[Project] | None = Field(None, min_length=1)


class Google(Section):
    audience: str | None = Field(None, min_length=1)
    iap_audience: str | None = Field(None, min_length=1)
    callers: tuple[Caller, ...] = ()
    certs_url: CertsUrl = "https://www.googleapis.com/oauth2/v1/certs"
    iap_certs_url: CertsUrl = "https://www.gstatic.com/iap/verify/public_key"

    @model_validator(mode="after")
    def _callers_are_clear(self) -> Self:
        if self.callers and not (self.audience or self.iap_audience):
            raise ValueError("callers need an audience or an iap_audience")
        if len({caller.email for caller in self.callers}) < len(self.callers):
            raise ValueError("an e-mail address stands twice in callers")
        return self


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="BROKER_", env_nested_delimiter="__", env_ignore_empty=True, extra="forbid"
    )

    database: SecretStr = SecretStr("sqlite:///broker.db")
    host: str = "127.0.0.1"
    port: int = Field(8080, ge=0, le=65535)
    tls_cert: Path | None = None
    tls_key: Path | None = None
    trusted_proxies: tuple[IPvAnyNetwork, ...] = ()
    history_days: float = Field(30, gt=0, le=36_500)
    compute: Compute = Compute()
    sources: tuple[Source, ...] = ()
    webhooks: Webhooks = Webhooks()
    google: Google = Google()

    @property
    def projects(self) -> list[str]:
        return list(dict.fromkeys(source.project for source in self.sources))

    def differences(self, other: Settings) -> list[str]:
        return [name for name, value in self if value != getattr(other, name)]

    def source(self, name: str) -> Source | None:
        return next((source for source in self.sources if source.name == name), None)

    def source_for(self, project: str, labels: Mapping[str, str]) -> Source | None:
        """The first source that selects a VM."""
        return next((s for s in self.sources if s.project == project and s.selects(labels)), None)

    @field_validator("sources", mode="before")
    @classmethod
    def _one_for_each_project(cls, entries: object) -> list[Source]:
        return [source for entry in _SOURCE_ENTRIES.validate_python(entries) for source in entry]

    @field_validator("sources")
    @classmethod
    def _names_are_unique(cls, sources: tuple[Source, ...]) -> tuple[Source, ...]:
        for name, count in Counter(source.name for source in sources).items():
            if count > 1:
                raise ValueError(f"two are called {name!r}; give each its own name")
        return sources

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return env_settings, init_settings


def labels_match(wanted: Mapping[str, str], labels: Mapping[str, str]) -> bool:
    return all(key in labels and value in ("*", labels[key]) for key, value in wanted.items())


def load(file: Path | None = None, **overrides: object) -> Settings:
    """Overrides (a command's options) beat the environment, which beats the file."""
    file = file or (DEFAULT_FILE if DEFAULT_FILE.exists() else None)
    _refuse_misspelt_variables()
    try:
        settings = Settings(**(_read(file) if file else {}))
        for name, value in overrides.items():
            Settings.__pydantic_validator__.validate_assignment(settings, name, value)
    except ValidationError as error:
        faults = (e for e in error.errors() if e["type"] != "default_factory_not_called")
        raise CannotStart("; ".join(map(_describe, faults))) from None
    except SettingsError as error:
        raise CannotStart(f"{error}: a list or table in a BROKER_ variable is JSON") from None
    return settings


def _read(file: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise CannotStart(f"Can't read the settings in {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise CannotStart(f"{file} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise CannotStart(f"{file} is not valid TOML: {error}") from None
    # Checked here because `Settings` takes some names as options for itself.
    if unknown := sorted(table.keys() - Settings.model_fields.keys()):
        raise CannotStart(_UNKNOWN.format(unknown[0]))
    return table


def _refuse_misspelt_variables() -> None:
    # Clients and Kubernetes set BROKER_ variables of their own, so only near misses are refused.
    for variable in os.environ:
        name = variable.lower().removeprefix("broker_").partition("__")[0]
        if variable.startswith("BROKER_") and name not in Settings.model_fields:
            spellings = {known: known for known in Settings.model_fields}
            for section, field in Settings.model_fields.items():
                if isinstance(field.default, Section):
                    for key in type(field.default).model_fields:
                        spellings[f"{section}_{key}"] = f"{section}__{key}"
            for near in difflib.get_close_matches(name, spellings, n=1, cutoff=0.75):
                meant = f"BROKER_{spellings[near].upper()}"
                raise CannotStart(f"Unknown setting {variable}; did you mean {meant}?")


def _describe(error: ErrorDetails) -> str:
    path = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in error["loc"]).lstrip(".")
    if error["type"] == "extra_forbidden":
        return _UNKNOWN.format(path)
    if error["type"] == "string_pattern_mismatch":
        form = next(_FORMS[str(part)] for part in error["loc"] if part in _FORMS)
        return f"Setting {path.removesuffix('.[key]')} must be {form}"
    return f"Setting {path}: {error['msg'].removeprefix('Value error, ')}"
