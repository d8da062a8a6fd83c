"""Sends HTTP/3 requests with aioquic, one after another, and prints what came of them as JSON.

Like many simple clients, it takes no notice of a GOAWAY.
"""

import argparse
import json
import select
import socket
import ssl
import time
from collections.abc import Iterator
from typing import Any

from aioquic.h3.connection import H3_ALPN, H3Connection
from aioquic.h3.events import DataReceived, HeadersReceived
from aioquic.quic.configuration import QuicConfiguration
from aioquic.quic.connection import QuicConnection
from aioquic.quic.events import ConnectionTerminated, HandshakeCompleted, QuicEvent, StreamReset
from aioquic.tls import SessionTicket

# The bits of a packet's first byte that give its form and type, and their value for a Retry.
TYPE_MASK, RETRY = 0xB0, 0xB0


class Connection:
    """One QUIC connection, on a socket of its own."""

    def __init__(self, args: argparse.Namespace, host: str, ticket: SessionTicket | None = None):
        config = QuicConfiguration(
            alpn_protocols=H3_ALPN,
            server_name=host,
            verify_mode=ssl.CERT_NONE,
            idle_timeout=args.idle_timeout,
            session_ticket=ticket,
        )
        if args.cert:
            config.load_cert_chain(args.cert)
        self.host, self.address = host, ("127.0.0.1", args.port)
        self.tickets: list[SessionTicket] = []
        self.quic = QuicConnection(configuration=config, session_ticket_handler=self.tickets.append)
        self.socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self.socket.bind(("127.0.0.1", 0))
        self.report: dict[str, Any] = {"replies": [], "retried": False}
        self.quic.connect(self.address, time.monotonic())
        self.http = H3Connection(self.quic)

    def transmit(self) -> None:
        for datagram, address in self.quic.datagrams_to_send(time.monotonic()):
            self.socket.sendto(datagram, address)

    def events(self) -> Iterator[QuicEvent]:
        """Runs the connection, and yields its events until it has ended."""
        while "closed" not in self.report:
            if event := self.quic.next_event():
                if isinstance(event, ConnectionTerminated):
                    self.report["closed"] = f"{event.error_code:#x} {event.reason_phrase}"
                yield event
                continue
            self.transmit()
            wait = max(0, self.quic.get_timer() - time.monotonic())
            if select.select([self.socket], [], [], wait)[0]:
                datagram = self.socket.recv(65536)
                self.report["retried"] |= datagram[0] & TYPE_MASK == RETRY
                self.quic.receive_datagram(datagram, self.address, time.monotonic())
            else:
                self.quic.handle_timer(time.monotonic())

    def get(self, path: str) -> bool:
        """Adds the reply to the report, and returns whether it is complete."""
        stream = self.quic.get_next_available_stream_id()
        head = {":method": "GET", ":scheme": "https", ":authority": self.host, ":path": path}
        fields = [(name.encode(), value.encode()) for name, value in head.items()]
        # aioquic starts no request after a GOAWAY, unless it is made to forget that.
        self.http._received_goaway_id = None
        self.http.send_headers(stream, fields, end_stream=True)
        reply = {"body": ""}
        self.report["replies"].append(reply)
        for event in self.events():
            if isinstance(event, HandshakeCompleted):
                self.report["resumed"] = event.session_resumed
                self.report["early_data"] = event.early_data_accepted
            if isinstance(event, StreamReset) and event.stream_id == stream:
                reply["reset"] = f"{event.error_code:#x}"
                return False
            for part in self.http.handle_event(event):
                if isinstance(part, HeadersReceived):
                    reply.update((name.decode(), value.decode()) for name, value in part.headers)
                elif isinstance(part, DataReceived):
                    reply["body"] += part.data.decode()
                else:
                    continue
                if part.stream_ended:
                    return True
        return False

    def close(self) -> None:
        self.quic.close(0x100)
        self.transmit()


def get_ticket(args: argparse.Namespace) -> SessionTicket:
    """A ticket from the host in --resume, which is made to look valid for 0-RTT to this host."""
    first = Connection(args, args.resume)
    while not first.tickets and first.get("/"):
        pass
    first.close()
    ticket = first.tickets[0]
    assert not ticket.max_early_data_size, "the ticket allows 0-RTT"
    ticket.server_name, ticket.max_early_data_size = args.host, 0xFFFFFFFF
    return ticket


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    parser.add_argument("host")
    parser.add_argument("paths", nargs="+")
    parser.add_argument("--cert", help="a PEM file with the client's certificate and key")
    parser.add_argument("--idle-timeout", type=float, default=20)
    parser.add_argument("--repeat", type=int, default=1, help="stops at the first failure")
    parser.add_argument("--resume", metavar="HOST", help="offer a session from this host")
    parser.add_argument("--abandon", type=int, default=0, help="first leave handshakes unfinished")
    args = parser.parse_args()

    abandoned = [Connection(args, args.host) for _ in range(args.abandon)]
    for connection in abandoned:
        connection.transmit()
        select.select([connection.socket], [], [], args.idle_timeout)
    connection = Connection(args, args.host, get_ticket(args) if args.resume else None)
    for path in args.paths * args.repeat:
        if not connection.get(path):
            break
    connection.close()
    print(json.dumps(connection.report))


if __name__ == "__main__":
    main()
