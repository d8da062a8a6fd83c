"""The instances behind the proxies: one nginx, with a port for each."""

import time
from pathlib import Path

from .client import fetch, trusting
from .nginx_setup import nginx_command, nginx_config
from .processes import Lab
from .samples import CALL, GRPC_MESSAGE, LARGE, SMALL, UPLOAD
from .sites import CIPHER

# `return` answers before the body has arrived, and then a proxy need not send it all. So `mirror`
# makes nginx read the body, `empty_gif` refuses the POST, and the error page is the reply.
READ_BODY_THEN = """
    client_body_buffer_size 72k;
    client_body_in_single_buffer on;
    mirror /nowhere;
    empty_gif;
    error_page 405 ="""

BODY_LOCATIONS = f"""
    location = /nowhere {{ internal; return 204; }}
    location = {UPLOAD.path} {{ {READ_BODY_THEN} @uploaded; }}
    location @uploaded {{
        if ($request_body = "") {{ return 400; }}
        if ($content_length != {len(UPLOAD.body)}) {{ return 400; }}
        return 200 "{"x" * UPLOAD.reply_size}";
    }}
    # A sink for tagway's spans.
    location = /v1/traces {{ {READ_BODY_THEN.replace("72k", "1m")} @exported; }}
    location @exported {{ return 200; }}
    location = {CALL.path} {{ {READ_BODY_THEN} @called; }}
    location @called {{
        if ($server_protocol != HTTP/2.0) {{ return 505; }}
        if ($content_length != {len(CALL.body)}) {{ return 400; }}
        default_type application/grpc;
        # A gRPC server sends no Content-Length, and a filter that never matches removes it.
        sub_filter_types application/grpc;
        sub_filter never "";
        add_trailer grpc-status 0;
        return 200 "{GRPC_MESSAGE}";
    }}
"""


def mutual_tls(leaf: Path) -> str:
    return f"""
        ssl_certificate {leaf}/leaf.crt;
        ssl_certificate_key {leaf}/leaf.key;
        ssl_client_certificate {leaf}/roots.crt;
        ssl_verify_client on;
    """


def start_backend(
    lab: Lab,
    instances: int,
    certificates: Path | None = None,
    http2: bool = False,
    leaf: Path | None = None,
) -> list[int]:
    """Gives the ports. A small reply begins with the port that gave it.

    With `leaf`, a folder from `Consul.save_leaf`, the last port takes only the mesh's mutual TLS.
    """
    folder, ports = lab.folder(), [lab.port() for _ in range(instances)]
    (folder / "large").write_text("x" * LARGE.reply_size)
    http = "sendfile on; tcp_nopush on; open_file_cache max=8; etag off;"
    if http2:
        http += "http2 on;"
    if certificates:
        # Go has no setting for TLS 1.3's ciphers, so the backend chooses for every proxy.
        http += f"""
            ssl_protocols TLSv1.3;
            ssl_conf_command Ciphersuites {CIPHER};
            ssl_ecdh_curve X25519;
            ssl_certificate {certificates}/site.crt;
            ssl_certificate_key {certificates}/site.key;
        """
    for port in ports:
        http += f"""server {{
            listen 127.0.0.1:{port} {"ssl" if certificates else ""} backlog=4096;
            {mutual_tls(leaf) if leaf and port == ports[-1] else ""}
            root {folder};
            location = {SMALL.path} {{ return 200 "{str(port).ljust(SMALL.reply_size, "x")}"; }}
            location = {LARGE.path} {{ }}
            {BODY_LOCATIONS}
        }}"""
    (folder / "nginx.conf").write_text(nginx_config(16384, http))
    process = lab.start(nginx_command(folder), folder, [lab.machine.load_core], {})
    tls = trusting(certificates) if certificates else None
    process.wait_until(lambda: fetch(ports[0], SMALL, tls).answers(SMALL), time.monotonic() + 30)
    return ports
