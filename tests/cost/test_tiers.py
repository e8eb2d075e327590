"""Racks and superpods: which groups stay in one, what they cost, and how a user describes them."""

import numpy as np
import pytest

from predictors import CommunicationTimePredictor
from raysearch.commands.predict import predict
from raysearch.cost.links import fitted_collectives, members_by_tier
from raysearch.errors import InputError
from raysearch.inputs.jobs import job_to_plan
from raysearch.inputs.measured import learned_from, read_measured
from raysearch.inputs.request import read_hardware, read_request
from raysearch.job.presets import PRESETS
from raysearch.journal.records import CollectiveProbe

GB200, GATHER = PRESETS["gb200"], CommunicationTimePredictor.KINDS.index("all_gather")


@pytest.mark.parametrize(
    ("size", "stride", "world_size", "in_a_rack"),
    [
        (64, 1, 256, 64),  # 64 of each of four racks
        (32, 2, 1024, 32),
        (128, 1, 256, 64),
        (4, 64, 256, 1),
        (24, 1, 144, 24),  # two whole racks
        (16, 1, 144, 8),  # and so the fifth group has 8 in each
        (16, 4, 64, 16),
    ],
)
def test_a_job_takes_an_equal_share_of_each_rack(size, stride, world_size, in_a_rack):
    assert members_by_tier(GB200.network(), False, size, stride, world_size)[1] == in_a_rack


def gather_s(hardware, payload_bytes, size, stride=1, timed=()):
    *inner, _ = members_by_tier(hardware.network(), False, size, stride, size * stride)
    return fitted_collectives(hardware, timed).predict([[GATHER, payload_bytes, size, *inner]])[0]


def test_a_superpod_is_as_wide_as_its_nodes_and_roce_is_not():
    pod, roce = (gather_s(PRESETS[name], 1e13, 8, stride=16) for name in ("ascend-910c", "ascend-910c-roce"))
    assert pod == pytest.approx(7 / 8 * 1e13 / (196e9 * 0.7), rel=0.01)
    assert roce == pytest.approx(7 / 8 * 1e13 / (24.5e9 * 0.6), rel=0.01)


def test_a_call_pays_the_latency_of_the_widest_tier_that_it_crosses():
    hardware = GB200.replace(collective_us=10, network_us=30)
    pairs_us = [1e6 * gather_s(hardware, 1, 2, stride) for stride in (1, 4, 64)]
    assert pairs_us == pytest.approx([10, 12, 40], rel=0.01)


def probes(hardware, beyond, stride):
    """As that hardware would time them."""
    for nodes in (2, 4):
        for payload_bytes in (2**12, 2**20, 2**25, 2**29):
            sizes = {"payload_bytes": payload_bytes, "group_size": nodes, "per_node": 1, "beyond": beyond}
            yield CollectiveProbe(op="all_gather", **sizes), gather_s(hardware, payload_bytes, nodes, stride)


def test_each_tier_learns_from_its_own_probes():
    truth = GB200.replace(tiers=[{"devices": 72, "gb_per_s": 200, "latency_us": 2}], inter_node_gb_per_s=100)
    inside = list(probes(truth, 0, 4))
    assert gather_s(GB200, 2**28, 4, 64, inside) == pytest.approx(gather_s(GB200, 2**28, 4, 64), rel=0.15)
    for stride in (4, 64):
        learned_s = gather_s(GB200, 2**28, 3, stride, [*inside, *probes(truth, 72, 64)])
        assert learned_s == pytest.approx(gather_s(truth, 2**28, 3, stride), rel=0.1)


def test_probes_find_that_servers_are_in_no_superpod():
    roce = PRESETS["ascend-910c-roce"]
    learned_s = gather_s(PRESETS["ascend-910c"], 2**28, 8, 16, probes(roce, 0, 16))
    assert learned_s == pytest.approx(gather_s(roce, 2**28, 8, 16), rel=0.1)


def test_the_exported_predictor_keeps_its_four_parts():
    tiered = CommunicationTimePredictor(tier_bytes_per_s=[1e11]).fit(np.zeros((0, 5)), [])
    plain = CommunicationTimePredictor(network_bytes_per_s=1e11).fit(np.zeros((0, 4)), [])
    assert len(plain.multipliers_) == 4
    assert tiered.contributions([[0, 1e8, 16, 8, 16]]) == pytest.approx(
        plain.contributions([[0, 1e8, 16, 8]])
    )


