"""HAProxy, with hosts in a map, changed through its runtime API."""

from ..client import connect
from ..processes import BenchError
from ..samples import HOST
from ..sites import Service
from .base import Proxy


class HaProxy(Proxy):
    def configure(self) -> list[str]:
        self.admin_port = self.lab.port()
        services, certificates = self.site.services, self.site.certificates
        hosts = [f"{host} {service.name}\n" for service in services for host in service.hosts]
        hosts_map = self.write("hosts.map", "".join(hosts))
        tls = f"ssl crt {certificates}/site.pem alpn h2,http/1.1" if certificates else ""
        config = f"""
            global
                nbthread 1
                maxconn {self.site.clients}
                maxpipes 100
                # By default, idle connections to 1,000 services leave the busy one no room.
                tune.pool-low-fd-ratio 80
                tune.pool-high-fd-ratio 90
                stats socket ipv4@127.0.0.1:{self.admin_port} level admin
            defaults
                mode http
                balance roundrobin
                http-reuse always
                # Cheaper than buffers that hold a whole reply, at 1 KiB and at 64.
                option splice-response
                # The same for an upload of 64 KiB.
                option splice-request
                timeout connect 5s
                timeout client 300s
                timeout server 300s
            frontend web
                bind 127.0.0.1:{self.port} {tls}
                unique-id-format %[uuid]
                unique-id-header X-Request-Id
                option forwardfor
                http-request set-header X-Forwarded-Host %[req.hdr(host)]
                http-request set-header X-Forwarded-Proto {"https" if tls else "http"}
                http-request set-header X-Forwarded-Port {self.port}
                http-request set-header X-Real-Ip %[src]
                http-request add-header Via "1.1 haproxy"
                http-response set-header X-Request-Id %[unique-id]
                use_backend %[req.hdr(host),lower,map({hosts_map})]
        """
        for service in services:
            config += f"\nbackend {service.name}\n"
            for number, port in enumerate(service.ports):
                config += f"    server s{number} 127.0.0.1:{port} {self.server_options()}\n"
        return [self.program, "-db", "-f", str(self.write("haproxy.cfg", config))]

    def server_options(self) -> str:
        if trusted := self.site.instance_certificates:
            return f"ssl verify required ca-file {trusted}/site.crt sni str({HOST})"
        return "proto h2" if self.site.grpc else ""

    def change(self, service: Service) -> None:
        command = f"set server {service.name}/s0 addr 127.0.0.1 port {service.ports[0]}\n"
        with connect(self.admin_port) as admin:
            admin.sendall(command.encode())
            if b"port" not in (answer := admin.recv(4096)):
                raise BenchError(f"HAProxy refused a change: {answer!r}")
