"""The workloads, and the paired rounds that they are measured in."""

import random
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from . import dns, http3, load, measures, paced
from .backend import start_backend
from .client import Request
from .consul import Consul
from .processes import BenchError, Lab
from .proxies import KINDS, Proxy
from .results import Result, Sample
from .samples import BROWSER, CALL, LARGE, POST, SMALL, UPLOAD
from .sites import CIPHER, Service, Site, make_certificates, services

Round = Callable[[], Sample]

# Fewer than without TLS, since each takes a handshake and its memory is easier to see.
IDLE_TLS_CONNECTIONS = 2000


@dataclass
class Trial:
    """One workload's run, with fresh processes."""

    lab: Lab
    # By proxy, the path of its program.
    programs: dict[str, str]
    rounds: int
    seconds: int
    result: Result = field(default_factory=Result)

    def __post_init__(self) -> None:
        self.backend = start_backend(self.lab, instances=1)
        self.one_route = services(self.backend)

    def start(self, site: Site) -> dict[str, Proxy]:
        proxies = {}
        for name, program in self.programs.items():
            lab = self.lab.cleanup.enter_context(Lab.open(self.lab.machine))
            try:
                proxies[name] = KINDS[name](lab, site, name, program)
            except BenchError as error:
                lab.cleanup.close()
                self.result.leave_out(name, str(error))
        return proxies

    def alternate(self, rounds: dict[str, Round], controls: dict[str, Round] | None = None) -> None:
        """After a warm-up, every round has each proxy once, next to its control, in a new order."""
        turns = {name: [(run, self.result.rounds)] for name, run in rounds.items()}
        for name, run in (controls or {}).items():
            turns[name].append((run, self.result.controls))
        order = random.Random(0)
        for number in range(self.rounds + 1):
            print(f" {number or 'warm-up'}", end="", file=sys.stderr, flush=True)
            for name in order.sample(list(turns), len(turns)):
                try:
                    for run, samples in order.sample(turns[name], len(turns[name])):
                        sample = run()
                        if number > 0:
                            samples.setdefault(name, []).append(sample)
                except (BenchError, OSError) as error:
                    del turns[name]
                    self.result.leave_out(name, f"it broke down in round {number}: {error}")

    def each_alone(self, site: Site, measure: Callable[[Proxy], Sample]) -> None:
        for name, program in self.programs.items():
            print(f" {name}", end="", file=sys.stderr, flush=True)
            try:
                with Lab.open(self.lab.machine) as lab:
                    self.result.rounds[name] = [measure(KINDS[name](lab, site, name, program))]
            except (BenchError, OSError) as error:
                self.result.leave_out(name, str(error))

    def full_speed(self, site: Site, tool: load.LoadTool, request: Request) -> dict[str, Round]:
        rounds: dict[str, Round] = {}
        for name, proxy in self.start(site).items():
            make_load = partial(tool, proxy.port, request, self.seconds, proxy.folder)
            rounds[name] = partial(measures.full_speed, proxy, make_load)
        return rounds

    def against_itself(self, site: Site, control: Site | None = None) -> None:
        """Pairs each proxy on `site` with another process of it, on `control` or one route."""
        rounds = self.full_speed(site, load.wrk, SMALL)
        controls = self.full_speed(control or Site(self.one_route), load.wrk, SMALL)
        both = [name for name in rounds if name in controls]
        self.alternate({n: rounds[n] for n in both}, {n: controls[n] for n in both})


def plain(request: Request, trial: Trial) -> None:
    trial.alternate(trial.full_speed(Site(trial.one_route), load.wrk, request))


def tls(tool: load.LoadTool, trial: Trial) -> None:
    site = Site(trial.one_route, make_certificates(trial.lab))
    trial.alternate(trial.full_speed(site, tool, SMALL))


def over_http3(trial: Trial) -> None:
    service = replace(trial.one_route[0], hosts=[http3.HOST])
    site = Site([service], make_certificates(trial.lab, http3.HOST), http3=True)
    trial.alternate(trial.full_speed(site, http3.gtlsclient, replace(SMALL, host=http3.HOST)))


def dns_site(lab: Lab) -> Site:
    service = Service("dns", [dns.NAME], [dns.start_knot(lab)])
    return Site([service], clients=dns.NEW_PORTS, udp=True)


def udp(trial: Trial) -> None:
    rounds: dict[str, Round] = {}
    for name, proxy in trial.start(dns_site(trial.lab)).items():
        make_load = partial(dns.dnsperf, proxy.port, trial.seconds, proxy.folder)
        rounds[name] = partial(measures.full_speed, proxy, make_load)
    trial.alternate(rounds)


