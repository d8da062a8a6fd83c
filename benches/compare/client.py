"""Single HTTP/1.1 requests, on plain sockets so that every byte of a reply is counted."""

import http.client
import json
import re
import socket
import ssl
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from .processes import BenchError

HEADERS = (
    "User-Agent: Mozilla/5.0 (X11; Linux x86_64) bench/1.0",
    "Accept: */*",
    "Accept-Encoding: gzip, deflate, br",
)


@dataclass(frozen=True)
class Request:
    host: str
    path: str
    reply_size: int
    body: str = ""
    headers: tuple[str, ...] = HEADERS

    def encode(self) -> bytes:
        lines = [f"{'POST' if self.body else 'GET'} {self.path} HTTP/1.1", f"Host: {self.host}"]
        lines += self.headers
        if self.body:
            lines += ["Content-Type: text/plain", f"Content-Length: {len(self.body)}"]
        return "\r\n".join([*lines, "", self.body]).encode()


@dataclass(frozen=True)
class Reply:
    head: bytes
    body: bytes

    @staticmethod
    def parse(data: bytes) -> "Reply | None":
        """None while more is to come. Only errors lack a length, and they end with their head."""
        head, blank_line, body = data.partition(b"\r\n\r\n")
        length = re.search(rb"(?i)\ncontent-length: *(\d+)", head)
        if not blank_line or (length and len(body) < int(length[1])):
            return None
        return Reply(head + blank_line, body)

    def answers(self, request: Request) -> bool:
        return self.head.startswith(b"HTTP/1.1 200") and len(self.body) == request.reply_size

    def closes(self) -> bool:
        return b"\nconnection: close" in self.head.lower()


def connect(port: int, tls: ssl.SSLContext | None = None, host: str = "") -> socket.socket:
    connection = socket.create_connection(("127.0.0.1", port), timeout=10)
    if tls is None:
        return connection
    # Otherwise the request waits 40 ms for the end of the handshake to be acknowledged.
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return tls.wrap_socket(connection, server_hostname=host)


def exchange(connection: socket.socket, request: Request) -> Reply:
    connection.sendall(request.encode())
    data = b""
    while (reply := Reply.parse(data)) is None:
        if not (more := connection.recv(1 << 17)):
            raise ConnectionError("closed before the end of the reply")
        data += more
    return reply


def trusting(certificates: Path, protocol: str = "http/1.1") -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=certificates / "site.crt")
    context.set_alpn_protocols([protocol])
    return context


def fetch(port: int, request: Request, tls: ssl.SSLContext | None = None) -> Reply:
    with connect(port, tls, request.host) as connection:
        return exchange(connection, request)


def is_open(connection: socket.socket) -> bool:
    """Skips what has arrived, since an HTTP/2 server may send frames at any time."""
    connection.setblocking(False)
    try:
        while connection.recv(4096):
            pass
    except OSError as error:
        return isinstance(error, BlockingIOError | ssl.SSLWantReadError)
    return False


def call_api(port: int, method: str, path: str, value: object = None) -> bytes:
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        body = None if value is None else json.dumps(value).encode()
        connection.request(method, path, body, {"Content-Type": "application/json"})
        reply = connection.getresponse()
        if reply.status != 200:
            raise BenchError(f"{method} {path} gave {reply.status}: {reply.read()[:200]!r}")
        return reply.read()
