"""The actor that holds one node's share of a gang, and starts and ends its ranks.

Every gang waits for this module to load, so it does not load `job` or `journal`. Building their pydantic
models takes as long as importing Ray.
"""

from __future__ import annotations

import fcntl
import os
import queue
import re
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, cast

import ray

from raysearch.cluster.command import NODES_PYTHON, Command, Host
from raysearch.cluster.reaper import SCRATCH_VARIABLE, Reaper, end_with_the_raylet
from raysearch.cluster.variables import VISIBLE_DEVICES, device_variables, free_hccl_base

if TYPE_CHECKING:
    from raysearch.job import DeviceKind

RankEvent = tuple[int, str | int]
"""A rank, with a line that it wrote to its pipe or with its exit status."""

_DEVICE_FILES: tuple[tuple[DeviceKind, str], ...] = (("npu", "davinci[0-9]*"), ("cuda", "nvidia[0-9]*"))
# Ray works without them, but imports them and NumPy where it can. That is a third of an actor's start.
_UNUSED_BY_THE_ACTOR = ("pydantic", "pyarrow")
# A rank's own children may keep its pipe open after it has exited.
_LAST_LINES_S = 1.0
_PLACE = re.compile(
    r"MASTER_.*|(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)|.*_VISIBLE_DEVICES|HCCL_IF_BASE_PORT|RAYSEARCH_.*"
)
# In a function, so that a sourced file sees none of the rank's arguments.
_AFTER_SETUP = """
setup=$1 && shift && before() { eval "$setup"; }
before </dev/null || { echo "raysearch: the set-up command failed with status $?" >&2; exit 1; }
exec env "$@"
"""


