"""tagway as shipped, with its routes from Consul. `tagway-general` has the fast path off."""

import shutil
from functools import cached_property

from ..consul import Consul
from ..sites import Service
from .base import Proxy


class Tagway(Proxy):
    def configure(self) -> list[str]:
        if self.name == "tagway-general":
            self.env["TAGWAY_FAST_PATH"] = "false"
        self.consul = Consul(self.lab)
        self.consul.register(self.site.services)
        command = [self.program, "run", "--threads=1", "--state-dir=state"]
        command += [f"--consul=http://127.0.0.1:{self.consul.port}"]
        command += [f"--admin=127.0.0.1:{self.lab.port()}"]
        if self.site.certificates is None:
            return [*command, f"--listen=127.0.0.1:{self.port}"]
        (self.folder / "certificates").mkdir()
        shutil.copy(self.site.certificates / "site.pem", self.folder / "certificates")
        command += [f"--listen=127.0.0.1:{self.lab.port()}", "--cert-dir=certificates"]
        return [*command, f"--listen-tls=127.0.0.1:{self.port}"]

    def change(self, service: Service) -> None:
        self.consul.register([service])

    def mimic_change(self, service: Service) -> None:
        self.unwatched_consul.register([service])

    @cached_property
    def unwatched_consul(self) -> Consul:
        """Any write to tagway's own Consul would wake its watch on the catalog."""
        return Consul(self.lab)
