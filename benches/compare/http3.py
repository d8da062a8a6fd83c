"""Load over HTTP/3, by gtlsclient, which is ngtcp2's example client."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .client import Request
from .load import Load, numbers, wrong_sizes
from .processes import BenchError, output_of, tool

# gtlsclient has this as the server's name whenever it is given an address, whatever --sni says.
HOST = "localhost"
CONNECTIONS = 4
# gtlsclient opens as many streams as the server allows, and Caddy and Traefik always allow 100.
STREAMS = 100
# gtlsclient has no time limit, so a connection makes this many for each second of a round.
REQUESTS = 2000


def gtlsclient(port: int, request: Request, seconds: int, folder: Path) -> Load:
    """Only the debug output has statuses, and it makes the client slower than a proxy.

    So it is read for one request first. Under load, a failure shows by its missing body.
    """
    command = [tool("gtlsclient"), "--exit-on-all-streams-close", "--timeout=10s"]
    command += ["127.0.0.1", str(port), f"https://{request.host}{request.path}"]
    check_first_reply(output_of([*command, "--no-quic-dump", "--no-http-dump"]), request.reply_size)

    # Each body is saved under the path's name, and the link sends them all down one pipe.
    download = folder / Path(request.path).name
    if not download.is_symlink():
        download.symlink_to("/dev/stdout")
    each = REQUESTS * seconds
    command += ["--quiet", f"--nstreams={each}", f"--download={folder}"]
    start = time.monotonic()
    with ThreadPoolExecutor(CONNECTIONS) as threads:
        sizes = list(threads.map(bytes_printed, [command] * CONNECTIONS))
    return count_replies(sizes, each, request.reply_size, time.monotonic() - start)


def bytes_printed(command: list[str]) -> int:
    return len(subprocess.run(command, capture_output=True, timeout=600).stdout)


def count_replies(sizes: list[int], each: int, body_size: int, seconds: float) -> Load:
    """`sizes` has the bytes of body that arrived on each connection, for `each` requests."""
    failed = sum(min(each, wrong_sizes(size, each, body_size, unfinished=0)) for size in sizes)
    return Load(each * len(sizes) - failed, seconds, failed)


def check_first_reply(output: str, body_size: int) -> None:
    for wanted in [
        "Negotiated ALPN is h3",
        "Negotiated cipher suite is AES-128-GCM",
        "[:status: 200]",
        f"[content-length: {body_size}]",
    ]:
        if wanted not in output:
            raise BenchError(f"gtlsclient did not report {wanted}: {output[-600:]}")
    (streams,) = numbers(r"remote transport_parameters initial_max_streams_bidi=(\d+)", output)
    if streams != STREAMS:
        raise BenchError(f"it allows {streams} streams at once, where {STREAMS} are compared")
