"""Load at full speed: wrk for HTTP/1.1, h2load for TLS and gRPC."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .client import Request, fetch
from .processes import BenchError, output_of, tool
from .sites import CIPHER

CONNECTIONS = 64
HTTP2_CONNECTIONS, STREAMS = 16, 10
BURST = 100
BURSTS_PER_SECOND = 5

# With no request() or response() function, wrk runs no Lua while it makes load.
WRK_SCRIPT = """
wrk.format = function() return %s end
done = function(summary)
  local e = summary.errors
  print("summary", summary.requests, summary.bytes, summary.duration,
    e.connect + e.read + e.write + e.timeout, e.status)
end
"""


@dataclass(frozen=True)
class Load:
    requests: int
    seconds: float
    failed: int


# Takes a proxy's port, the request, the seconds to run for, and a folder for its own files.
LoadTool = Callable[[int, Request, int, Path], Load]


def wrk(port: int, request: Request, seconds: int, folder: Path) -> Load:
    reply = fetch(port, request)
    if not reply.answers(request):
        raise BenchError(f"a wrong reply to {request.path}: {reply.head!r}")
    script = folder / "request.lua"
    script.write_text(WRK_SCRIPT % json.dumps(request.encode().decode()))
    command = [tool("wrk"), "-t1", f"-c{CONNECTIONS}", f"-d{seconds}s", f"-s{script}"]
    output = output_of([*command, f"http://127.0.0.1:{port}"], timeout=seconds + 60)
    return parse_wrk(output, len(reply.head) + len(reply.body))


def parse_wrk(output: str, reply_size: int) -> Load:
    """`reply_size` includes the head. Each connection may end in the middle of a reply."""
    requests, size, micros, broken, refused = numbers(r"summary" + r"\t(\d+)" * 5, output)
    wrong = wrong_sizes(size, requests, reply_size, unfinished=CONNECTIONS)
    return Load(requests, micros / 1e6, broken + max(refused, wrong))


def http2(port: int, request: Request, seconds: int, folder: Path) -> Load:
    options = [f"-c{HTTP2_CONNECTIONS}", f"-m{STREAMS}", f"-D{seconds}"]
    options += body_options(request, folder)
    return h2load(port, request, options, "h2", unfinished=HTTP2_CONNECTIONS * STREAMS)


def grpc(port: int, request: Request, seconds: int, folder: Path) -> Load:
    """h2load ignores trailers, so nghttp looks at one call first.

    Under load, a failed call has status 200 too, but shows by its missing message.
    """
    command = [tool("nghttp"), "--verbose", "--timeout=10", *body_options(request, folder)]
    command += [f"-H{header}" for header in [f":authority: {request.host}", *request.headers]]
    output = output_of([*command, f"https://127.0.0.1:{port}{request.path}"])
    if not is_echoed(output, request.body):
        raise BenchError(f"a wrong reply to {request.path}: {output[-600:]!r}")
    return http2(port, request, seconds, folder)


def is_echoed(nghttp_output: str, message: str) -> bool:
    """Whether a call got status 200, then the message, then a trailer that says it succeeded."""
    head, _, trailers = nghttp_output.partition(message)
    return ") :status: 200\n" in head and ") grpc-status: 0\n" in trailers


def body_options(request: Request, folder: Path) -> list[str]:
    if not request.body:
        return []
    (folder / "body").write_text(request.body)
    return [f"--data={folder / 'body'}"]


def handshakes(port: int, request: Request, seconds: int, _folder: Path) -> Load:
    """A client of h2load or wrk resumes its session when it reconnects, so each connects once."""
    options = ["--h1", f"-c{BURST}", f"-n{BURST}", "-HConnection: close"]
    bursts = [
        h2load(port, request, options, "http/1.1", unfinished=0)
        for _ in range(BURSTS_PER_SECOND * seconds)
    ]
    return Load(
        sum(burst.requests for burst in bursts),
        sum(burst.seconds for burst in bursts),
        sum(burst.failed for burst in bursts),
    )


def h2load(port: int, request: Request, options: list[str], protocol: str, unfinished: int) -> Load:
    command = [tool("h2load"), *options, f"--tls13-ciphers={CIPHER}", "--groups=X25519"]
    command += [f"-H{header}" for header in request.headers]
    command += [f"--connect-to=127.0.0.1:{port}", f"https://{request.host}{request.path}"]
    output = output_of(command, timeout=600)
    for wanted in ["TLSv1.3", CIPHER, "Key: X25519", f"Application protocol: {protocol}"]:
        if wanted not in output:
            raise BenchError(f"h2load did not negotiate {wanted}: {output}")
    return parse_h2load(output, request.reply_size, unfinished)


def parse_h2load(output: str, body_size: int, unfinished: int) -> Load:
    succeeded, failed = numbers(r"(\d+) succeeded, (\d+) failed", output)
    (redirected,) = numbers(r"(\d+) 3xx", output)
    (size,) = numbers(r"\((\d+)\) data", output)
    time = find(r"finished in ([\d.]+)(s|ms|us),", output)
    seconds = float(time[1]) * {"s": 1, "ms": 1e-3, "us": 1e-6}[time[2]]
    wrong = wrong_sizes(size, succeeded, body_size, unfinished)
    return Load(succeeded, seconds, max(failed + redirected, wrong))


def wrong_sizes(total: int, replies: int, size: int, unfinished: int) -> int:
    """The fewest replies that must have been wrong for `total` bytes to have arrived."""
    missing, extra = replies * size - total, total - (replies + unfinished) * size
    return math.ceil(max(missing, extra, 0) / size)


def numbers(pattern: str, output: str) -> list[int]:
    return [int(group) for group in find(pattern, output).groups()]


def find(pattern: str, output: str) -> re.Match[str]:
    found = re.search(pattern, output)
    if found is None:
        raise BenchError(f"a load tool's output lacks /{pattern}/: {output}")
    return found
