"""tagway as shipped, with its routes from Consul."""

import shutil
from dataclasses import replace
from functools import cached_property

from .. import dns, http3
from ..consul import Consul
from ..processes import tool
from ..samples import HOST
from ..sites import Service
from .base import Proxy


class Tagway(Proxy):
    def configure(self) -> list[str]:
        agent = self.site.mesh_agent
        if agent is None:
            self.consul = Consul(self.lab)
            self.consul.register(self.services(), self.route_options())
            agent = self.consul.port
        command = [self.program, "run", f"--threads={self.site.threads}", "--state-dir=state"]
        command += [f"--consul=http://127.0.0.1:{agent}"]
        if self.site.mesh_agent:
            command += ["--connect"]
        command += [f"--admin=127.0.0.1:{self.lab.port()}"]
        if settings := self.settings():
            command += [f"--config={self.write('tagway.toml', settings)}"]
        if self.site.http3:
            command += ["--http3"]
        if self.site.udp:
            command += [f"--listen=127.0.0.1:{self.lab.port()}"]
            return [*command, f"--listen-udp=127.0.0.1:{self.port}"]
        if self.site.certificates is None:
            return [*command, f"--listen=127.0.0.1:{self.port}"]
        (self.folder / "certificates").mkdir()
        shutil.copy(self.site.certificates / "site.pem", self.folder / "certificates")
        command += [f"--listen=127.0.0.1:{self.lab.port()}", "--cert-dir=certificates"]
        return [*command, f"--listen-tls=127.0.0.1:{self.port}"]

    def settings(self) -> str:
        settings = ""
        if trusted := self.site.instance_certificates:
            settings += f'[upstream]\nca = "{trusted}/site.crt"\n'
        if self.site.http3:
            settings += f"[limits]\nhttp2_streams = {http3.STREAMS}\n"
        return settings

    def services(self) -> list[Service]:
        """A UDP route has the listener's port where another has a host."""
        if self.site.udp:
            return [replace(self.site.services[0], hosts=[f":{self.port}"])]
        return self.site.services

    def route_options(self) -> str:
        if self.site.udp:
            return f"proto=udp timeout={dns.FLOW_SECONDS}s"
        if self.site.instance_certificates:
            return f"proto=https host={HOST}"
        return "proto=grpc" if self.site.grpc else ""

    def change(self, service: Service) -> None:
        self.consul.register([service], self.route_options())

    def mimic_change(self, service: Service) -> None:
        self.unwatched_consul.register([service])

    @cached_property
    def unwatched_consul(self) -> Consul:
        """Any write to tagway's own Consul would wake its watch on the catalog."""
        return Consul(self.lab)


class TracingTagway(Tagway):
    """Samples the percentage of requests that ends its name, and exports to the backend."""

    def configure(self) -> list[str]:
        ratio = int(self.name.rpartition("-")[2]) / 100
        sampler = ["OTEL_TRACES_SAMPLER=traceidratio", f"OTEL_TRACES_SAMPLER_ARG={ratio}"]
        sink = f"--otlp-endpoint=http://127.0.0.1:{self.site.services[0].ports[0]}"
        return [tool("env"), *sampler, *super().configure(), sink]
