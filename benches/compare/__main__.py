"""Measures tagway beside nginx, HAProxy, Traefik and Caddy."""

import argparse
import json
import math
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Collection
from dataclasses import asdict
from functools import partial
from pathlib import Path

from . import chart, report
from .processes import ROOT, BenchError, Lab, Machine, output_of, tool
from .proxies import KINDS
from .results import Result
from .workloads import WORKLOADS, Trial

FORMAT_VERSION = 1
VERSION_OPTIONS = {
    "tagway": "--version",
    "nginx": "-v",
    "haproxy": "-v",
    "traefik": "version",
    "caddy": "version",
    "consul": "version",
    "wrk": "-v",
    "h2load": "--version",
    "dnsperf": "-h",
    "knotd": "--version",
    "openssl": "version",
}


def names(known: Collection[str], text: str) -> list[str]:
    chosen = [name.strip().lower() for name in text.split(",")]
    for name in chosen:
        if name not in known:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
    return chosen


def positive(text: str) -> int:
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python3 -m benches.compare", description=__doc__)
    add = parser.add_argument
    release, out = ROOT / "target/release/tagway", ROOT / "target/bench"
    add("--tagway", type=Path, default=release, metavar="BIN", help="default: the release build")
    for option, known in [("--proxies", list(KINDS)), ("--workloads", list(WORKLOADS))]:
        about = f"default: {', '.join(known)}"
        add(option, type=partial(names, known), default=known, metavar="A,B", help=about)
    add("--rounds", type=positive, default=15, metavar="N", help="default: 15")
    add("--seconds", type=positive, default=1, metavar="S", help="a round's length; default: 1")
    add("--out", type=Path, default=out, metavar="DIR", help="default: target/bench")
    return parser.parse_args()


def program(name: str, options: argparse.Namespace) -> str:
    kind = name.partition("-")[0]
    if kind != "tagway":
        return tool(kind)
    if not options.tagway.is_file():
        raise BenchError(f"{options.tagway} is missing: run cargo build --release")
    return str(options.tagway.resolve())


def describe_setup(options: argparse.Namespace) -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    setup = {
        "Processor": model[1] if model else os.uname().machine,
        "Linux": os.uname().release.partition("-")[0],
        "Rounds": f"{options.rounds} of {options.seconds} s, after one to warm up",
    }
    proxies = {name.partition("-")[0] for name in options.proxies} | {"nginx"}
    for name, option in VERSION_OPTIONS.items():
        if name in proxies or name not in KINDS:
            output = output_of([program(name, options), option], check=False)
            version = re.search(r"\d+\.\d+\.\d+", output)
            setup[name] = version[0] if version else output.partition("\n")[0]
    return setup


def save(out: Path, results: dict[str, Result], setup: dict[str, str]) -> None:
    workloads = {name: asdict(result) for name, result in results.items()}
    raw = json.dumps({"format": FORMAT_VERSION, "setup": setup, "workloads": workloads}, indent=1)
    out.mkdir(parents=True, exist_ok=True)
    # JSON has no NaN.
    (out / "results.json").write_text(raw.replace(f": {json.dumps(math.nan)}", ": null") + "\n")
    (out / "report.md").write_text(report.markdown(results, setup))
    if image := chart.svg(results):
        (out / "cpu.svg").write_text(image)
    else:
        (out / "cpu.svg").unlink(missing_ok=True)


def compare(options: argparse.Namespace) -> None:
    machine = Machine.claim()
    setup = describe_setup(options)
    results: dict[str, Result] = {}
    for name in options.workloads:
        workload, start = WORKLOADS[name], time.monotonic()
        proxies = [proxy for proxy in options.proxies if proxy in workload.proxies]
        if not proxies:
            continue
        print(f"{workload.title}:", end="", file=sys.stderr, flush=True)
        programs = {proxy: program(proxy, options) for proxy in proxies}
        with Lab.open(machine) as lab:
            trial = Trial(lab, programs, options.rounds, options.seconds)
            workload.run(trial)
        print(f" ({time.monotonic() - start:.0f} s)", file=sys.stderr)
        results[name] = trial.result
        save(options.out, results, setup)
    print(f"\n{report.markdown(results, setup)}\nSaved in {options.out}")


def main() -> None:
    # As an exception, a signal unwinds the blocks that stop the processes.
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    try:
        compare(parse_options())
    except (BenchError, OSError, subprocess.TimeoutExpired) as error:
        sys.exit(f"\nerror: {error}")
    except KeyboardInterrupt:
        sys.exit("\ninterrupted")


if __name__ == "__main__":
    main()
