"""Load at a fixed rate, for latency.

Requests leave at random (Poisson) times, whether or not earlier ones have been answered, so clients
are not in lockstep and a stall counts for every request that meets it. None is sent twice.
"""

import random
import select
import socket
import struct
import time
from collections import deque
from dataclasses import dataclass, field

from .client import Reply, Request, connect, exchange

RATE = 2000
CONNECTIONS = 32
TIMEOUT_SECONDS = 5
# The kernel notes when a reply arrived, so this program's delay in reading it does not count.
SO_TIMESTAMPNS = 35


@dataclass
class Pending:
    sent_ns: int
    data: bytes = b""


@dataclass
class Outcome:
    latencies_ms: list[float] = field(default_factory=list)
    failed: int = 0
    # The ports of the instances that answered.
    instances: set[bytes] = field(default_factory=set)


class PacedClient:
    def __init__(self, port: int, request: Request) -> None:
        self.port, self.request, self.encoded = port, request, request.encode()
        self.outcome = Outcome()
        self.events = select.epoll()
        self.sockets: dict[int, socket.socket] = {}
        self.idle: deque[int] = deque()
        self.pending: dict[int, Pending] = {}
        for _ in range(CONNECTIONS):
            connection = connect(port)
            reply = exchange(connection, request)
            self.outcome.failed += not reply.answers(request)
            self.outcome.instances.add(reply.body[:5])
            self.idle.append(self.adopt(connection))

    def run(self, seconds: float) -> Outcome:
        gaps, due = random.Random(0), time.monotonic()
        for _ in range(round(RATE * seconds)):
            due += gaps.expovariate(RATE)
            self.receive(0)
            while (wait := due - time.monotonic()) > 0:
                self.receive(wait)
            self.send()
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while self.pending and (wait := deadline - time.monotonic()) > 0:
            self.receive(wait)
        for number in list(self.sockets):
            self.drop(number)
        self.events.close()
        return self.outcome

    def adopt(self, connection: socket.socket) -> int:
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        self.sockets[connection.fileno()] = connection
        self.events.register(connection, select.EPOLLIN)
        return connection.fileno()

    def drop(self, number: int) -> None:
        self.sockets.pop(number).close()
        if self.pending.pop(number, None):
            self.outcome.failed += 1
        elif number in self.idle:
            self.idle.remove(number)

    def send(self) -> None:
        pending = Pending(time.time_ns())
        try:
            number = self.idle.popleft() if self.idle else self.adopt(connect(self.port))
        except OSError:
            self.outcome.failed += 1
            return
        self.pending[number] = pending
        try:
            self.sockets[number].sendall(self.encoded)
        except OSError:
            self.drop(number)

    def receive(self, wait: float) -> None:
        # select() waits to the microsecond, where epoll rounds up to a millisecond.
        if wait > 0:
            select.select([self.events], [], [], wait)
        for number, _ in self.events.poll(0):
            self.read(number)

    def read(self, number: int) -> None:
        try:
            data, stamps, _, _ = self.sockets[number].recvmsg(1 << 14, socket.CMSG_SPACE(16))
        except OSError:
            data, stamps = b"", []
        pending = self.pending.get(number)
        if not data or pending is None:
            self.drop(number)
            return
        pending.data += data
        if (reply := Reply.parse(pending.data)) is None:
            return
        if not reply.answers(self.request):
            self.drop(number)
            return
        seconds, nanos = struct.unpack("ll", stamps[0][2]) if stamps else (0, time.time_ns())
        self.outcome.latencies_ms.append((seconds * 10**9 + nanos - pending.sent_ns) / 1e6)
        self.outcome.instances.add(reply.body[:5])
        del self.pending[number]
        if reply.closes():
            self.drop(number)
        else:
            self.idle.append(number)
