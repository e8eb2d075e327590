"""Joins the Ray cluster that is there, or starts one that stays on this machine."""

import logging
import os
import secrets
import signal
import site
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import ray
from ray._private import ray_constants
from ray._private.utils import read_ray_address

from raysearch.cluster.reaper import SCRATCH_VARIABLE, Reaper
from raysearch.errors import ClusterError

# Tasks and logs are small, so the default of 30% of the machine's memory would only be wasted.
_OBJECT_STORE_BYTES = 200 * 2**20
# As in pyproject.toml. Installing MindSpeed-LLM's requirements afterwards may put Ray 2.10 back.
_OLDEST_RAY = (2, 49)
EMBEDDED_RAY = "a local Ray"


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def loopback_variables(scratch_home: Path) -> dict[str, str]:
    """What keeps a Ray that is started with these variables from any outside request.

    Ray's head asks cloud metadata addresses which cloud it is on, even with usage statistics off, unless
    its home directory holds a cluster file.
    """
    (scratch_home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(scratch_home),
        "RAYSEARCH_USER_HOME": str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        # `ray start` reports even that statistics are off. With no address it cannot.
        "RAY_USAGE_STATS_REPORT_URL": "",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


def _running_cluster() -> str | None:
    """The address that `ray job submit` or the user set, or that of a `ray start` on this machine."""
    if address := os.environ.get("RAY_ADDRESS"):
        if ":" in address and "://" not in address and not _answers(address):
            raise ClusterError(f"no Ray cluster answers at RAY_ADDRESS={address}. Start it, or unset that.")
        return None if address == "local" else address
    # The file outlives a cluster that was killed, and Ray would wait minutes for that one.
    address = read_ray_address()
    return address if address and _answers(address) else None


def _answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, ValueError):
        return False
    return True


def _require_recent_ray() -> None:
    if tuple(map(int, ray.__version__.split(".")[:2])) < _OLDEST_RAY:
        oldest = ".".join(map(str, _OLDEST_RAY))
        raise ClusterError(
            f"Ray {ray.__version__} is installed, and raysearch needs {oldest} or later. Upgrade it, or "
            "install raysearch in a virtual environment of its own and name the training one with --python."
        )


@contextmanager
def ray_session() -> Iterator[str]:
    """Yields words that say which Ray it is. A Ray that was started here is stopped on the way out."""
    _require_recent_ray()
    if ray.is_initialized():
        yield "the Ray that this program is connected to"
        return
    address = _running_cluster()
    # Ray would answer SIGTERM, which `ray job stop` sends, with a stack dump and a handler of its own.
    ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True
    on_termination = signal.getsignal(signal.SIGTERM)
    with ExitStack() as stack:
        if address:
            stack.callback(ray.shutdown)
            _join(address)
        else:
            home = tempfile.mkdtemp(prefix="raysearch-")
            # Some of Ray's processes outlive a driver that is killed.
            reaper = stack.enter_context(closing(Reaper(home)))
            # Last of all: a Ray that is still running aborts when it finds no token.
            stack.callback(_forget_token)
            stack.callback(reaper.end_all)
            stack.callback(ray.shutdown)
            _start_embedded(Path(home))
        if callable(on_termination) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_termination)
        yield f"the Ray cluster at {address}" if address else EMBEDDED_RAY


def _join(address: str) -> None:
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise ClusterError(f"cannot join the Ray cluster at {address}: {error}") from error


def _forget_token() -> None:
    """Ray keeps the first token that it reads, and would offer it to every later cluster of this process."""
    # Ray has tokens from 2.52 on.
    if loader := getattr(ray._raylet, "AuthenticationTokenLoader", None):
        loader.instance().reset_cache()


def _start_embedded(home: Path) -> None:
    # Ray read the variable for this when it was imported.
    ray_constants.ENABLE_RAY_CLUSTER = False
    # Without SPT_NOENV, a worker's new title overwrites the environment by which the reaper knows it.
    marks = {SCRATCH_VARIABLE: str(home), "SPT_NOENV": "1"}
    with environment({**loopback_variables(home), **marks, "RAY_AUTH_TOKEN": secrets.token_hex(32)}):
        _forget_token()
        ray.init(
            "local",
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