class Node:
    """Its ranks end with it, however it ends: see `reaper`."""

    def __init__(self) -> None:
        """It takes no argument, since Ray loads its serializers in order to read the first one."""
        for name in _UNUSED_BY_THE_ACTOR:
            sys.modules.setdefault(name, cast(Any, None))
        end_with_the_raylet()
        self._label = (ray.get_runtime_context().get_actor_name() or "").partition(" (")[0]
        self._kind: DeviceKind = "cpu"
        self._ids: list[str] = []
        self._ranks: dict[int, tuple[subprocess.Popen[str], IO[bytes]]] = {}
        self._events: queue.Queue[RankEvent] = queue.Queue()
        self._listener: socket.socket | None = None
        self._reaper: Reaper | None = None
        self._scratch = Path()

    def __repr__(self) -> str:
        return self._label

    def find_devices(self, resource: str, kinds: tuple[DeviceKind, ...]) -> Host:
        """Of `kinds`, the first whose devices are on this node is used, and else the very first."""
        present = [kind for kind, pattern in _DEVICE_FILES if any(Path("/dev").glob(pattern))]
        self._kind = next((kind for kind in kinds if kind in present), kinds[0])
        ids = ray.get_runtime_context().get_accelerator_ids().get(resource, [])
        self._ids = sorted(ids, key=lambda each: (len(each), each))
        node_id = ray.get_runtime_context().get_node_id()
        address = ray.util.get_node_ip_address()
        return Host(node_id, socket.gethostname(), address, self._kind, tuple(self._ids))

    def open_ports(self, on_one_node: bool) -> dict[str, str]:
        """On the gang's first node: the variables that tell every rank where to meet."""
        host = "127.0.0.1" if on_one_node else ray.util.get_node_ip_address()
        self._listener = socket.create_server((host, 0))
        ports = {"MASTER_ADDR": host, "MASTER_PORT": str(self._listener.getsockname()[1])}
        return ports | ({"HCCL_IF_BASE_PORT": str(free_hccl_base(host))} if self._kind == "npu" else {})

    def start(self, command: Command, ranks: range, world_size: int, ports: Mapping[str, str]) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="raysearch-ranks-"))
        self._reaper = Reaper(str(self._scratch))
        (self._scratch / "out").mkdir()
        for name, content in command.files.items():
            (self._scratch / name).parent.mkdir(parents=True, exist_ok=True)
            (self._scratch / name).write_bytes(content.encode() if isinstance(content, str) else content)
        if self._listener and not command.inherits_store:
            self._listener.close()
            self._listener = None
        variables = {**self._variables(command, ranks, world_size), **ports}
        for local_rank, rank in enumerate(ranks):
            reading, writing = os.pipe()
            inherited = {"RAYSEARCH_EVENTS_FD": writing}
            if rank == 0 and self._listener:
                inherited["RAYSEARCH_STORE_FD"] = self._listener.fileno()
            own = {**inherited, "RANK": rank, "LOCAL_RANK": local_rank}
            log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - it lives as long as the rank
            # So that after the log is emptied the rank writes at its start.
            fcntl.fcntl(log, fcntl.F_SETFL, os.O_APPEND)
            environment = variables | {name: str(value) for name, value in own.items()}
            process = subprocess.Popen(
                _argv(command, environment),
                env=environment,
                cwd=command.directory or self._scratch,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=list(inherited.values()),
                start_new_session=True,
                text=True,
            )
            self._reaper.watch(process.pid)
            os.close(writing)
            self._ranks[rank] = (process, log)
            threading.Thread(target=_relay, args=(rank, process, reading, self._events), daemon=True).start()
        if self._listener:
            self._listener.close()

    def _variables(self, command: Command, ranks: range, world_size: int) -> dict[str, str]:
        address = ray.util.get_node_ip_address()
        base = {**os.environ, **device_variables(self._kind, len(ranks) == world_size, address)}
        masks = VISIBLE_DEVICES.values()
        variables = base | {name: value for name, value in command.variables.items() if name not in masks}
        # As activating its environment would. Megatron builds its helpers with the PATH's python3 and ninja.
        program, path = Path(command.argv[0]), variables.get("PATH", os.defpath)
        if program.is_absolute() and str(program.parent) not in path.split(os.pathsep):
            variables["PATH"] = f"{program.parent}{os.pathsep}{path}"
        if self._ids and self._kind != "cpu":
            # Ray sets the mask that goes with the resource's name, which may not be this adapter's.
            variables[VISIBLE_DEVICES[self._kind]] = ",".join(self._ids)
        return variables | {
            SCRATCH_VARIABLE: str(self._scratch),
            "WORLD_SIZE": str(world_size),
            "LOCAL_WORLD_SIZE": str(len(ranks)),
            "GROUP_RANK": str(ranks[0] // len(ranks)),
        }

    def send(self, line: str) -> None:
        for process, log in self._ranks.values():
            log.truncate(0)
            # A rank that has died is reported through its events.
            with suppress(BrokenPipeError):
                print(line, file=process.stdin, flush=True)

    def events(self, wait_s: float) -> list[RankEvent]:
        """What has happened since the last call. Waits for the first."""
        found = []
        with suppress(queue.Empty):
            found.append(self._events.get(timeout=wait_s))
            while True:
                found.append(self._events.get_nowait())
        return found

    def stop(self, tail_bytes: int) -> dict[int, str]:
        """End the ranks and all that they started, and return the end of each one's output."""
        if self._reaper:
            self._reaper.end_all()
        tails = {}
        for rank, (_, log) in self._ranks.items():
            with log:
                log.seek(max(log.seek(0, os.SEEK_END) - tail_bytes, 0))
                tails[rank] = log.read().decode(errors="replace")
        self._ranks = {}
        return tails

    def left_files(self) -> dict[str, int]:
        """The size in bytes of each file in out/."""
        out = self._scratch / "out"
        paths = out.rglob("*") if self._reaper else ()
        return {
            str(p.relative_to(out)): p.stat().st_size for p in paths if p.is_file() and not p.is_symlink()
        }

    def read(self, name: str, offset: int, size: int) -> bytes:
        with (self._scratch / "out" / name).open("rb") as file:
            file.seek(offset)
            return file.read(size)

    def close(self) -> None:
        if self._reaper:
            self._reaper.close()
            self._reaper = None


def _argv(command: Command, environment: Mapping[str, str]) -> list[str]:
    argv = [sys.executable if word == NODES_PYTHON else word for word in command.argv]
    if not command.setup:
        return argv
    kept = [f"{name}={value}" for name, value in environment.items() if _PLACE.fullmatch(name)]
    return ["bash", "-c", _AFTER_SETUP, "raysearch", command.setup, *kept, *argv]


def _relay(rank: int, process: subprocess.Popen[str], pipe: int, events: queue.Queue[RankEvent]) -> None:
    def read() -> None:
        with os.fdopen(pipe, errors="replace") as lines:
            for line in lines:
                if line.endswith("\n"):
                    events.put((rank, line[:-1]))

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    status = process.wait()
    reader.join(_LAST_LINES_S)
    events.put((rank, status))
