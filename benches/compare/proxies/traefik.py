"""Traefik with its file provider and fastProxy. It has no setting that makes a request id."""

import json

from .. import dns
from ..samples import HOST
from ..sites import Service, make_certificates
from .base import IDLE_UPSTREAMS, Proxy


class Traefik(Proxy):
    def configure(self) -> list[str]:
        # With no default certificate, it would make an RSA key at every change.
        self.certificates = self.site.certificates or make_certificates(self.lab)
        if self.site.udp:
            self.write_udp_route(self.site.services[0])
        else:
            self.write_routes(self.site.services)
        return [
            self.program,
            "--global.checkNewVersion=false",
            "--global.sendAnonymousUsage=false",
            "--experimental.fastProxy=true",
            *(f"--entryPoints.web.{setting}" for setting in self.entry_point()),
            f"--serversTransport.maxIdleConnsPerHost={IDLE_UPSTREAMS}",
            f"--providers.file.directory={self.folder / 'routes'}",
            # By default it applies one change in 2 s.
            "--providers.providersThrottleDuration=10ms",
        ]

    def entry_point(self) -> list[str]:
        address = f"address=127.0.0.1:{self.port}"
        if self.site.udp:
            return [f"{address}/udp", f"udp.timeout={dns.FLOW_SECONDS}s"]
        return [address, "http3=true"] if self.site.http3 else [address]

    def change(self, service: Service) -> None:
        self.write_routes([service])

    def write_udp_route(self, service: Service) -> None:
        servers = [{"address": f"127.0.0.1:{port}"} for port in service.ports]
        udp = {
            "routers": {service.name: {"service": service.name}},
            "services": {service.name: {"loadBalancer": {"servers": servers}}},
        }
        self.write("routes/routes.yml", json.dumps({"udp": udp}))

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
            balancers[service.name] = {"loadBalancer": self.balancer(service)}
        via = {"headers": {"customRequestHeaders": {"Via": "1.1 traefik"}}}
        pair = {
            "certFile": f"{self.certificates}/site.crt",
            "keyFile": f"{self.certificates}/site.key",
        }
        http = {"routers": routers, "services": balancers, "middlewares": {"via": via}}
        if trusted := self.site.instance_certificates:
            transport = {
                "rootCAs": [f"{trusted}/site.crt"],
                "serverName": HOST,
                "maxIdleConnsPerHost": IDLE_UPSTREAMS,
                # fastProxy leaves TLS instances to the slower proxy unless HTTP/2 is off.
                "disableHTTP2": True,
            }
            http["serversTransports"] = {"verified": transport}
        config = {"http": http, "tls": {"stores": {"default": {"defaultCertificate": pair}}}}
        self.write("routes/routes.yml", json.dumps(config))

    def balancer(self, service: Service) -> object:
        def servers(scheme: str) -> object:
            return [{"url": f"{scheme}://127.0.0.1:{port}"} for port in service.ports]

        if self.site.instance_certificates:
            return {"servers": servers("https"), "serversTransport": "verified"}
        return {"servers": servers("h2c" if self.site.grpc else "http")}
