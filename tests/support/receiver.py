"""A webhook receiver on loopback, which can be down or answer as badly as real ones do."""

import json
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from standardwebhooks import Webhook

from broker.events.types import EventType
from tests.support.broker import PROJECT, eventually, free_port

LOOPBACK = {"allow_networks": ["127.0.0.1/32"]}


class Delivery(NamedTuple):
    path: str
    headers: dict[str, str]
    body: bytes
    at: float

    @property
    def revision(self):
        return json.loads(self.body)["revision"]

    def verify(self, secret):
        return Webhook(secret).verify(self.body, self.headers)


def answer(status, **headers):
    def reply(handler):
        handler.send_response(status)
        for name, value in {**headers, "content_length": 0}.items():
            handler.send_header(name.replace("_", "-"), str(value))
        handler.end_headers()

    return reply


def hang(handler):
    handler.rfile.read()


def stream(head, chunk=b"", pause=0.0):
    """Send `head`, and then `chunk` again and again until the broker hangs up."""

    def reply(handler):
        handler.close_connection = True
        handler.wfile.write(head)
        while chunk:
            handler.wfile.write(chunk)
            handler.server.receiver.streamed += len(chunk)
            time.sleep(pause)

    return reply


class Receiver:
    """Gives each of `replies` once, and `otherwise` from then on. Its port survives a stop."""

    def __init__(self, *replies, otherwise=None, tls=None):
        self.port = free_port()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}/hook"
        self.replies = deque(replies)
        self.otherwise = otherwise or answer(204)
        self.deliveries = []
        self.connections = []
        self.streamed = 0
        self._tls = tls
        self._server = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self._server = server = ThreadingHTTPServer(("127.0.0.1", self.port), _Handler)
        server.receiver = self
        if self._tls:
            server.socket = self._tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def stop(self):
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    @property
    def revisions(self):
        return [delivery.revision for delivery in self.deliveries]

    def await_deliveries(self, count):
        eventually(lambda: len(self.deliveries) >= count)
        return list(self.deliveries)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle(self):
        self.server.receiver.connections.append(self.connection)
        with suppress(OSError):
            super().handle()

    def do_POST(self):
        receiver, size = self.server.receiver, int(self.headers["content-length"] or 0)
        if len(body := self.rfile.read(size)) == size:  # else the broker died halfway
            reply = receiver.replies.popleft() if receiver.replies else receiver.otherwise
            headers = {name.lower(): value for name, value in self.headers.items()}
            receiver.deliveries.append(Delivery(self.path, headers, body, time.time()))
            reply(self)

    do_GET = do_POST  # noqa: N815

    def log_message(self, *_):
        pass


def emit(broker, count=1, kind=EventType.ATTRIBUTE_SET, project=PROJECT, source=None, **data):
    """Commit events by the broker's own write path, running or not. Gives their revisions."""
    with broker.open_database() as database, database.write() as tx:
        for _ in range(count):
            tx.emit(kind, {"project": project, "source": source or project, **data})
        return list(range(tx.revision - count + 1, tx.revision + 1))
