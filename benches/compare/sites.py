"""What a proxy is set up to serve: services, their hosts, and how it reaches their instances."""

from dataclasses import dataclass
from pathlib import Path

from .processes import Lab, output_of, tool
from .samples import HOST

CIPHER = "TLS_AES_128_GCM_SHA256"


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
    # A folder like `certificates`. With it, instances speak TLS, and are verified for HOST.
    instance_certificates: Path | None = None
    # The port of a Consul that has the services already, as native members of its mesh.
    mesh_agent: int | None = None
    # Whether instances speak gRPC, over HTTP/2 without TLS.
    grpc: bool = False
    # Whether the TLS listener serves HTTP/3 too.
    http3: bool = False
    # Whether the listener takes UDP in place of HTTP, for one service whose instances speak DNS.
    udp: bool = False
    # Only tagway is run with two threads, which then have the load's core too.
    threads: int = 1


def services(ports: list[int], count: int = 1, hosts: int = 1) -> list[Service]:
    """The service that has HOST comes in the middle, so that a linear search does average work."""
    names = [f"svc-{(number + count // 2) % count:04}" for number in range(count)]
    return [Service(name, [f"r{n}.{name}.test" for n in range(hosts)], ports) for name in names]


def make_certificates(lab: Lab, host: str = HOST) -> Path:
    folder = lab.folder()
    certificate, key = folder / "site.crt", folder / "site.key"
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30"
    options += f" -subj /CN={host} -addext subjectAltName=DNS:{host}"
    # rustls refuses a server whose own certificate is a CA's, which is openssl's default.
    options += " -addext basicConstraints=critical,CA:FALSE"
    output_of([tool("openssl"), *options.split(), "-out", str(certificate), "-keyout", str(key)])
    (folder / "site.pem").write_text(certificate.read_text() + key.read_text())
    return folder
