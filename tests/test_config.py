import pytest

from broker import config
from broker.errors import CannotStart

MINIMAL = '[[sources]]\nproject = "acme-prod"\nlabels = { salt = "minion" }\n'
MANY = '[[sources]]\nprojects = ["acme-prod", "example.com:lab"]\nlabels = { salt = "minion" }\n'


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8", **overrides):
        (tmp_path / "broker.toml").write_bytes(text.encode(encoding))
        return config.load(tmp_path / "broker.toml", **overrides)

    return load


def test_the_defaults_trust_no_key_and_listen_on_loopback(load):
    settings = load(MINIMAL)
    [source] = settings.sources
    assert (settings.host, source.name, source.service_accounts) == ("127.0.0.1", "acme-prod", ())


def test_a_file_as_people_save_it_gives_the_same_settings(load):
    clean = MINIMAL + 'service_accounts = ["minion@example.com"]\n'
    untidy = clean.replace('"acme-prod"', '" acme-prod "').replace("minion@e", " Minion@E")
    assert load("\ufeff" + untidy.replace("\n", "  \r\n")) == load(clean)
    with pytest.raises(CannotStart, match="save it as UTF-8"):
        load(clean, "utf-16")


def test_options_beat_the_environment_which_beats_the_file(load, monkeypatch):
    monkeypatch.setenv("BROKER_PORT", "2")
    monkeypatch.setenv("BROKER_COMPUTE__LIST_SECONDS", "7")
    monkeypatch.setenv("BROKER_URL", "for clients")
    monkeypatch.setenv("BROKER_TOKEN", "for clients")
    text = f"port = 1\n[compute]\ncalls_per_minute = 50\n{MINIMAL}"
    settings = load(text)
    assert (settings.port, settings.compute.list_seconds) == (2, 7)
    assert settings.compute.calls_per_minute == 50
    assert load(text, port=3).port == 3


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("prot = 1", "Unknown setting prot"),
        ("_env_prefix = 'X'", "Unknown setting _env_prefix"),
        ("port = 'http'", "Setting port"),
        ("port = ", "not valid TOML"),
        ("[compute]\nspeed = 5", "needs an http:// endpoint"),
        ("[[sources]]\nlabels = {a = 'b'}", r"sources\[0\]: give either project or projects$"),
        (MINIMAL + "projects = ['a']", "give either project or projects"),
        (MANY + "name = 'web'", "name needs {project}"),
        (MANY.replace("example.com:lab", "acme-prod"), "stands twice"),
        (MANY.replace("acme-prod", "acme-*"), r"sources\[0\].projects\[0\] must be project ids"),
        (MANY + MINIMAL + "name = 'x'\nminion = 1", r"Unknown setting sources\[1\].minion;"),
        (MINIMAL + "ignore_namespaces = ['guest*']", "would match none"),
        ("[[google.callers]]\nemail = 'a@b.c'\nscope = 'read'\nprojects = ['*']", "match none"),
        ("[[sources]]\nproject = 'p'\nlabels = {}", r"sources\[0\].labels"),
        ("[[sources]]\nproject = 'p'\nlabels = {Salt = 'x'}", "lower-case"),
        (MINIMAL + "service_account = []", r"Unknown setting sources\[0\].service_account"),
        (MINIMAL + "minion_id = '{name.__class__}'", "may only use"),
        (MINIMAL + "minion_id = '{zone}'", "all VMs would share it"),
        (MINIMAL + "minion_id = '../{name}'", "must start with"),
        (MINIMAL + MINIMAL, "two are called 'acme-prod'"),
        ("[google]\ncerts_url = 'http://example.com/'", "google.certs_url"),
    ],
)
def test_a_wrong_setting_is_named(load, text, words):
    with pytest.raises(CannotStart, match=words):
        load(text)


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("BROKER_DATABSE", "x", "did you mean BROKER_DATABASE"),
        ("BROKER_COMPUTE_ENDPOINT", "x", "did you mean BROKER_COMPUTE__ENDPOINT"),
        ("BROKER_COMPUTE__ENDPONT", "x", "Unknown setting compute.endpont"),
        ("BROKER_SOURCES", "acme-prod", "is JSON"),
    ],
)
def test_a_wrong_variable_is_named(load, monkeypatch, variable, value, words):
    monkeypatch.setenv(variable, value)
    with pytest.raises(CannotStart, match=words):
        load("")


def test_a_domain_scoped_project_is_written_as_dns_has_it():
    source = config.Source(project="example.com:lab", labels={"salt": "*"})
    assert source.name_minion("z", "web", "1") == "web.z.c.lab.example.com.internal"


def test_a_projects_number_is_refused_since_no_minion_has_it_in_its_id(load):
    with pytest.raises(CannotStart, match=r"sources\[0\].project: 123456789012 .* give its id"):
        load(MINIMAL.replace("acme-prod", "123456789012"))


def test_an_entry_with_several_projects_is_a_source_in_each(load):
    accounts = "service_accounts = ['minion@{project}.iam.gserviceaccount.com']\n"
    sources = load(f"{MANY}{accounts}name = 'web-{{project}}'\n{MANY}").sources
    assert [(s.name, s.project, *s.service_accounts) for s in sources] == [
        ("web-acme-prod", "acme-prod", "minion@acme-prod.iam.gserviceaccount.com"),
        (
            "web-example.com:lab",
            "example.com:lab",
            "minion@lab.example.com.iam.gserviceaccount.com",
        ),
        ("acme-prod", "acme-prod"),
        ("example.com:lab", "example.com:lab"),
    ]


@pytest.mark.parametrize(
    "account",
    [
        "*@acme-prod.iam.gserviceaccount.com",
        "minion@*.iam.gserviceaccount.com",
        "minion-?@acme-prod.iam.gserviceaccount.com",
        "minion@{projcet}.iam.gserviceaccount.com",
        "serviceAccount:minion@acme-prod.iam.gserviceaccount.com",
        "a@example.com,b@example.com",
        "minion@acme-prod",
        "{project}-compute@developer.gserviceaccount.com",
    ],
)
def test_a_service_account_that_no_vm_can_have_is_refused(load, account):
    with pytest.raises(CannotStart, match=r"sources\[0\].service_accounts"):
        load(f"{MINIMAL}service_accounts = ['{account}']")


@pytest.mark.parametrize(
    ("hostname", "minion_id"),
    [
        ("Web.Example.com", "web.example.com"),
        (None, "web.z.c.acme.internal"),
        ("db.z.c.another-project.internal", "web.z.c.acme.internal"),
        ("../master.pem", "web.z.c.acme.internal"),
        ("*.example.com", "web.z.c.acme.internal"),
        ("web.example.com\n", "web.z.c.acme.internal"),
        ("a." * 127, "web.z.c.acme.internal"),
    ],
)
def test_only_a_safe_hostname_becomes_a_minion_id(hostname, minion_id):
    source = config.Source(project="acme", labels={"salt": "*"}, minion_id="{hostname}")
    assert source.name_minion("z", "web", "1", hostname) == minion_id
