"""DNS over UDP: Knot as the instance, and the load on it."""

import select
import socket
import struct
import time
from contextlib import ExitStack
from pathlib import Path
from textwrap import dedent

from .load import Load, find, numbers
from .processes import BenchError, Lab, output_of, tool

ZONE, NAME, ADDRESS = "bench.test", "www.bench.test", "192.0.2.1"
OUTSTANDING = 64
# The queries of a round, however long rounds are, since each holds a file in the proxy.
NEW_PORTS = 2000
# How long every proxy keeps an idle flow.
FLOW_SECONDS = 1
# A query that has had no reply for this long is lost.
LOST_SECONDS = 1

LABELS = b"".join(bytes([len(label)]) + label.encode() for label in [*NAME.split("."), ""])
# A head with an id and one question, which is for NAME's A record.
QUERY = struct.pack("!6H", 1, 0, 1, 0, 0, 0) + LABELS + struct.pack("!2H", 1, 1)
# The reply repeats the query, and adds one record whose name is a pointer.
REPLY_SIZE = len(QUERY) + 16


def start_knot(lab: Lab) -> int:
    """Gives the port."""
    folder, port = lab.folder(), lab.port()
    records = ["@ SOA ns hostmaster 1 60 60 600 60", "@ NS ns", "ns A 127.0.0.1"]
    records += [f"{NAME}. A {ADDRESS}"]
    (folder / f"{ZONE}.zone").write_text("\n".join(["$TTL 60", *records, ""]))
    config = f"""
        server:
          rundir: "{folder}"
          listen: 127.0.0.1@{port}
          udp-workers: 1
          tcp-workers: 1
          background-workers: 1
        database:
          storage: "{folder}"
        zone:
          - domain: {ZONE}
            storage: "{folder}"
    """
    (folder / "knot.conf").write_text(dedent(config))
    command = [tool("knotd"), "--config", str(folder / "knot.conf")]
    process = lab.start(command, folder, [lab.machine.load_core], {})
    process.wait_until(lambda: resolves(port), time.monotonic() + 30)
    return port


def ask(port: int) -> socket.socket:
    """Sends the query from a new port."""
    client = socket.socket(type=socket.SOCK_DGRAM)
    client.connect(("127.0.0.1", port))
    client.send(QUERY)
    return client


def is_answer(reply: bytes) -> bool:
    return len(reply) == REPLY_SIZE and reply.endswith(socket.inet_aton(ADDRESS))


def resolves(port: int) -> bool:
    with ask(port) as client:
        client.settimeout(LOST_SECONDS)
        return is_answer(client.recv(512))


def dnsperf(port: int, seconds: int, folder: Path) -> Load:
    queries = folder / "queries"
    queries.write_text(f"{NAME} A\n")
    command = [tool("dnsperf"), "-s127.0.0.1", f"-p{port}", f"-d{queries}", f"-l{seconds}"]
    command += [f"-c{OUTSTANDING}", f"-q{OUTSTANDING}", f"-t{LOST_SECONDS}"]
    return parse_dnsperf(output_of(command, timeout=seconds + 60))


def parse_dnsperf(output: str) -> Load:
    (sent,) = numbers(r"Queries sent: +(\d+)", output)
    (answered,) = numbers(r"NOERROR (\d+)", output) if "NOERROR" in output else [0]
    (size,) = numbers(r"Average packet size: .* response (\d+)", output)
    if answered == sent and size != REPLY_SIZE:
        raise BenchError(f"replies had {size} bytes on average, and not {REPLY_SIZE}")
    return Load(answered, float(find(r"Run time \(s\): +([\d.]+)", output)[1]), sent - answered)


def from_new_ports(port: int) -> Load:
    """dnsperf keeps its ports. Here each stays open to the end, so that none is used twice."""
    sent, answered = 0, 0
    waiting: dict[int, socket.socket] = {}
    start = time.monotonic()
    with ExitStack() as cleanup, select.epoll() as replies:
        while sent < NEW_PORTS or waiting:
            while sent < NEW_PORTS and len(waiting) < OUTSTANDING:
                client = cleanup.enter_context(ask(port))
                waiting[client.fileno()] = client
                replies.register(client, select.EPOLLIN | select.EPOLLONESHOT)
                sent += 1
            ready = replies.poll(LOST_SECONDS)
            if not ready:
                break
            answered += sum(is_answer(waiting.pop(file).recv(512)) for file, _ in ready)
        elapsed = time.monotonic() - start
    return Load(answered, elapsed, NEW_PORTS - answered)