def test_a_job_file_describes_its_own_tiers(tmp_path):
    (tmp_path / "job.yaml").write_text(
        "model: {num_layers: 2, hidden_size: 256, num_attention_heads: 4, "
        "ffn_hidden_size: 512, vocab_size: 512}\n"
        "seq_length: 128\nglobal_batch_size: 256\n"
        "hardware: {base: h100, tiers: [{devices: 128, gb_per_s: 60}, {devices: 32, gb_per_s: 200}]}\n"
    )
    request, _ = read_request(str(tmp_path / "job.yaml"), {})
    network = job_to_plan(request, request.hardware, 256).hardware.network()
    assert [(tier.devices, tier.gb_per_s) for tier in network[:-1]] == [(8, 450), (32, 200), (128, 60)]


@pytest.mark.parametrize(
    ("tiers", "message"),
    [
        ([{"devices": 4, "gb_per_s": 99}], "4 devices does not hold two or more whole nodes of 8"),
        ([{"devices": 36, "gb_per_s": 99}], "36 devices does not hold two or more whole nodes of 8"),
        ([{"devices": 72, "gb_per_s": 99}, {"devices": 128, "gb_per_s": 70}], "128 devices .* ones of 72"),
        ([{"devices": 32}], "gb_per_s"),
        ({"devices": 32, "gb_per_s": 99}, "tiers is .*: should be a list"),
        ([{"devices": 32, "gb_per_s": 99, "latency": 3}], "latency"),
    ],
)
def test_a_wrong_tier_is_named(tiers, message):
    with pytest.raises(InputError, match=message):
        read_hardware({"base": "h100", "tiers": tiers})


def table(folder, *domains):
    header = "device,devices_per_node,nvlink_domain,world_size,tp,num_layers,hidden_size,num_attention_heads,"
    header += "vocab_size,seq_length,global_batch_size,micro_batch_size,step_time_s"
    rows = [f"GB200,4,{domain},16,8,8,8192,64,32000,4096,16,1,0.5" for domain in domains]
    (folder / "runs.csv").write_text("\n".join([header, *rows]))
    return folder / "runs.csv"


def test_a_row_is_predicted_in_its_own_nvlink_domain(tmp_path):
    *rows, wrong = predict(table(tmp_path, "", 72, 36, 8, 4, 10)).rows
    usual, rack, half, pair, node = (row["step_time_s"] for row in rows)
    assert [rack, half] == pytest.approx([usual, usual]) and half * 1.001 < pair < node
    assert "is 10, which is not whole nodes of 4" in wrong["refused"]


def test_a_row_that_crossed_other_links_teaches_no_time(tmp_path):
    learned = learned_from(read_measured([table(tmp_path, 72, 36, 4)]), GB200)
    assert len(learned.measurements) == 2
    assert [each.reason for each in learned.set_aside] == ["its nvlink_domain is 4, not 72"]


def test_only_an_all_to_all_over_the_network_pays_for_its_collisions():
    kinds = [GATHER, CommunicationTimePredictor.KINDS.index("all_to_all")]
    predictor = fitted_collectives(
        PRESETS["h100"].replace(network_efficiency=0.8, exchange_efficiency=0.5), ()
    )
    seconds = predictor.predict([[kind, 1e13, 2, local] for local in (1, 2) for kind in kinds])
    assert seconds[:2] == pytest.approx([5e12 / 40e9, 5e12 / 20e9], rel=0.01)
    assert seconds[2] == pytest.approx(seconds[3])


def test_the_power_limit_slows_16_bit_products_and_leaves_the_peak():
    limited = GB200.replace(
        compute_efficiency=0.8, attention_efficiency=0.6, sustained_clock=0.9, sustained_half_tflops=1500
    )
    assert (limited.sustained_flops("bf16"), limited.peak_flops("bf16")) == (1500e12, 2500e12)
    assert limited.sustained_flops("bf16", attention=True) == pytest.approx(2500e12 * 0.6 * 0.9)
    assert limited.sustained_flops("fp8") == pytest.approx(2500e12 * 0.8 * 0.9)
