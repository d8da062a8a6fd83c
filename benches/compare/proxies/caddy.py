"""Caddy, changed through its admin API. It adds X-Forwarded-For, -Host, -Proto and Via itself."""

import json

from ..client import call_api
from ..samples import HOST
from ..sites import Service
from .base import IDLE_UPSTREAMS, Proxy

REQUEST_ID = {"X-Request-Id": ["{http.request.uuid}"]}


class Caddy(Proxy):
    def configure(self) -> list[str]:
        self.admin_port = self.lab.port()
        server: dict[str, object] = {
            "listen": [f"127.0.0.1:{self.port}"],
            "protocols": ["h1", "h2", "h3"] if self.site.http3 else ["h1", "h2"],
            "automatic_https": {"disable": True},
            "routes": [self.route(service) for service in self.site.services],
        }
        apps: dict[str, object] = {"http": {"servers": {"web": server}}}
        if certificates := self.site.certificates:
            pair = {"certificate": f"{certificates}/site.crt", "key": f"{certificates}/site.key"}
            apps["tls"] = {"certificates": {"load_files": [pair]}}
            server["tls_connection_policies"] = [{}]
        config = {
            "admin": {"listen": f"127.0.0.1:{self.admin_port}", "config": {"persist": False}},
            "logging": {"logs": {"default": {"level": "ERROR"}}},
            "apps": apps,
        }
        return [self.program, "run", "--config", str(self.write("caddy.json", json.dumps(config)))]

    def change(self, service: Service) -> None:
        path = "/config/apps/http/servers/web/routes/0"
        call_api(self.admin_port, "PATCH", path, self.route(service))

    def route(self, service: Service) -> object:
        added = {"X-Real-Ip": ["{http.request.remote.host}"], "X-Forwarded-Port": [str(self.port)]}
        if self.site.instance_certificates:
            # To a TLS instance, Caddy would send that instance's address as Host.
            added["Host"] = ["{http.request.hostport}"]
        handler = {
            "handler": "reverse_proxy",
            "upstreams": [{"dial": f"127.0.0.1:{port}"} for port in service.ports],
            "transport": self.transport(),
            "headers": {"request": {"set": added | REQUEST_ID}, "response": {"set": REQUEST_ID}},
        }
        return {"match": [{"host": service.hosts}], "handle": [handler], "terminal": True}

    def transport(self) -> object:
        transport: dict[str, object] = {
            "protocol": "http",
            "keep_alive": {"max_idle_conns_per_host": IDLE_UPSTREAMS},
            "versions": ["h2c"] if self.site.grpc else ["1.1"],
        }
        if trusted := self.site.instance_certificates:
            roots = {"provider": "file", "pem_files": [f"{trusted}/site.crt"]}
            transport["tls"] = {"ca": roots, "server_name": HOST}
        return transport
