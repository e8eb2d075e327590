"""Each tier that a job can use is probed on nodes that really are in it."""

import sys

import pytest

from raysearch.cluster.metrics import Metrics
from raysearch.cluster.placement import reserve
from raysearch.cluster.pool import Pool, find_pool
from raysearch.cluster.racks import RACK_LABEL, Racks, in_rack_order
from raysearch.cluster.rank_code import warm_ranks
from raysearch.cluster.start import environment, loopback_variables
from raysearch.cost.estimator import Estimator
from raysearch.job import FrameworkOptions, Job, Layout, Model, Workload
from raysearch.job.layouts import Layouts
from raysearch.job.presets import PRESETS
from raysearch.journal.records import CollectiveProbe
from raysearch.journal.store import open_journal
from raysearch.profiling.probes import Probes, choose_probes
from raysearch.profiling.profiler import profiler_on
from raysearch.profiling.recorder import Recorder
from raysearch.profiling.trainer import Trainer
from raysearch.progress import Progress

MODEL = Model(num_layers=4, hidden_size=1024, num_attention_heads=16, ffn_hidden_size=4096, vocab_size=32000)
WORK = Workload(model=MODEL, seq_length=1024, global_batch_size=512, dtype="bf16", stack=FrameworkOptions())


def probed(devices, pool_nodes, layout):
    job = Job(name="job", workload=WORK, devices=devices, hardware=PRESETS["gb200"])
    prior, pool = Estimator(job.hardware, "bf16"), Pool("cuda", pool_nodes, 4)
    found = choose_probes(prior, job, Layouts.of([layout]), pool, 185).collectives
    return {(probe.op, probe.nodes, probe.beyond) for probe in found if probe.nodes > 1}


def test_a_call_is_probed_in_each_tier_that_it_crosses():
    assert probed(64, 16, Layout(dp=64)) == {("all_reduce", 16, 0)}
    assert probed(256, 64, Layout(dp=256)) == {("all_reduce", 16, 0), ("all_reduce", 4, 72)}
    assert probed(128, 32, Layout(dp=64, pp=2)) == {("all_reduce", 16, 0), ("send_recv", 2, 72)}


def nodes(count, racks=None):
    """Their addresses would be in another order as text."""
    labels = [{RACK_LABEL: rack} for rack in racks] if racks else [{}] * count
    return [
        {"NodeID": str(i), "NodeManagerAddress": f"192.0.2.{i}", "Labels": labels[i]}
        for i in reversed(range(count))
    ]


def test_without_labels_nodes_fill_the_racks_evenly_in_the_order_of_their_addresses():
    racks = Racks(nodes(32), PRESETS["gb200"])
    assert racks.apart(72) == [list(map(str, range(16))), list(map(str, range(16, 32)))]
    assert racks.apart(0) == [[str(i)] for i in range(16)]
    assert not Racks(nodes(18), PRESETS["gb200"]).are_several
    assert len(Racks(nodes(32), PRESETS["h100"]).apart(0)) == 32


def test_labels_name_the_smallest_tier_and_larger_ones_follow_their_order():
    tiers = [{"devices": 16, "gb_per_s": 200}, {"devices": 32, "gb_per_s": 100}]
    racks = Racks(nodes(8, "abcdabcd"), PRESETS["h100"].replace(tiers=tiers))
    assert racks.apart(16) == [["0", "4"], ["1", "5"]]
    assert racks.apart(32) == [["0", "4", "1", "5"], ["2", "6", "3", "7"]]


@pytest.fixture(scope="module")
def two_racks(tmp_path_factory):
    """A real Ray cluster on loopback: four nodes of one CPU device, which join from the racks in turn."""
    import ray
    from ray.cluster_utils import Cluster

    variables = loopback_variables(tmp_path_factory.mktemp("home"))
    with environment({**variables, "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}):
        cluster = Cluster()
        try:
            for rack in "abab":
                small = {"num_gpus": 0, "include_dashboard": False, "object_store_memory": 10**8}
                cluster.add_node(num_cpus=1, labels={RACK_LABEL: rack}, **small)
            ray.init(cluster.address, log_to_driver=False)
            yield {node["NodeID"]: node["Labels"][RACK_LABEL] for node in ray.nodes()}
        finally:
            ray.shutdown()
            cluster.shutdown()


@pytest.mark.slow
def test_each_tier_is_timed_between_nodes_that_it_joins(two_racks, tmp_path):
    tiers = [{"devices": 2, "gb_per_s": 1}, {"devices": 4, "gb_per_s": 0.7}]
    hardware = PRESETS["cpu"].replace(devices_per_node=1, tiers=tiers)
    inside, across, further = (
        CollectiveProbe(op="all_reduce", payload_bytes=1024, group_size=2, per_node=1, beyond=beyond)
        for beyond in (0, 2, 4)
    )
    ranks, ran_in = warm_ranks(sys.executable, None), {}
    with open_journal(tmp_path / "out") as journal:
        recorder = Recorder(journal, Progress(), Metrics("test"))
        with profiler_on(find_pool(None, 120), recorder, ranks) as profiler:
            measure = profiler._measure

            def watched(trainer, tracer, gang, task):
                for probe, outcome in measure(trainer, tracer, gang, task):
                    ran_in[probe] = "".join(two_racks[host.node_id] for host in gang.hosts)
                    yield probe, outcome

            profiler._measure = watched
            probes = Probes([], [inside, across, further], [])
            profiler.run(probes, Estimator(hardware, "fp32"), Trainer(ranks, sys.executable))
        measurements = journal.on(profiler.device.setup)
    assert ran_in == {inside: "aa", across: "abab"}
    assert [each.probe for each in measurements if each.settled] == [inside, across]
    assert [note for note in profiler.notes if "tier" in note] == [
        "links beyond a tier of 4 devices are the preset's, as the run had nodes in only one"
    ]


@pytest.mark.slow
def test_a_trials_ranks_are_numbered_rack_by_rack(two_racks):
    from ray.util.placement_group import placement_group_table

    pool = find_pool(None, 120)
    with reserve(pool, "test") as group:
        held = placement_group_table(group)["bundles_to_node_id"]
        assert [two_racks[held[bundle]] for bundle in in_rack_order(pool, group)] == list("aabb")
