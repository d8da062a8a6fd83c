"""Traefik with its file provider and fastProxy. It has no setting that makes a request id."""

import json

from ..sites import Service, make_certificates
from .base import IDLE_UPSTREAMS, Proxy


class Traefik(Proxy):
    def configure(self) -> list[str]:
        # With no default certificate, it would make an RSA key at every change.
        self.certificates = self.site.certificates or make_certificates(self.lab)
        self.write_routes(self.site.services)
        return [
            self.program,
            "--global.checkNewVersion=false",
            "--global.sendAnonymousUsage=false",
            "--experimental.fastProxy=true",
            f"--entryPoints.web.address=127.0.0.1:{self.port}",
            f"--serversTransport.maxIdleConnsPerHost={IDLE_UPSTREAMS}",
            f"--providers.file.directory={self.folder / 'routes'}",
            # By default it applies one change in 2 s.
            "--providers.providersThrottleDuration=10ms",
        ]

    def change(self, service: Service) -> None:
        self.write_routes([service])

    def write_routes(self, services: list[Service]) -> None:
        routers: dict[str, object] = {}
        balancers = {}
        for service in services:
            routers[service.name] = {
                "rule": " || ".join(f"Host(`{host}`)" for host in service.hosts),
                # By default a rule's length decides, and then its name.
                "priority": len(services) - len(routers),
                "service": service.name,
                "middlewares": ["via"],
                **({"tls": {}} if self.site.certificates else {}),
            }
            servers = [{"url": f"http://127.0.0.1:{port}"} for port in service.ports]
            balancers[service.name] = {"loadBalancer": {"servers": servers}}
        via = {"headers": {"customRequestHeaders": {"Via": "1.1 traefik"}}}
        pair = {
            "certFile": f"{self.certificates}/site.crt",
            "keyFile": f"{self.certificates}/site.key",
        }
        config = {
            "http": {"routers": routers, "services": balancers, "middlewares": {"via": via}},
            "tls": {"stores": {"default": {"defaultCertificate": pair}}},
        }
        self.write("routes/routes.yml", json.dumps(config))
