"""Traefik with its file provider and fastProxy. It has no setting that makes a request id."""

import json

from ..sites import Service
from .base import IDLE_UPSTREAMS, Proxy


class Traefik(Proxy):
    def configure(self) -> list[str]:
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
        certificates = self.site.certificates
        routers: dict[str, object] = {}
        balancers = {}
        for service in services:
            routers[service.name] = {
                "rule": " || ".join(f"Host(`{host}`)" for host in service.hosts),
                # By default a rule's length decides, and then its name.
                "priority": len(services) - len(routers),
                "service": service.name,
                "middlewares": ["via"],
                **({"tls": {}} if certificates else {}),
            }
            servers = [{"url": f"http://127.0.0.1:{port}"} for port in service.ports]
            balancers[service.name] = {"loadBalancer": {"servers": servers}}
        via = {"headers": {"customRequestHeaders": {"Via": "1.1 traefik"}}}
        config: dict[str, object] = {
            "http": {"routers": routers, "services": balancers, "middlewares": {"via": via}}
        }
        if certificates:
            pair = {"certFile": f"{certificates}/site.crt", "keyFile": f"{certificates}/site.key"}
            config["tls"] = {"certificates": [pair]}
        self.write("routes/routes.yml", json.dumps(config))