def udp_flows(trial: Trial) -> None:
    proxies = trial.start(dns_site(trial.lab)).items()
    trial.alternate({name: partial(measures.short_flows, proxy) for name, proxy in proxies})


def upstream_tls(trial: Trial) -> None:
    certificates = make_certificates(trial.lab)
    ports = start_backend(trial.lab, instances=1, certificates=certificates)
    site = Site(services(ports), instance_certificates=certificates)
    trial.alternate(trial.full_speed(site, load.wrk, SMALL))


def connect(trial: Trial) -> None:
    consul, certificates = Consul(trial.lab, connect=True), make_certificates(trial.lab)
    leaf = consul.save_leaf(trial.one_route[0].name, trial.lab.folder())
    tls_port, mesh_port = start_backend(trial.lab, 2, certificates, leaf=leaf)
    in_mesh = Site(services([mesh_port]), mesh_agent=consul.port)
    consul.register_native(in_mesh.services[0])
    trial.against_itself(in_mesh, Site(services([tls_port]), instance_certificates=certificates))


def grpc(trial: Trial) -> None:
    ports = start_backend(trial.lab, instances=1, http2=True)
    site = Site(services(ports), make_certificates(trial.lab), grpc=True)
    trial.alternate(trial.full_speed(site, load.grpc, CALL))


def routes(trial: Trial) -> None:
    trial.against_itself(Site(services(trial.backend, count=1000, hosts=10)))


def threads(trial: Trial) -> None:
    trial.against_itself(Site(trial.one_route, threads=2))


def latency(trial: Trial) -> None:
    proxies = trial.start(Site(trial.one_route)).items()
    trial.alternate({name: partial(measures.fixed_rate, p, trial.seconds) for name, p in proxies})


def changes(trial: Trial) -> None:
    ports = start_backend(trial.lab, instances=measures.CHANGES_PER_SECOND * trial.seconds)
    busy: dict[str, Round] = {}
    quiet: dict[str, Round] = {}
    for name, proxy in trial.start(Site(trial.one_route)).items():
        measure = partial(measures.during_changes, proxy, trial.seconds, ports=ports)
        busy[name] = partial(measure, proxy.change)
        quiet[name] = partial(measure, proxy.mimic_change)
    trial.alternate(busy, quiet)


