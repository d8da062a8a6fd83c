"""The results as Markdown."""

from collections.abc import Callable, Iterable

from .proxies import KINDS
from .results import Result
from .stats import Spread
from .workloads import MAIN_PROXIES, WORKLOADS

Column = tuple[str, Callable[[Result, str], str]]

# The workloads in which all proxies run at full speed.
SATURATED = [
    "1k",
    "browser",
    "64k",
    "post",
    "upload",
    "upstream-tls",
    "h2",
    "grpc",
    "handshake",
    "routes",
]
CPU_WORKLOADS = [*SATURATED, "latency", "changes"]

# The most CPU per request that tagway may take, as a multiple of another proxy's.
NGINX_LIMITS = {"1k": 0.9, "browser": 0.9, "64k": 1, "upload": 1, "upstream-tls": 1, "h2": 1}
HAPROXY_LIMITS = {"1k": 1, "browser": 1, "64k": 1, "upload": 1, "upstream-tls": 1}

METHOD = """\
Each proxy has one thread on a core of its own, except where a section says otherwise.
Load, backend and Consul share another core.
Figures are medians over the rounds. Ratios are taken round by round, with their first and third
quartile in brackets. CPU is user and system time of all a proxy's processes, and memory is summed
over them. Where the proxy's core is well under 100% busy, the load core limits the throughput.
A failure is a socket error, a timeout, a status other than 2xx, or a reply of the wrong size."""


def show(value: Spread | None, digits: int = 2, quartiles: bool = True) -> str:
    if value is None:
        return "-"
    text = f"{value.median:,.{digits}f}"
    if quartiles and value.low != value.high:
        text += f" ({value.low:.{digits}f} to {value.high:.{digits}f})"
    return text


def median(title: str, measure: str, digits: int, control: bool = False) -> Column:
    return title, lambda result, name: show(result.typical(name, measure, control), digits, False)


def over(title: str, other: str, measure: str) -> Column:
    return title, lambda result, name: show(result.over(name, other, measure))


def over_control(title: str, measure: str) -> Column:
    return title, lambda result, name: show(result.over_control(name, measure))


def failures(title: str = "Failed", control: bool = False) -> Column:
    return title, lambda result, name: f"{result.failed(name, control):,}"


def columns(workload: str) -> list[Column]:
    cpu = median("CPU µs per request", "cpu_us", 1)
    p99 = median("p99 ms", "p99_ms", 2)
    memory = [median("RSS MiB", "rss_mib", 1), median("PSS MiB", "pss_mib", 1)]
    busy = median("Core busy %", "busy_percent", 0)
    saturated = [
        cpu,
        over("x nginx", "nginx", "cpu_us"),
        over("x HAProxy", "haproxy", "cpu_us"),
        over("x Traefik", "traefik", "cpu_us"),
        median("Requests/s", "per_second", 0),
        busy,
        *memory,
        failures(),
    ]
    per_query = [
        median("CPU µs per query", "cpu_us", 1),
        over("x nginx", "nginx", "cpu_us"),
        over("x Traefik", "traefik", "cpu_us"),
    ]
    match workload:
        case "http3":
            return [
                cpu,
                over("x nginx", "nginx", "cpu_us"),
                over("x Traefik", "traefik", "cpu_us"),
                over("x Caddy", "caddy", "cpu_us"),
                median("Requests/s", "per_second", 0),
                busy,
                *memory,
                failures(),
            ]
        case "udp":
            per_second = median("Queries/s", "per_second", 0)
            return [*per_query, per_second, busy, *memory, failures("Lost")]
        case "udp-flows":
            return [*per_query, failures("Lost")]
        case "routes":
            with_one = failures("Failed with 1 route", control=True)
            return [over_control("CPU x 1 route", "cpu_us"), *saturated, with_one]
        case "threads":
            return [
                cpu,
                median("With 1 thread", "cpu_us", 1, control=True),
                over_control("CPU x 1 thread", "cpu_us"),
                median("Requests/s", "per_second", 0),
                median("With 1 thread", "per_second", 0, control=True),
                over_control("Requests/s x 1 thread", "per_second"),
                failures(),
                failures("Failed with 1 thread", control=True),
            ]
        case "connect":
            return [
                cpu,
                median("With plain TLS", "cpu_us", 1, control=True),
                over_control("CPU x plain TLS", "cpu_us"),
                median("Requests/s", "per_second", 0),
                failures(),
                failures("Failed with plain TLS", control=True),
            ]
        case "traces":
            per_second = median("Requests/s", "per_second", 0)
            return [cpu, over("x tracing off", "tagway", "cpu_us"), per_second, *memory, failures()]
        case "latency":
            p50 = median("p50 ms", "p50_ms", 2)
            return [p50, p99, over("p99 x nginx", "nginx", "p99_ms"), cpu, failures()]
        case "changes":
            return [
                median("Changes made/s", "changes_made", 0),
                median("Changes seen/s", "changes_seen", 0),
                p99,
                median("Quiet p99 ms", "p99_ms", 2, control=True),
                over_control("p99 x quiet", "p99_ms"),
                cpu,
                failures(),
                failures("Failed when quiet", control=True),
            ]
        case "idle" | "idle-tls" | "idle-h2":
            each = median("KiB per connection", "kib_each", 1)
            return [each, median("Connections", "connections", 0), *memory, failures()]
        case "fleet":
            return memory
        case _:
            return saturated


