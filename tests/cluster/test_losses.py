"""What is killed at a bad moment neither stalls a run, nor blames a device, nor leaves a process."""

import subprocess
import sys
from contextlib import closing

import psutil
import pytest
import ray
from ray.util.placement_group import placement_group_table

from raysearch.checks.cases import operator_case
from raysearch.checks.device_check import DeviceCheck
from raysearch.cluster import gang as gang_module
from raysearch.cluster.gang import Gang, StartError
from raysearch.cluster.placement import reserve
from raysearch.cluster.pool import Pool
from raysearch.cluster.rank_code import warm_ranks
from tests.users import new_user, wait_until

pytestmark = pytest.mark.slow


def test_a_rank_that_is_killed_in_the_check_fails_no_device(two_nodes):
    pool, check = Pool("cpu", 1, 1), DeviceCheck(None, quick=True)
    cases = [operator_case("linear", (size, 8, 8), "fp32", quick=True) for size in (8, 16)]
    with reserve(pool, "test") as group, closing(Gang(pool, group, [0], "test", warm_ranks())) as gang:
        assert not check.start(gang)
        children = psutil.Process().children(recursive=True)
        (rank,) = (
            each for each in children if each.status() != "zombie" and "raysearch.worker" in each.cmdline()
        )
        rank.kill()
        check.run(gang, cases)
    assert [(row.name, row.passed) for row in check.rows()] == [(case.name, True) for case in cases]


def test_a_gang_does_not_wait_for_a_node_that_another_gang_holds(two_nodes, monkeypatch):
    monkeypatch.setattr(gang_module, "START_TIMEOUT_S", 30)
    small = {"resources": {"rare": 1}, "include_dashboard": False, "object_store_memory": 10**8}
    nodes = {node.node_id: node for node in (two_nodes.add_node(num_cpus=0, **small) for _ in range(2))}
    pool = Pool("cpu", 1, 1, named_resource="rare")
    with reserve(pool, "test") as group, reserve(pool, "test"):
        two_nodes.remove_node(nodes.pop(placement_group_table(group)["bundles_to_node_id"][0]))
        wait_until(lambda: ray.cluster_resources()["rare"] == 1)
        gang = Gang(pool, group, [0], "test", warm_ranks())
        with closing(gang), pytest.raises(StartError, match="a node has left the cluster"):
            gang.start()
    two_nodes.remove_node(*nodes.values())


def test_a_shape_only_step_ends_with_a_driver_that_is_killed():
    with new_user() as user:
        (user.folder / "torch.py").write_text(
            f"open('{user.folder}/began', 'w'); import time; time.sleep(600)"
        )
        code = "from raysearch.search import confirm; confirm.work_of = int; confirm._traced_bytes([0])"
        paths = f"{user.folder}:{user.env.get('PYTHONPATH', '')}"
        driver = subprocess.Popen([sys.executable, "-c", code], env=user.env | {"PYTHONPATH": paths})
        wait_until((user.folder / "began").exists, 120)
        driver.kill()
        driver.wait()
        wait_until(lambda: not user.processes(), 60)
