"""Ends a node's ranks or the embedded Ray, and whatever they started, even when their owner is killed.

The reaper is an orphan process that reads process groups from a pipe. Only the owner holds the other end,
so the pipe closes however the owner ends.
"""

import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

SCRATCH_VARIABLE = "RAYSEARCH_SCRATCH"
_RELEASE = "release"
_LONGEST_WAIT_S = 45


class Reaper:
    """The owner's end of the pipe."""

    def __init__(self, scratch: str) -> None:
        self._scratch, self._groups = scratch, list[int]()
        reading, self._pipe = os.pipe()
        subprocess.run(
            [sys.executable, __file__, scratch],
            # An actor's reaper must outlast the embedded Ray's.
            env={name: value for name, value in os.environ.items() if name != SCRATCH_VARIABLE},
            stdin=reading,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            check=True,
        )
        os.close(reading)

    def watch(self, group: int) -> None:
        self._groups.append(group)
        os.write(self._pipe, f"{group}\n".encode())

    def end_all(self) -> None:
        """When this returns, their devices are free."""
        _end(self._groups, self._scratch)
        self._groups = []
        with suppress(BrokenPipeError):
            os.write(self._pipe, f"{_RELEASE}\n".encode())

    def close(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
        os.close(self._pipe)


def end_with_the_raylet() -> None:
    """For an actor. Ray may leave one running when its raylet is killed, and with it the ranks."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _ours(groups: Iterable[int], scratch: str) -> list[psutil.Process]:
    """A process that left its rank's group still has the scratch folder's unique name in its environment."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            is_ours = os.getpgid(process.pid) in groups or process.environ().get(SCRATCH_VARIABLE) == scratch
            if is_ours and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def _end(groups: Iterable[int], scratch: str) -> None:
    deadline = time.monotonic() + _LONGEST_WAIT_S
    while (left := _ours(groups, scratch)) and time.monotonic() < deadline:
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)


def _reap(scratch: str) -> None:
    groups: list[int] = []
    for line in sys.stdin:
        groups = [] if line.strip() == _RELEASE else [*groups, int(line)]
    _end(groups, scratch)
    shutil.rmtree(scratch, ignore_errors=True)


# Ray kills an actor's children as it ends, so the reaper must not be one.
if __name__ == "__main__" and not os.fork():
    _reap(sys.argv[1])
