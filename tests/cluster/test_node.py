"""The node's actor is quick to start and to answer."""

import subprocess
import sys

import pytest
import ray

from raysearch.cluster.command import NODES_PYTHON, Command
from raysearch.cluster.placement import reserve
from raysearch.cluster.pool import find_pool
from raysearch.cluster.ranks import Ranks


@pytest.fixture(scope="module")
def actor(two_nodes):
    pool = find_pool(None, 120).trimmed(1, None)
    with reserve(pool, "test") as group:
        ranks = Ranks(pool, group, [0], "test")
        ranks.hosts(120)
        ranks.start(Command((NODES_PYTHON, "-c", "input()")))
        yield ranks
        ranks.stop(0)
        ranks.close()


def test_its_module_needs_nothing_that_ray_has_not_loaded():
    code = """
import sys, ray
before = set(sys.modules)
import raysearch.cluster.node
print(*(name for name in set(sys.modules) - before if name.split(".")[0] not in sys.stdlib_module_names))
"""
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {name for name in loaded if not name.startswith("raysearch.cluster")} == {"raysearch"}


def test_a_running_actor_has_loaded_no_large_library(actor):
    def large(node):
        return repr(node), [name for name in ("numpy", "pyarrow", "pydantic") if sys.modules.get(name)]

    call = actor._nodes[0].__ray_call__.remote(large)
    assert ray.get(call) == ("raysearch test, ranks 0-0 of 1", [])


def test_a_task_does_not_queue_behind_the_wait_for_events(actor, monkeypatch):
    # As when another node of the gang has answered first: this one's wait is still open.
    with monkeypatch.context() as patch:
        patch.setattr(ray, "wait", lambda calls, timeout: ([], calls))
        assert actor.poll(600) == []
    actor.send("the line that the rank waits for")
    assert actor.poll(60) == [(0, 0)]


def test_an_actor_ends_when_its_parent_is_killed():
    actor = (
        "from raysearch.cluster.reaper import *; end_with_the_raylet(); print(flush=True); time.sleep(600)"
    )
    raylet = subprocess.Popen(
        ["sh", "-c", '"$@"; :', "-", sys.executable, "-c", actor], stdout=subprocess.PIPE
    )
    raylet.stdout.readline()
    raylet.kill()
    # The pipe closes only once the actor has ended too.
    assert raylet.communicate(timeout=60)[0] == b""
