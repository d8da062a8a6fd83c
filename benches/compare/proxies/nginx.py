"""nginx, changed by a reload. `nginx-bare` adds no headers."""

import re
import signal
from functools import cached_property

from ..nginx_setup import nginx_command, nginx_config
from ..processes import output_of
from ..samples import HOST
from ..sites import Service
from .base import IDLE_UPSTREAMS, Proxy

HEADERS = """
    proxy_set_header X-Forwarded-For $remote_addr;
    proxy_set_header X-Forwarded-Host $http_host;
    proxy_set_header X-Forwarded-Proto $scheme;
    proxy_set_header X-Forwarded-Port PORT;
    proxy_set_header X-Real-Ip $remote_addr;
    proxy_set_header Via "1.1 nginx";
    proxy_set_header X-Request-Id $request_id;
    add_header X-Request-Id $request_id;
"""

# One buffer holds a browser's head, a whole upload or a 64 KiB reply, and nothing goes to disk.
PROXYING = """
    client_header_buffer_size 2k;
    client_body_buffer_size 72k;
    proxy_http_version 1.1;
    proxy_set_header Connection "";
    proxy_set_header Host $http_host;
    proxy_redirect off;
    proxy_buffer_size 72k;
    proxy_buffers 4 72k;
    proxy_busy_buffers_size 144k;
    proxy_max_temp_file_size 0;
    server_names_hash_max_size 65536;
    server_names_hash_bucket_size 128;
"""


class Nginx(Proxy):
    def configure(self) -> list[str]:
        self.write_config(self.site.services)
        return nginx_command(self.folder)

    def change(self, service: Service) -> None:
        self.write_config([service], self.gentle_reloads)
        self.process.child.send_signal(signal.SIGHUP)

    @cached_property
    def gentle_reloads(self) -> str:
        """Without this, a reload closes idle connections just as clients send on them."""
        version = [int(part) for part in re.findall(r"\d+", output_of([self.program, "-v"]))]
        return "keepalive_min_timeout 1s;" if version >= [1, 27, 4] else ""

    def write_config(self, services: list[Service], settings: str = "") -> None:
        http = PROXYING + settings
        if self.name != "nginx-bare":
            http += HEADERS.replace("PORT", str(self.port))
        forward = "proxy_pass http"
        if self.site.grpc:
            forward = "grpc_pass grpc"
            http = http.replace("proxy_set_header", "grpc_set_header")
        if trusted := self.site.instance_certificates:
            forward = "proxy_pass https"
            http += f"""
                proxy_ssl_protocols TLSv1.3;
                proxy_ssl_verify on;
                proxy_ssl_trusted_certificate {trusted}/site.crt;
                proxy_ssl_name {HOST};
                proxy_ssl_server_name on;
            """
        listen = f"listen 127.0.0.1:{self.port}"
        if certificates := self.site.certificates:
            listen += " ssl"
            http += f"""
                http2 on;
                ssl_protocols TLSv1.3;
                ssl_certificate {certificates}/site.crt;
                ssl_certificate_key {certificates}/site.key;
            """
        http += f"server {{ {listen} default_server backlog=4096; return 404; }}"
        for service in services:
            http += f"""
                upstream {service.name} {{
                    {" ".join(f"server 127.0.0.1:{port};" for port in service.ports)}
                    keepalive {IDLE_UPSTREAMS if len(services) == 1 else 64};
                    keepalive_requests 1000000000;
                }}
                server {{
                    {listen};
                    server_name {" ".join(service.hosts)};
                    location / {{ {forward}://{service.name}; }}
                }}
            """
        # nginx closes idle connections once fewer than a sixteenth of these are free.
        self.write("nginx.conf", nginx_config(self.site.clients * 5 // 4, http))
