"""TLS by two settings, and whose word is taken for it behind a proxy."""

import ssl

import httpx
import pytest

from broker.errors import CannotStart


def as_windows_saves_it(file):
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")


def test_it_serves_https_and_nothing_else(start_broker, certify):
    files = certify()
    trust = ssl.create_default_context(cafile=files["tls_cert"])
    for file in files.values():
        as_windows_saves_it(file)
    broker = start_broker(**files)

    url = broker.url.replace("http:", "https:")
    with httpx.Client(base_url=url, verify=trust, trust_env=False) as https:
        assert https.get("/v1/keys", headers=broker.http.headers).json()["keys"] == []
        assert (
            "Secure" in https.post("/sign-in", data={"token": broker.token}).headers["set-cookie"]
        )
    with pytest.raises(httpx.TransportError):
        broker.http.get("/healthz")


def test_wrong_files_are_named_with_the_cause(start_broker, certify, tmp_path):
    cert, key = certify().values()
    for cause, files in {
        "only one is set": {"tls_cert": cert},
        "tls_key: can't read .*: No such file": {"tls_cert": cert, "tls_key": tmp_path / "none"},
        "tls_cert: can't read .*: Is a directory": {"tls_cert": tmp_path, "tls_key": key},
        "swapped": {"tls_cert": key, "tls_key": cert},
        "mismatch": {"tls_cert": cert, "tls_key": certify("other")["tls_key"]},
        "needs a passphrase": certify("locked", passphrase="sesame"),
    }.items():
        with pytest.raises(CannotStart, match=cause):
            start_broker(**files)


@pytest.mark.parametrize(
    ("proxies", "believed"), [([], False), (["10.0.0.0/8"], False), (["127.0.0.1"], True)]
)
def test_only_a_trusted_proxy_is_believed(start_broker, proxies, believed, monkeypatch):
    monkeypatch.setenv("FORWARDED_ALLOW_IPS", "*")
    broker = start_broker(trusted_proxies=proxies)
    forwarded = {"X-Forwarded-Proto": "https"}
    answer = broker.http.post("/sign-in", data={"token": broker.token}, headers=forwarded)
    assert ("Secure" in answer.headers["set-cookie"]) == believed
