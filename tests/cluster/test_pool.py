import json
from pathlib import Path

import jsonschema
import pytest
import ray
import yaml

from raysearch.cluster.offer import Autoscaler
from raysearch.cluster.pool import Pool, find_pool
from raysearch.cluster.variables import rank_variables
from raysearch.job.presets import preset_for


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([{"CPU": 64}, {"CPU": 96, "NPU": 8}, {"CPU": 96, "NPU": 8}, {"GPU": 8}], Pool("npu", 2, 8)),
        ([{"CPU": 64, "GPU": 4}, {"GPU": 1}, {"GPU": 1}], Pool("cuda", 1, 4)),
        ([{"CPU": 2}], Pool("cpu", 1, 2)),
    ],
)
def test_npus_come_before_gpus_and_gpus_before_cores(monkeypatch, nodes, expected):
    listed = [{"Alive": True, "NodeID": "", "Resources": resources} for resources in nodes]
    monkeypatch.setattr("raysearch.cluster.pool.find_autoscaler", Autoscaler)
    monkeypatch.setattr(ray, "nodes", lambda: [*listed, {"Alive": False, "Resources": {"NPU": 64}}])
    assert find_pool(None, 300).bundles == expected.bundles


def test_no_more_devices_are_held_than_the_job_would_use():
    pool = Pool("npu", 16, 8)
    assert [pool.trimmed(n, None).bundles for n in (2, 16)] == [[{"NPU": 2}], [{"NPU": 8}] * 2]
    assert pool.trimmed(1024, None).bundles == pool.bundles


def test_ascend_ids_are_sorted_as_numbers(monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "10,2,9")
    assert rank_variables("npu", on_one_node=True)["ASCEND_RT_VISIBLE_DEVICES"] == "2,9,10"


@pytest.mark.parametrize(
    ("kind", "name", "preset", "exact"),
    [
        ("npu", "Ascend910B3", "ascend-910b", True),
        ("npu", "Ascend910_9382", "ascend-910c", True),
        ("cuda", "NVIDIA H100 80GB HBM3", "h100", True),
        ("cuda", "NVIDIA L40S", "a100", False),
    ],
)
def test_a_detected_device_gets_its_preset(kind, name, preset, exact):
    found, is_exact = preset_for(kind, name)
    assert (found.name, is_exact) == (preset, exact)


def test_the_cluster_file_meets_rays_schema():
    schema = json.loads((Path(ray.__file__).parent / "autoscaler" / "ray-schema.json").read_text())
    config = yaml.safe_load((Path(__file__).parents[2] / "cluster.yaml").read_text())
    jsonschema.validate(config, schema)
    assert all("NPU" in config[f"{role}_start_ray_commands"][-1] for role in ("head", "worker"))