def table(titles: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [titles, ["---"] * len(titles), *rows])


def section(workload: str, result: Result) -> str:
    titles, cells = zip(*columns(workload), strict=True)
    names = [name for name in KINDS if name in result.rounds]
    rows = ([name, *(cell(result, name) for cell in cells)] for name in names)
    parts = [f"## {WORKLOADS[workload].title}", WORKLOADS[workload].method]
    parts.append(table(["Proxy", *titles], rows))
    for name, reason in result.left_out.items():
        parts.append(f"{name} is left out: `{' '.join(reason.split())}`")
    return "\n\n".join(parts)


def cpu_summary(results: dict[str, Result]) -> str | None:
    """None if no CPU was measured beside nginx or HAProxy."""
    pairs = [(name, "nginx") for name in MAIN_PROXIES if name != "nginx"]
    pairs.insert(1, ("tagway", "haproxy"))
    rows = []
    for workload in CPU_WORKLOADS:
        result = results.get(workload, Result())
        ratios = [result.over(name, other, "cpu_us") for name, other in pairs]
        if any(ratios):
            nginx = show(result.typical("nginx", "cpu_us"), 1, quartiles=False)
            rows.append([WORKLOADS[workload].title, *map(show, ratios), nginx])
    titles = ["Workload", *(f"{name} x {other}" for name, other in pairs), "nginx's µs"]
    return table(titles, rows) if rows else None


def targets(results: dict[str, Result]) -> list[list[str]]:
    """A target whose workload or proxies did not run has no row."""
    rows = []

    def row(workload: str, what: str, value: Spread | None, limit: float, digits: int = 2) -> None:
        if value is not None:
            verdict = "met" if value.median <= limit else "**missed**"
            title = f"{WORKLOADS[workload].title}: {what}"
            rows.append([title, f"{limit:g}", show(value, digits), verdict])

    def of(workload: str) -> Result:
        return results.get(workload, Result())

    for workload, limit in NGINX_LIMITS.items():
        row(workload, "CPU x nginx", of(workload).over("tagway", "nginx", "cpu_us"), limit)
    for workload, limit in HAPROXY_LIMITS.items():
        row(workload, "CPU x HAProxy", of(workload).over("tagway", "haproxy", "cpu_us"), limit)
    for workload in CPU_WORKLOADS:
        row(workload, "CPU x Traefik", of(workload).over("tagway", "traefik", "cpu_us"), 0.5)
    row("http3", "CPU x Traefik", of("http3").over("tagway", "traefik", "cpu_us"), 1)
    row("http3", "CPU x Caddy", of("http3").over("tagway", "caddy", "cpu_us"), 1)
    row("idle", "KiB each", of("idle").typical("tagway", "kib_each"), 1.5)
    row("fleet", "RSS in MiB", of("fleet").typical("tagway", "rss_mib"), 64, digits=1)
    row("routes", "CPU x 1 route", of("routes").over_control("tagway", "cpu_us"), 1.05)
    if "tagway" in of("changes").rounds:
        failed = of("changes").failed("tagway")
        row("changes", "failed requests", Spread(failed, failed, failed), 0, digits=0)
    row("changes", "p99 x quiet", of("changes").over_control("tagway", "p99_ms"), 1.2)
    return rows


def markdown(results: dict[str, Result], setup: dict[str, str]) -> str:
    parts = ["# tagway beside other proxies", METHOD]
    if summary := cpu_summary(results):
        parts += ["## CPU per request", summary]
    if rows := targets(results):
        parts += ["## tagway's targets", table(["Measure", "At most", "Measured", "Verdict"], rows)]
    parts += [section(workload, result) for workload, result in results.items()]
    parts += ["## Setup", table(["Part", "Used"], (list(item) for item in setup.items()))]
    return "\n\n".join(parts) + "\n"
