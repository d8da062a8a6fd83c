"""What a proxy is set up to serve: services, their hosts, and the backend behind them."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

from .client import Request, fetch
from .processes import Lab, output_of, tool

HOST = "r0.svc-0000.test"
SMALL = Request(HOST, "/small", reply_size=1024)
LARGE = Request(HOST, "/large", reply_size=64 * 1024)
POST = Request(HOST, "/small", reply_size=1024, body="p" * 1024)


@dataclass(frozen=True)
class Service:
    name: str
    hosts: list[str]
    ports: list[int]


@dataclass(frozen=True)
class Site:
    services: list[Service]
    # A folder with site.crt, site.key, and both in site.pem. With it, the listener speaks TLS.
    certificates: Path | None = None
    # How many clients the proxies that need to be told must have room for.
    clients: int = 2000


def services(ports: list[int], count: int = 1, hosts: int = 1) -> list[Service]:
    """The service that has HOST comes in the middle, so that a linear search does average work."""
    names = [f"svc-{(number + count // 2) % count:04}" for number in range(count)]
    return [Service(name, [f"r{n}.{name}.test" for n in range(hosts)], ports) for name in names]


def make_certificates(lab: Lab) -> Path:
    folder = lab.folder()
    certificate, key = folder / "site.crt", folder / "site.key"
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30"
    options += f" -subj /CN={HOST} -addext subjectAltName=DNS:{HOST}"
    output_of([tool("openssl"), *options.split(), "-out", str(certificate), "-keyout", str(key)])
    (folder / "site.pem").write_text(certificate.read_text() + key.read_text())
    return folder


def nginx_command(folder: Path) -> list[str]:
    return [tool("nginx"), "-p", str(folder), "-c", "nginx.conf", "-e", "stderr"]


def nginx_config(connections: int, http: str) -> str:
    """The settings that nginx has both as the backend and as a proxy."""
    kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    return f"""
        {"user root;" if os.geteuid() == 0 else ""}
        daemon off;
        pid nginx.pid;
        error_log stderr error;
        worker_processes 1;
        events {{ worker_connections {connections}; }}
        http {{
            {" ".join(f"{kind}_temp_path temp;" for kind in kinds)}
            access_log off;
            keepalive_requests 1000000000;
            keepalive_timeout 300s;
            {http}
        }}
    """


def start_backend(lab: Lab, instances: int) -> list[int]:
    """One nginx with a port for each instance. A small reply begins with the port that gave it."""
    folder, ports = lab.folder(), [lab.port() for _ in range(instances)]
    (folder / "large").write_text("x" * LARGE.reply_size)
    servers = "".join(
        f"""server {{
            listen 127.0.0.1:{port} backlog=4096;
            location = /small {{ return 200 "{str(port).ljust(SMALL.reply_size, "x")}"; }}
            location = /large {{ root {folder}; }}
        }}"""
        for port in ports
    )
    http = f"sendfile on; tcp_nopush on; open_file_cache max=8; etag off; {servers}"
    (folder / "nginx.conf").write_text(nginx_config(16384, http))
    process = lab.start(nginx_command(folder), folder, lab.machine.load_core, {})
    process.wait_until(lambda: fetch(ports[0], SMALL).answers(SMALL), time.monotonic() + 30)
    return ports
