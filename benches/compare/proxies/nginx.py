"""nginx, changed by a reload. `nginx-bare` adds no headers."""

import re
import signal
from functools import cached_property
from pathlib import Path

from .. import dns, http3
from ..nginx_setup import nginx_command, nginx_config
from ..processes import BenchError, output_of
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
        if self.site.http3 and "--with-http_v3_module" not in self.build_options:
            raise BenchError("this build has no HTTP/3: nginx -V lacks --with-http_v3_module")
        if self.site.udp:
            self.write_udp_config(self.site.services[0])
        else:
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

    @cached_property
    def build_options(self) -> dict[str, str]:
        return dict(re.findall(r"(--[\w-]+)=?(\S*)", output_of([self.program, "-V"])))

    def load_stream_module(self) -> str:
        options = self.build_options
        if "--with-stream" not in options:
            raise BenchError("this build has no UDP: nginx -V lacks --with-stream")
        if options["--with-stream"] != "dynamic":
            return ""
        prefix = Path(options.get("--prefix", "/usr/local/nginx"))
        modules = prefix / options.get("--modules-path", "modules")
        return f"load_module {modules}/ngx_stream_module.so;"

    def write_udp_config(self, service: Service) -> None:
        stream = f"""stream {{
            upstream {service.name} {{
                {" ".join(f"server 127.0.0.1:{port};" for port in service.ports)}
            }}
            server {{
                listen 127.0.0.1:{self.port} udp reuseport;
                proxy_timeout {dns.FLOW_SECONDS}s;
                proxy_pass {service.name};
            }}
        }}"""
        # A flow counts as two connections.
        config = nginx_config(self.site.clients * 5 // 2, http="")
        self.write("nginx.conf", self.load_stream_module() + config + stream)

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
        if self.site.http3:
            # Over HTTP/3, older versions leave $http_host empty.
            http = http.replace("$http_host", "$host")
            http += f"http3_max_concurrent_streams {http3.STREAMS}; quic_gso on;"
            listen = f"listen 127.0.0.1:{self.port} quic; {listen}"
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
