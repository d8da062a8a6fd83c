"""What the workloads need of a proxy."""

import time
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path

from .. import dns
from ..client import fetch, trusting
from ..processes import Lab
from ..samples import SMALL
from ..sites import Service, Site

IDLE_UPSTREAMS = 512
START_SECONDS = 60


class Proxy(ABC):
    """Starts on the proxy's core, and is ready once every service has answered a request."""

    def __init__(self, lab: Lab, site: Site, name: str, program: str) -> None:
        self.lab, self.site, self.name, self.program = lab, site, name, program
        self.folder, self.port = lab.folder(), lab.port()
        cores = [lab.machine.proxy_core, lab.machine.load_core][: site.threads]
        self.process = lab.start(self.configure(), self.folder, cores, {"GOMAXPROCS": "1"})
        waiting = [service.hosts[-1] for service in site.services]
        self.process.wait_until(lambda: self.serves(waiting), time.monotonic() + START_SECONDS)

    @abstractmethod
    def configure(self) -> list[str]:
        """Writes the config, and gives the command line."""

    @abstractmethod
    def change(self, service: Service) -> None:
        """Gives the site's only service another instance, by this proxy's usual means."""

    def mimic_change(self, service: Service) -> None:  # noqa: B027
        """Costs the load core what a change does, if that is much, and leaves the proxy alone."""

    def serves(self, hosts: list[str]) -> bool:
        """Takes the hosts that answer off the list."""
        if self.site.udp:
            return dns.resolves(self.port)
        tls = trusting(self.site.certificates) if self.site.certificates else None
        while hosts:
            if not fetch(self.port, replace(SMALL, host=hosts[-1]), tls).answers(SMALL):
                return False
            hosts.pop()
        return True

    def write(self, name: str, text: str) -> Path:
        """A proxy that watches the file never sees half of it."""
        draft = self.folder / "draft"
        draft.write_text(text)
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        return draft.replace(path)
