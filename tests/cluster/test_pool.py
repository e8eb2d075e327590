import json
from dataclasses import replace
from pathlib import Path

import jsonschema
import pytest
import ray
import yaml

from raysearch.cluster.autoscaler import Autoscaler, read_autoscaler
from raysearch.cluster.placement import check_wait
from raysearch.cluster.pool import Pool, find_pool
from raysearch.cluster.variables import device_variables
from raysearch.errors import ClusterError, NoDevicesError
from raysearch.job.presets import preset_for

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([{"CPU": 64}, {"CPU": 96, "NPU": 8}, {"CPU": 96, "NPU": 8}, {"GPU": 8}], Pool("npu", 2, 8)),
        ([{"CPU": 64, "GPU": 4}, {"GPU": 1}, {"GPU": 1}], Pool("cuda", 1, 4)),
        ([{"CPU": 2}], Pool("cpu", 1, 2)),
    ],
)
def test_npus_come_before_gpus_and_gpus_before_cores(monkeypatch, nodes, expected):
    cluster_of(monkeypatch, nodes)
    assert find_pool(None, 300).bundles == expected.bundles


def cluster_of(monkeypatch, nodes, autoscaler=None):
    listed = [{"Alive": True, "NodeID": str(i), "Resources": resources} for i, resources in enumerate(nodes)]
    monkeypatch.setattr("raysearch.cluster.pool.find_autoscaler", lambda: autoscaler or Autoscaler())
    monkeypatch.setattr(ray, "nodes", lambda: [*listed, {"Alive": False, "Resources": {"NPU": 64}}])


def test_nodes_of_two_models_are_not_mixed(monkeypatch):
    a100, h100 = ({"GPU": 8, f"accelerator_type:{name}": 1} for name in ("A100", "H100"))
    cluster_of(monkeypatch, [a100, h100, h100])
    assert find_pool(None, 300).bundles == [{"GPU": 8, "accelerator_type:H100": 0.001}] * 2


def test_the_resource_name_is_apart_from_the_adapter(monkeypatch):
    cluster_of(monkeypatch, [{"CPU": 96, "GPU": 8}, {"CPU": 96, "Ascend": 4}])
    named = find_pool("npu", 300, resource="Ascend")
    assert (named.adapters, named.bundles) == (("npu",), [{"Ascend": 4}])
    assert "npu" in find_pool(None, 300).adapters
    with pytest.raises(ClusterError, match=r"no NPU .* offers Ascend, CPU, GPU: --resource"):
        find_pool("npu", 300)


def test_nodes_that_the_autoscaler_could_add_count_up_to_the_users_limit(monkeypatch):
    types = {"head": {"resources": {"CPU": 8}}, "npu": {"resources": {"NPU": 8}, "max_workers": 6}}
    config = {"max_workers": 4, "head_node_type": "head", "available_node_types": types}
    cluster_of(monkeypatch, [{"CPU": 8}], read_autoscaler(config))
    assert [find_pool(None, 300, max_nodes=most).nodes for most in (None, 3, 9)] == [4, 3, 4]
    with pytest.raises(NoDevicesError, match=r"5 node.* of 8 NPU are needed, .* only 4"):
        check_wait(replace(find_pool(None, 300), nodes=5), 0)


def test_no_more_devices_are_held_than_the_job_would_use():
    pool = Pool("npu", 16, 8)
    assert [pool.trimmed(n, None).bundles for n in (2, 16)] == [[{"NPU": 2}], [{"NPU": 8}] * 2]
    assert pool.trimmed(1024, None).bundles == pool.bundles


def test_ascend_ids_are_sorted_as_numbers(monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "10,2,9")
    assert device_variables("npu", on_one_node=True)["ASCEND_RT_VISIBLE_DEVICES"] == "2,9,10"


@pytest.mark.parametrize(
    ("kind", "name", "preset", "exact"),
    [
        ("npu", "Ascend910B3", "ascend-910b3", True),
        ("npu", "Ascend910_9382", "ascend-910-9382", True),
        ("cuda", "NVIDIA H100 80GB HBM3", "h100", True),
        ("cuda", "NVIDIA L40S", "a100", False),
    ],
)
def test_a_detected_device_gets_its_preset(kind, name, preset, exact):
    found, is_exact = preset_for(kind, name)
    assert (found.name, is_exact) == (preset, exact)


@pytest.mark.parametrize("name", ["cluster.yaml", "experiments/autoscaling.yaml"])
def test_the_cluster_files_meet_rays_schema(name):
    schema = json.loads((Path(ray.__file__).parent / "autoscaler" / "ray-schema.json").read_text())
    jsonschema.validate(yaml.safe_load((ROOT / name).read_text()), schema)


def test_the_ascend_cluster_file_offers_npus():
    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    assert all("NPU" in config[f"{role}_start_ray_commands"][-1] for role in ("head", "worker"))
