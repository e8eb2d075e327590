import numpy as np
import pytest

from raysearch.cost.estimator import Estimator
from raysearch.cost.terms import SWAP
from raysearch.errors import InputError
from raysearch.job.layouts import Layouts
from raysearch.space.limits import broken_limits
from raysearch.space.rules import why_illegal
from raysearch.workload.features import SAVERS
from tests.workload.features.megatron_jobs import (
    DENSE,
    EXPERTS,
    HIDDEN,
    LATENT,
    LAYERS,
    TOKENS,
    saved_bytes,
    script,
)

LIST = "--fine-grained-activation-offloading --offload-modules"
RECOMPUTED = "--recompute-granularity selective --recompute-modules layernorm moe_act"


@pytest.mark.parametrize(
    ("flags", "modules", "elements"),
    [
        ("", "expert_fc1", 2 * HIDDEN),
        ("", "moe_act mlp_norm", 2 * 2 * 1024 + HIDDEN),
        (RECOMPUTED, "moe_act mlp_norm", 2 * 2 * 1024 + HIDDEN),
        ("", "qkv_linear", 2 * HIDDEN),
    ],
)
def test_all_but_two_layers_of_these_elements_leave_the_device(flags, modules, elements):
    saved = saved_bytes(f"{EXPERTS} {flags}", f"{LIST} {modules}")
    assert saved == pytest.approx((LAYERS - 2) * TOKENS * elements * 2, rel=0.005)


def test_attentions_output_leaves_only_once_the_projection_has_let_go_of_it_too():
    alone, both = (saved_bytes(DENSE, f"{LIST} core_attn {more}") for more in ("", "attn_proj"))
    assert both - alone == (LAYERS - 2) * TOKENS * HIDDEN * 2


def test_the_search_keeps_the_scripts_list_whole_or_drops_it():
    own = script(f"{EXPERTS} {LIST} moe_act expert_fc1")
    assert {name for name in own.offered if "offload" in name} == {"offload_moe_act", "offload_expert_fc1"}
    assert not any("offload" in name for name in script(EXPERTS).offered)
    assert own.written(pp=2, dp=4).values("offload-modules") == ("moe_act", "expert_fc1")
    dropped = own.written(offload_moe_act=0, offload_expert_fc1=0)
    assert not dropped.has("fine-grained-activation-offloading", "offload-modules")
    assert broken_limits(own.job.limits, own.job.workload, own.layout.with_settings({"offload_moe_act": 0}))


def test_each_further_whole_layer_saves_the_same_and_only_the_first_few_are_hidden():
    runs = [script(f"{DENSE} --cpu-offloading-num-layers {count}").estimate for count in (1, 3, 5)]
    few, more, most = (run.peak_allocated_gib for run in runs)
    assert few - more == pytest.approx(more - most) and few > more
    few, more, most = (run.step_time_s for run in runs)
    assert 0 < more - few <= (most - more) * 1.001


def test_whole_layers_on_their_way_to_the_host_take_no_room():
    none, one, two = (script(f"{DENSE} --cpu-offloading-num-layers {n}").estimate for n in range(3))
    first, second = (a.peak_allocated_gib - b.peak_allocated_gib for a, b in ((none, one), (one, two)))
    assert first == pytest.approx(second) and first > 0


def test_a_copy_hides_behind_all_of_its_block_and_not_only_the_products():
    own = script(f"{EXPERTS} {LIST} expert_fc1")
    copied_gb = 2 * LAYERS * 4 * TOKENS * 2 * HIDDEN * 2 / 1e9

    def exposed_share(gb_per_s):
        estimator = Estimator(own.job.hardware.replace(host_link_gb_per_s=gb_per_s), "bf16")
        terms = estimator.path(estimator.costs(own.job.workload, Layouts.of([own.layout]))).terms()
        return terms[SWAP].item() / (copied_gb / gb_per_s)

    # At 60 GB/s a layer's copy takes 560 us, and its experts' forward products 145.
    assert exposed_share(60) == pytest.approx(0.1)
    assert exposed_share(1) > 0.9


def test_whole_layers_are_written_back_and_refused_where_megatron_refuses_them():
    own = script(f"{DENSE} --cpu-offloading-num-layers 3")
    assert own.written(cpu_offloading_num_layers=0).get("cpu-offloading-num-layers") == "7"
    assert not own.written(cpu_offloading=0, cpu_offloading_num_layers=0).has("cpu-offloading-num-layers")
    for settings in ({"pp": 2, "dp": 4}, {"recompute_mlp": 1}):
        assert "--cpu-offloading" in why_illegal(own.job.workload, own.layout.with_settings(settings))
    with pytest.raises(InputError, match="should be below the model's 8 layers"):
        script(f"{DENSE} --cpu-offloading-num-layers 8")


def test_no_saver_shortens_a_step_or_leaves_more_saved_whatever_the_others_are():
    own = script(f"{LATENT} --moe-layer-freq [0]*2+[1]*6 --use-precision-aware-optimizer")
    names = [each.name for each in SAVERS if "megatron" in each.spelling]
    tops = np.array([50 if name == "optimizer_offload" else 1 for name in names])
    drawn = np.random.default_rng(0).integers(2, size=(12, len(names))) * tops
    estimator = Estimator(own.job.hardware, "bf16")

    def costs(values):
        x = Layouts.of([own.layout] * len(values)).with_(**dict(zip(names, values.T, strict=True)))
        return estimator.costs(own.job.workload, x)

    before, higher = costs(drawn.repeat(len(names), 0)), np.maximum(drawn[:, None], np.diag(tops))
    after = costs(higher.reshape(-1, len(names)))
    assert (after.footprints.saved_bytes <= before.footprints.saved_bytes).all()
    slower, faster = ([each.step_time_s for each in estimator.estimates(c)] for c in (after, before))
    assert (np.array(slower) >= np.array(faster) * (1 - 1e-9)).all()
