"""The contenders. A name with a dash is a variant of the proxy before the dash."""

from .base import Proxy
from .caddy import Caddy
from .haproxy import HaProxy
from .nginx import Nginx
from .tagway import Tagway, TracingTagway
from .traefik import Traefik

KINDS: dict[str, type[Proxy]] = {
    "tagway": Tagway,
    "tagway-traces-1": TracingTagway,
    "tagway-traces-100": TracingTagway,
    "nginx": Nginx,
    "nginx-bare": Nginx,
    "haproxy": HaProxy,
    "traefik": Traefik,
    "caddy": Caddy,
}

__all__ = ["KINDS", "Proxy"]
