"""A receiver that misbehaves costs bounded time and memory, and is described in plain words."""

import ssl
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from broker.hooks import sender
from tests.hooks.endpoints import Hook
from tests.support.receiver import answer, emit, hang, stream

OK = b"HTTP/1.1 200 OK\r\n"
ENDLESS = OK + b"content-length: 1000000000000\r\n\r\n"
MIB = b"x" * 2**20


def test_an_answer_that_never_ends_times_out(broker, start_receiver, monkeypatch):
    monkeypatch.setattr(sender, "TIMEOUT_SECONDS", 0.5)
    dripping = stream(OK + b"x-slow: ", b"x", 0.02)
    stalling = stream(b"", b"HTTP/1.1 102 Processing\r\n\r\n", 0.02)
    hooks = [Hook(broker, start_receiver(reply).url) for reply in (hang, dripping, stalling)]
    emit(broker)
    for hook in hooks:
        hook.until(lag=0)
        assert "No answer within 0.5 s" in hook.attempts()[-1]["error"]


def test_a_2xx_counts_whatever_its_body(broker, start_receiver):
    bodies = [
        stream(ENDLESS, MIB),
        stream(ENDLESS, b"x", 0.02),
        stream(ENDLESS),
        stream(OK + b"content-encoding: gzip\r\ncontent-length: 5\r\n\r\nplain"),
    ]
    receiver = start_receiver(*bodies)
    hook = Hook(broker, receiver.url)
    for _ in bodies:
        assert hook.do("test")["ok"]
    assert receiver.streamed < 32 * len(MIB)  # the kernel's buffers take a few


def test_a_broken_answer_fails_and_is_not_quoted(broker, start_receiver):
    broken = [stream(OK + b"x-huge: ", MIB), stream(b"hunter2 \x1b[2J\r\n\r\n"), stream(b"")]
    receiver = start_receiver(*broken)
    hook = Hook(broker, receiver.url)
    for _ in broken:
        assert hook.do("test")["error"] == "The receiver hung up, or its answer was not HTTP."
    assert receiver.streamed < 32 * len(MIB)


def test_an_unreadable_retry_after_is_ignored(broker, start_receiver):
    values = ["soon", "-5", "nan", "²", "Mon, 99 Jan 99999999999 00:00:00 GMT"]
    hook = Hook(broker, start_receiver(*(answer(503, retry_after=v) for v in values)).url)
    assert [hook.do("test")["status"] for _ in values] == [503] * len(values)


def test_a_redirect_is_not_followed(broker, start_receiver):
    elsewhere = start_receiver()
    hook = Hook(broker, start_receiver(answer(307, location=elsewhere.url)).url)
    assert "Redirects are not followed" in hook.do("test")["error"]
    assert elsewhere.connections == []


def test_a_certificate_must_be_trusted_and_name_the_host(
    broker, start_receiver, tmp_path, monkeypatch
):
    pem = tmp_path / "localhost.pem"
    pem.write_bytes(self_signed("localhost"))
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    serving.load_cert_chain(pem)
    receiver = start_receiver(tls=serving)
    by_name = Hook(broker, receiver.url.replace("127.0.0.1", "localhost"))
    assert "certificate is not trusted: self-signed" in by_name.do("test")["error"]

    monkeypatch.setenv("SSL_CERT_FILE", str(pem))
    monkeypatch.setattr(sender, "_tls", sender._tls.__wrapped__)  # as after a restart
    assert by_name.do("test")["ok"]
    assert "mismatch" in Hook(broker, receiver.url).do("test")["error"]
    assert len(receiver.deliveries) == 1


def self_signed(host):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name, day = x509.Name.from_rfc4514_string(f"CN={host}"), timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return certificate.public_bytes(pem) + private
