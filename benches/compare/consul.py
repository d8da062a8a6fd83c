"""A real Consul agent, with services written straight into its catalog."""

import json
import time
from pathlib import Path

from .client import call_api
from .processes import BenchError, Lab, tool
from .sites import Service

NODES = 5
TRANSACTION_LIMIT = 64


class Consul:
    def __init__(self, lab: Lab, connect: bool = False) -> None:
        folder, self.port = lab.folder(), lab.port()
        ports = {"http": self.port, "server": lab.port(), "serf_lan": lab.port()}
        config = {
            "bind_addr": "127.0.0.1",
            "client_addr": "127.0.0.1",
            "disable_update_check": True,
            "log_level": "warn",
            "connect": {"enabled": connect},
            "ports": ports | {"serf_wan": -1, "dns": -1, "grpc": -1},
        }
        (folder / "agent.json").write_text(json.dumps(config))
        command = [tool("consul"), "agent", "-dev", "-config-file=agent.json"]
        process = lab.start(command, folder, [lab.machine.load_core], {})
        process.wait_until(self.leads, time.monotonic() + 30)
        nodes = [{"Node": f"node-{n}", "Address": "127.0.0.1"} for n in range(NODES)]
        self.transact([{"Node": {"Verb": "set", "Node": node}} for node in nodes])

    def leads(self) -> bool:
        try:
            return b"ServiceID" in call_api(self.port, "GET", "/v1/catalog/service/consul")
        except BenchError:
            return False

    def register(self, services: list[Service], route_options: str = "") -> None:
        self.transact([step for service in services for step in instances(service, route_options)])

    def register_native(self, service: Service) -> None:
        """Registers the first instance in the mesh. A transaction would drop `Connect`."""
        tags = [f"tagway.route={host} connect=true" for host in service.hosts]
        body = {"Name": service.name, "Port": service.ports[0], "Tags": tags}
        call_api(
            self.port, "PUT", "/v1/agent/service/register", body | {"Connect": {"Native": True}}
        )

    def save_leaf(self, service: str, folder: Path) -> Path:
        """Fills the folder with leaf.crt and leaf.key for the service, and with roots.crt."""
        leaf = json.loads(call_api(self.port, "GET", f"/v1/agent/connect/ca/leaf/{service}"))
        roots = json.loads(call_api(self.port, "GET", "/v1/agent/connect/ca/roots"))["Roots"]
        (folder / "leaf.crt").write_text(leaf["CertPEM"])
        (folder / "leaf.key").write_text(leaf["PrivateKeyPEM"])
        (folder / "roots.crt").write_text("".join(root["RootCert"] for root in roots))
        return folder

    def transact(self, steps: list[object]) -> None:
        for start in range(0, len(steps), TRANSACTION_LIMIT):
            call_api(self.port, "PUT", "/v1/txn", steps[start : start + TRANSACTION_LIMIT])


def instances(service: Service, route_options: str) -> list[object]:
    steps: list[object] = []
    for number, port in enumerate(service.ports):
        instance = {
            "ID": f"{service.name}-{number}",
            "Service": service.name,
            "Port": port,
            "Tags": [f"tagway.route={host} {route_options}".strip() for host in service.hosts],
            "Weights": {"Passing": 1, "Warning": 1},
        }
        node = f"node-{number % NODES}"
        steps.append({"Service": {"Verb": "set", "Node": node, "Service": instance}})
    return steps
