"""One GET over HTTP/2, on a connection that the caller keeps open."""

import socket

from .client import Request

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, RST_STREAM, SETTINGS, GOAWAY = 0, 1, 3, 4, 7
END_STREAM, ACK, END_HEADERS = 1, 1, 4
# HPACK's static table has `:status: 200`, and every server here sends it as that one byte.
STATUS_200 = b"\x88"


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


def header_block(request: Request) -> bytes:
    """Each field is a literal that the server must add to its table, as with a browser."""
    fields = [":method: GET", ":scheme: https", f":authority: {request.host}"]
    fields += [f":path: {request.path}", *request.headers]
    block = b""
    for field in fields:
        name, _, value = field.encode().partition(b": ")
        # A length fits one byte up to 126, which is enough for the requests that are sent.
        block += bytes([0x40, len(name)]) + name.lower() + bytes([len(value)]) + value
    return block


def read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise ConnectionError("closed before the end of the reply")
        data += more
    return data


def is_answered(connection: socket.socket, request: Request) -> bool:
    """Starts HTTP/2 on a new connection, and says whether the request got the right reply."""
    headers = frame(HEADERS, END_STREAM | END_HEADERS, 1, header_block(request))
    connection.sendall(PREFACE + frame(SETTINGS, 0, 0) + headers)
    is_200, size = False, 0
    while True:
        head = read(connection, 9)
        kind, flags, payload = head[3], head[4], read(connection, int.from_bytes(head[:3]))
        if kind in (RST_STREAM, GOAWAY):
            return False
        if kind == SETTINGS and not flags & ACK:
            connection.sendall(frame(SETTINGS, ACK, 0))
        if kind == HEADERS:
            is_200 = payload.startswith(STATUS_200)
        if kind == DATA:
            size += len(payload)
        if kind in (HEADERS, DATA) and flags & END_STREAM:
            return is_200 and size == request.reply_size