def idle(trial: Trial) -> None:
    # tagway and HAProxy count two files for each client, and keep some back.
    count = min(10_000, (trial.lab.machine.files - 400) // 2)
    site = Site(trial.one_route, clients=count + 50)
    trial.each_alone(site, partial(measures.idle_connections, count=count, protocol="http/1.1"))


def idle_tls(protocol: str, trial: Trial) -> None:
    count = IDLE_TLS_CONNECTIONS
    site = Site(trial.one_route, make_certificates(trial.lab), clients=count + 50)
    trial.each_alone(site, partial(measures.idle_connections, count=count, protocol=protocol))


def fleet(trial: Trial) -> None:
    site = Site(services(start_backend(trial.lab, instances=5), count=1000))
    trial.each_alone(site, measures.settled_memory)


MAIN_PROXIES = tuple(name for name in KINDS if "-" not in name)
HTTP3_PROXIES = ("tagway", "nginx", "traefik", "caddy")
UDP_PROXIES = ("tagway", "nginx", "traefik")


@dataclass(frozen=True)
class Workload:
    title: str
    method: str
    run: Callable[[Trial], None]
    proxies: tuple[str, ...] = MAIN_PROXIES


WRK = f"wrk, {load.CONNECTIONS} connections."
PACED = f"{paced.RATE:,} requests a second at random times, for 1 KiB over HTTP/1.1."
H2LOAD = f"h2load, {load.HTTP2_CONNECTIONS} connections of {load.STREAMS} streams."
TLS = f"TLS 1.3, {CIPHER}, X25519, P-256."
DNS = (
    f"Knot answers a query of {len(dns.QUERY)} bytes with {dns.REPLY_SIZE}, and {dns.OUTSTANDING}"
    f" are outstanding. A query is lost if it has no good reply within {dns.LOST_SECONDS} s."
    f" Every proxy ends a flow that has been idle for {dns.FLOW_SECONDS} s."
)
IDLE_TLS = (
    f"A fresh process's growth in RSS with {IDLE_TLS_CONNECTIONS:,} TLS connections that have"
    " each made one request"
)

WORKLOADS = {
    "1k": Workload("1 KiB, HTTP/1.1", WRK, partial(plain, SMALL), (*MAIN_PROXIES, "nginx-bare")),
    "browser": Workload(
        "1 KiB with a browser's headers",
        f"{WRK} A request has the {len(BROWSER.headers)} headers of a Chrome navigation, with a"
        f" cookie, and is {len(BROWSER.encode())} bytes long.",
        partial(plain, BROWSER),
    ),
    "64k": Workload("64 KiB, HTTP/1.1", WRK, partial(plain, LARGE)),
    "post": Workload("POST of 1 KiB", f"{WRK} 1 KiB replies.", partial(plain, POST)),
    "upload": Workload(
        "Upload of 64 KiB",
        f"{WRK} The backend reads the whole body and checks its length, and then replies with"
        f" {UPLOAD.reply_size} bytes.",
        partial(plain, UPLOAD),
    ),
    "upstream-tls": Workload(
        "TLS to instances",
        f"{WRK} 1 KiB over plain HTTP/1.1 from clients, and over kept TLS connections to an"
        f" instance whose certificate is verified. {TLS}",
        upstream_tls,
    ),
    "connect": Workload(
        "Consul Connect",
        "tagway through the mesh, against tagway with plain TLS to the same nginx. On its port in"
        " the mesh, nginx is a native member: it holds a leaf from Consul, and requires tagway's."
        f" {WRK} 1 KiB over plain HTTP/1.1 from clients, and over kept connections to nginx. {TLS}",
        connect,
        ("tagway",),
    ),
    "h2": Workload("TLS with HTTP/2", f"{H2LOAD} 1 KiB. {TLS}", partial(tls, load.http2)),
    "http3": Workload(
        "HTTP/3",
        f"gtlsclient, {http3.CONNECTIONS} connections of {http3.STREAMS} streams. 1 KiB. {TLS}"
        f" A connection makes {http3.REQUESTS:,} requests for each second of a round, however long"
        " they take. One reply's status is checked before each round, and all bodies are counted.",
        over_http3,
        HTTP3_PROXIES,
    ),
    "grpc": Workload(
        "Unary gRPC calls",
        f"{H2LOAD} A message of 100 bytes each way, and a grpc-status trailer. HTTP/2 on both"
        " sides, with TLS from clients only. One call's trailer is checked before each round.",
        grpc,
    ),
    "handshake": Workload(
        "New TLS connections",
        f"h2load, {load.BURST} at a time, each a full handshake and an HTTP/1.1 request for 1 KiB.",
        partial(tls, load.handshakes),
    ),
    "udp": Workload(
        "DNS over UDP",
        f"dnsperf, from {dns.OUTSTANDING} ports that last for the round. {DNS}",
        udp,
        UDP_PROXIES,
    ),
    "udp-flows": Workload(
        "DNS over UDP, a new port for each query",
        f"A round is {dns.NEW_PORTS:,} queries, and lasts until their flows have ended. {DNS}",
        udp_flows,
        UDP_PROXIES,
    ),
    "routes": Workload(
        "10,000 routes",
        f"1,000 services of 10 hosts, against one route. {WRK} On both sides every request is for"
        " 1 KiB from the same host, which is in the middle of the table.",
        routes,
    ),
    "threads": Workload(
        "Two threads",
        f"tagway with two threads on both cores, against one thread on its own core. {WRK} 1 KiB."
        " The load and the backend share those cores, so this shows what a second thread costs,"
        " and not how far throughput grows with a free core.",
        threads,
        ("tagway",),
    ),
    "traces": Workload(
        "Traces",
        "tagway with tracing off, and with 1% and 100% of requests sampled. The backend reads the"
        f" exports and discards them. {WRK} 1 KiB.",
        partial(plain, SMALL),
        ("tagway", "tagway-traces-1", "tagway-traces-100"),
    ),
    "latency": Workload("Latency at a fixed rate", PACED, latency),
    "changes": Workload(
        "100 changes a second",
        f"{PACED} Each change moves the route's only instance to another port: tagway's through"
        " Consul, nginx's by reload, HAProxy's by its runtime API, Traefik's by its file provider,"
        " Caddy's by its admin API. A change is seen when a reply comes from its port."
        " In tagway's quiet rounds the same writes go to a Consul that it does not"
        " watch, to keep the load core as busy.",
        changes,
    ),
    "idle": Workload(
        "Idle connections",
        "A fresh process's growth in RSS with 10,000 connections, or as many as the file limit"
        " allows, that have each made one request. Neither the kernel's memory counts, nor the"
        " slots that nginx and HAProxy set up at start.",
        idle,
    ),
    "idle-tls": Workload(
        "Idle TLS connections", f"{IDLE_TLS} over HTTP/1.1.", partial(idle_tls, "http/1.1")
    ),
    "idle-h2": Workload(
        "Idle HTTP/2 connections", f"{IDLE_TLS} over HTTP/2.", partial(idle_tls, "h2")
    ),
    "fleet": Workload(
        "1,000 services of 5 instances",
        "A fresh process, after one request to each service.",
        fleet,
    ),
}
