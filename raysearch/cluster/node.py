"""The actor that holds one node's share of a gang, and starts and ends its ranks."""

import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from typing import IO

import ray

from raysearch.cluster.variables import rank_variables
from raysearch.job import DeviceKind
from raysearch.journal.messages import Died

_LOG_TAIL_BYTES = 8_000


class Node:
    """Its ranks end with it, however it ends: see `rank.__main__`."""

    def __init__(self) -> None:
        self._ranks: dict[int, tuple[subprocess.Popen[str], IO[bytes]]] = {}
        self._events: queue.Queue[tuple[int, str]] = queue.Queue()
        self._listener: socket.socket | None = None

    def listen(self, on_one_node: bool) -> tuple[str, int]:
        """Open the port of the ranks' store. Rank 0 inherits the socket, so nothing can take it meanwhile."""
        host = "127.0.0.1" if on_one_node else ray.util.get_node_ip_address()
        self._listener = socket.create_server((host, 0))
        return host, self._listener.getsockname()[1]

    def start(self, kind: DeviceKind, ranks: range, world_size: int, store: tuple[str, int]) -> None:
        self._events = queue.Queue()
        variables = {
            **os.environ,
            **rank_variables(kind, on_one_node=len(ranks) == world_size),
            "MASTER_ADDR": store[0],
            "MASTER_PORT": str(store[1]),
            "WORLD_SIZE": str(world_size),
            "LOCAL_WORLD_SIZE": str(len(ranks)),
        }
        for local_rank, rank in enumerate(ranks):
            reading, writing = os.pipe()
            inherited = {"RAYSEARCH_EVENTS_FD": writing}
            if rank == 0 and self._listener:
                inherited["RAYSEARCH_STORE_FD"] = self._listener.fileno()
            own = {**inherited, "RANK": rank, "LOCAL_RANK": local_rank}
            log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - it lives as long as the rank
            process = subprocess.Popen(
                [sys.executable, "-u", "-m", "raysearch.rank"],
                env=variables | {name: str(value) for name, value in own.items()},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=list(inherited.values()),
                start_new_session=True,
                text=True,
            )
            os.close(writing)
            self._ranks[rank] = (process, log)
            threading.Thread(target=_relay, args=(rank, process, reading, self._events), daemon=True).start()
        if self._listener:
            self._listener.close()
            self._listener = None

    def send(self, line: str) -> None:
        for process, log in self._ranks.values():
            log.truncate(0)
            # A rank that has died is reported through its events.
            with suppress(BrokenPipeError):
                print(line, file=process.stdin, flush=True)

    def events(self, wait_s: float) -> list[tuple[int, str]]:
        """(rank, JSON) for what has happened. Waits for the first."""
        found = []
        with suppress(queue.Empty):
            found.append(self._events.get(timeout=wait_s))
            while True:
                found.append(self._events.get_nowait())
        return found

    def stop(self) -> str:
        """End the ranks and all that they started, and return the end of their output."""
        tails = []
        for rank, (process, log) in self._ranks.items():
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            with log:
                log.seek(max(log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES, 0))
                tails.append(f"--- rank {rank} ---\n{log.read().decode(errors='replace')}\n")
        self._ranks = {}
        return "".join(tails)


def _relay(
    rank: int, process: "subprocess.Popen[str]", pipe: int, events: "queue.Queue[tuple[int, str]]"
) -> None:
    with os.fdopen(pipe) as lines:
        for line in lines:
            if line.endswith("\n"):
                events.put((rank, line))
    status = process.wait()
    how = (
        f"was killed by signal {-status} ({signal.strsignal(-status)})"
        if status < 0
        else f"exited with {status}"
    )
    events.put(
        (rank, Died(status="error", cause=f"the process {how}", by_signal=status < 0).model_dump_json())
    )
