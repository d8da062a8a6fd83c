"""One round of each kind, on one proxy."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

from . import dns, http2
from .client import connect, exchange, is_open, trusting
from .load import Load
from .paced import PacedClient
from .proxies import Proxy
from .results import Sample
from .samples import SMALL
from .sites import Service
from .stats import divide, quantile

CHANGES_PER_SECOND = 100
SETTLE_SECONDS = 2
# Files that a proxy may open meanwhile for other work, such as watching Consul.
OTHER_FILES = 10


def full_speed(proxy: Proxy, make_load: Callable[[], Load]) -> Sample:
    before = proxy.process.cpu_seconds()
    load = make_load()
    cpu = proxy.process.cpu_seconds() - before
    return {
        "requests": load.requests,
        "failed": load.failed,
        "cpu_us": divide(cpu * 1e6, load.requests),
        "per_second": load.requests / load.seconds,
        "busy_percent": 100 * cpu / load.seconds,
        **proxy.process.memory(),
    }


def short_flows(proxy: Proxy) -> Sample:
    """Ending a flow is part of its cost, so the round lasts until their sockets are closed."""

    def make_load() -> Load:
        files = proxy.process.open_files() + OTHER_FILES
        load = dns.from_new_ports(proxy.port)
        time.sleep(dns.FLOW_SECONDS)
        proxy.process.wait_until(lambda: proxy.process.open_files() <= files, time.monotonic() + 30)
        return load

    return full_speed(proxy, make_load)


def fixed_rate(proxy: Proxy, seconds: int, meanwhile: Callable[[], Sample] = dict) -> Sample:
    client = PacedClient(proxy.port, SMALL)
    before = proxy.process.cpu_seconds()
    with ThreadPoolExecutor() as threads:
        other_work = threads.submit(meanwhile)
        outcome = client.run(seconds)
    cpu = proxy.process.cpu_seconds() - before
    return {
        "requests": len(outcome.latencies_ms),
        "failed": outcome.failed,
        "cpu_us": divide(cpu * 1e6, len(outcome.latencies_ms)),
        "p50_ms": quantile(outcome.latencies_ms, 0.5),
        "p99_ms": quantile(outcome.latencies_ms, 0.99),
        "changes_seen": (len(outcome.instances) - 1) / seconds,
        **other_work.result(),
    }


def during_changes(
    proxy: Proxy, seconds: int, change: Callable[[Service], None], ports: list[int]
) -> Sample:
    """Moves the service's one instance to each port in turn, for as long as the round lasts."""

    def make_changes() -> Sample:
        start, made = time.monotonic(), 0
        while made < len(ports) and time.monotonic() < start + seconds:
            change(replace(proxy.site.services[0], ports=[ports[made]]))
            made += 1
            time.sleep(max(0, start + made / CHANGES_PER_SECOND - time.monotonic()))
        return {"changes_made": made / seconds}

    sample = fixed_rate(proxy, seconds, make_changes)
    change(proxy.site.services[0])
    wait_until_idle(proxy)
    return sample


def wait_until_idle(proxy: Proxy) -> None:
    """Work that a proxy has put off must not fall into the next round, which may be another's."""
    for _ in range(50):
        before = proxy.process.cpu_seconds()
        time.sleep(0.11)
        if proxy.process.cpu_seconds() - before < 0.001:
            return


def idle_connections(proxy: Proxy, count: int, protocol: str) -> Sample:
    """`protocol` is a name from ALPN."""
    certificates = proxy.site.certificates
    tls = trusting(certificates, protocol) if certificates else None
    before = proxy.process.memory()
    with ExitStack() as cleanup:
        answered = []
        for _ in range(count):
            connection = cleanup.enter_context(connect(proxy.port, tls, SMALL.host))
            if protocol == "h2":
                is_right = http2.is_answered(connection, SMALL)
            else:
                is_right = exchange(connection, SMALL).answers(SMALL)
            if is_right:
                answered.append(connection)
        after = settled_memory(proxy)
        held = sum(is_open(connection) for connection in answered)
    each = divide((after["rss_mib"] - before["rss_mib"]) * 1024, held)
    return {**after, "connections": held, "failed": count - held, "kib_each": each}


def settled_memory(proxy: Proxy) -> Sample:
    time.sleep(SETTLE_SECONDS)
    return proxy.process.memory()
