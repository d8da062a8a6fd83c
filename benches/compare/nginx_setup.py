"""What nginx needs both as the backend and as a proxy."""

import os
from pathlib import Path

from .processes import tool


def nginx_command(folder: Path) -> list[str]:
    return [tool("nginx"), "-p", str(folder), "-c", "nginx.conf", "-e", "stderr"]


def nginx_config(connections: int, http: str) -> str:
    kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    return f"""
        {"user root;" if os.geteuid() == 0 else ""}
        daemon off;
        pid nginx.pid;
        error_log stderr error;
        worker_processes 1;
        events {{ worker_connections {connections}; }}
        http {{
            {" ".join(f"{kind}_temp_path temp;" for kind in kinds)}
            access_log off;
            keepalive_requests 1000000000;
            keepalive_timeout 300s;
            {http}
        }}
    """
