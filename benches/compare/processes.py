"""Starts programs on a core of their own, reads what they use, and stops them."""

import os
import resource
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FILES_NEEDED = 20_000


class BenchError(Exception):
    """Something that the user has to mend, or a proxy that cannot take part."""


def tool(name: str) -> str:
    found = shutil.which(name, path=ROOT / ".tools/bin") or shutil.which(name)
    if found is None:
        raise BenchError(f"{name} is missing: run scripts/install-bench-tools")
    return found


def output_of(command: Sequence[str], timeout: float = 60, check: bool = True) -> str:
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    if check and done.returncode != 0:
        raise BenchError(f"{command[0]} failed: {done.stdout}{done.stderr}")
    return done.stdout + done.stderr


@dataclass(frozen=True)
class Machine:
    proxy_core: int
    load_core: int
    files: int

    @staticmethod
    def claim() -> "Machine":
        """Moves this process, and so all that it starts, to the load core."""
        if not hasattr(os, "sched_getaffinity"):
            raise BenchError("the comparison needs Linux")
        cores = sorted(os.sched_getaffinity(0))
        if len(cores) < 2:
            raise BenchError("the comparison needs 2 cores: one for the proxy, one for the load")
        _, files = resource.getrlimit(resource.RLIMIT_NOFILE)
        if files < FILES_NEEDED:
            raise BenchError(f"the comparison needs {FILES_NEEDED} files; `ulimit -Hn` is {files}")
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
        os.sched_setaffinity(0, {cores[0]})
        return Machine(proxy_core=cores[1], load_core=cores[0], files=files)


class Process:
    """A program, with every process that it starts."""

    def __init__(self, command: Sequence[str], folder: Path, env: Mapping[str, str]) -> None:
        self.log = folder / "output.log"
        with self.log.open("w") as log:
            self.child = subprocess.Popen(
                command,
                cwd=folder,
                env={"PATH": os.environ["PATH"], "HOME": str(folder), **env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )

    def stop(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.child.pid, signal.SIGKILL)
        self.child.wait()

    def wait_until(self, ready: Callable[[], bool], deadline: float) -> None:
        while True:
            with suppress(OSError):
                if ready():
                    return
            if self.child.poll() is not None:
                raise BenchError(f"it exited: {self.log.read_text()[-500:]}")
            if time.monotonic() > deadline:
                raise BenchError(f"it was not ready in time: {self.log.read_text()[-500:]}")
            time.sleep(0.05)

    def pids(self) -> list[int]:
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            with suppress(ProcessLookupError, PermissionError):
                if os.getpgid(int(entry.name)) == self.child.pid:
                    found.append(int(entry.name))
        return found

    def cpu_seconds(self) -> float:
        """A process's clock counts nanoseconds, and includes its threads that have ended.

        Children that have ended, as nginx's workers do on a reload, are known only in ticks.
        """
        total = 0.0
        for pid in self.pids():
            with suppress(OSError):
                # The clock id that clock_getcpuclockid(3) gives.
                total += time.clock_gettime(~pid << 3 | 2)
        fields = Path(f"/proc/{self.child.pid}/stat").read_text().rpartition(")")[2].split()
        return total + (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")

    def open_files(self) -> int:
        return sum(1 for pid in self.pids() for _ in Path(f"/proc/{pid}/fd").iterdir())

    def memory(self) -> dict[str, float]:
        total = {"rss_mib": 0.0, "pss_mib": 0.0}
        for pid in self.pids():
            with suppress(OSError):
                for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
                    if line.startswith(("Rss:", "Pss:")):
                        total[f"{line[:3].lower()}_mib"] += int(line.split()[1]) / 1024
        return total


class Lab:
    """Hands out folders, ports and processes, which last until the end of its `with` block."""

    def __init__(self, machine: Machine, cleanup: ExitStack) -> None:
        self.machine = machine
        self.cleanup = cleanup

    @staticmethod
    @contextmanager
    def open(machine: Machine) -> Iterator["Lab"]:
        with ExitStack() as cleanup:
            yield Lab(machine, cleanup)

    def folder(self) -> Path:
        return Path(self.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))

    def port(self) -> int:
        """A bound socket that never listens keeps the port from others, but lets a server in."""
        holder = self.cleanup.enter_context(socket.socket())
        holder.bind(("127.0.0.1", 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return int(holder.getsockname()[1])

    def start(
        self, command: Sequence[str], folder: Path, cores: Sequence[int], env: Mapping[str, str]
    ) -> Process:
        pinned = [tool("taskset"), "-c", ",".join(map(str, cores)), *command]
        process = Process(pinned, folder, env)
        self.cleanup.callback(process.stop)
        return process
