"""The workloads, and the paired rounds that they are measured in."""

import random
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from . import load, measures, paced
from .client import Request
from .processes import BenchError, Lab
from .proxies import KINDS, Proxy
from .results import Result, Sample
from .sites import LARGE, POST, SMALL, Site, make_certificates, services, start_backend

Round = Callable[[], Sample]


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

    def wrk_rounds(self, site: Site, request: Request) -> dict[str, Round]:
        rounds: dict[str, Round] = {}
        for name, proxy in self.start(site).items():
            make_load = partial(load.wrk, proxy.port, request, self.seconds, proxy.folder)
            rounds[name] = partial(measures.full_speed, proxy, make_load)
        return rounds


def plain(request: Request, trial: Trial) -> None:
    trial.alternate(trial.wrk_rounds(Site(trial.one_route), request))


def tls(tool: Callable[[int, Request, int], load.Load], trial: Trial) -> None:
    rounds: dict[str, Round] = {}
    for name, proxy in trial.start(Site(trial.one_route, make_certificates(trial.lab))).items():
        make_load = partial(tool, proxy.port, SMALL, trial.seconds)
        rounds[name] = partial(measures.full_speed, proxy, make_load)
    trial.alternate(rounds)


def routes(trial: Trial) -> None:
    many = trial.wrk_rounds(Site(services(trial.backend, count=1000, hosts=10)), SMALL)
    one = trial.wrk_rounds(Site(trial.one_route), SMALL)
    both = [name for name in many if name in one]
    trial.alternate({name: many[name] for name in both}, {name: one[name] for name in both})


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
    trial.each_alone(site, partial(measures.idle_connections, count=count))


def fleet(trial: Trial) -> None:
    site = Site(services(start_backend(trial.lab, instances=5), count=1000))
    trial.each_alone(site, measures.settled_memory)


@dataclass(frozen=True)
class Workload:
    title: str
    method: str
    run: Callable[[Trial], None]
    variants: tuple[str, ...] = ()


WRK = f"wrk, {load.CONNECTIONS} connections."
PACED = f"{paced.RATE:,} requests a second at random times, for 1 KiB over HTTP/1.1."
GENERAL = ("tagway-general",)

WORKLOADS = {
    "1k": Workload("1 KiB, HTTP/1.1", WRK, partial(plain, SMALL), (*GENERAL, "nginx-bare")),
    "64k": Workload("64 KiB, HTTP/1.1", WRK, partial(plain, LARGE), GENERAL),
    "post": Workload("POST of 1 KiB", f"{WRK} 1 KiB replies.", partial(plain, POST), GENERAL),
    "h2": Workload(
        "TLS with HTTP/2",
        f"h2load, 16 connections of 10 streams, 1 KiB. TLS 1.3, {load.CIPHER}, X25519, P-256.",
        partial(tls, load.http2),
        GENERAL,
    ),
    "handshake": Workload(
        "New TLS connections",
        f"h2load, {load.BURST} at a time, each a full handshake and an HTTP/1.1 request for 1 KiB.",
        partial(tls, load.handshakes),
    ),
    "routes": Workload(
        "10,000 routes",
        f"1,000 services of 10 hosts, against one route. {WRK} On both sides every request is for"
        " 1 KiB from the same host, which is in the middle of the table.",
        routes,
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
    "fleet": Workload(
        "1,000 services of 5 instances",
        "A fresh process, after one request to each service.",
        fleet,
    ),
}
