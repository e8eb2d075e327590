"""FP8, MXFP8 and NVFP4: what they keep, send and take, and the layouts that they allow."""

import numpy as np
import pytest

from raysearch.cost.estimator import Estimator
from raysearch.cost.memory import state_bytes
from raysearch.cost.terms import CAST, MATMUL, NARROW_MATMUL
from raysearch.errors import InputError
from raysearch.frameworks.flags import framework_args
from raysearch.inputs.jobs import job_to_plan
from raysearch.inputs.request import read_request
from raysearch.job import Layout
from raysearch.job.arguments import Arguments
from raysearch.job.layouts import Layouts
from raysearch.job.mixers import DeltaNet
from raysearch.job.presets import PRESETS
from raysearch.space.limits import broken_limits
from raysearch.workload.features.precision import Precision
from tests.workload.features.megatron_jobs import DENSE, EXPERTS, FFN, HIDDEN, LAYERS, TOKENS, Script

FP8, NVFP4 = "--fp8-format hybrid", "--fp4-format e2m1"
TENSORWISE, BLOCKWISE, MXFP8 = (f"{FP8} --fp8-recipe {each}" for each in ("tensorwise", "blockwise", "mxfp8"))
SP = "--tensor-model-parallel-size 2 --sequence-parallel"
FSDP = "--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads_params --ckpt-format fsdp_dtensor"
IN_A_LAYER = 4 * HIDDEN**2 + 3 * HIDDEN * FFN
"""The weights of its four linear layers."""


def script(flags, device="b200", model=DENSE):
    request, _ = read_request(f"torchrun --nproc_per_node 8 pretrain_gpt.py {model} {flags}".split(), {})
    return Script(request.launch, job_to_plan(request, PRESETS[device], 8))


def costs_of(flags, device="b200", model=DENSE):
    own = script(flags, device, model)
    estimator = Estimator(own.job.hardware, own.job.workload.precision)
    return estimator.costs(own.job.workload, Layouts.of([own.layout]))


def terms_of(flags, device="b200", model=DENSE):
    costs = costs_of(flags, device, model)
    return Estimator(costs.hardware, costs.workload.precision).path(costs).terms()[:, 0]


def payloads(costs, kind, name):
    calls = (call for block, _ in costs.all_work() for call in block.collectives)
    return [float(np.max(c.payload.bytes)) for c in calls if (c.kind, c.payload.name) == (kind, name)]


@pytest.mark.parametrize(
    ("flags", "device", "more_bytes"),
    [
        (FP8, "h100", 2),
        (FP8, "b200", 1),
        (BLOCKWISE, "h100", 2 * (1 + 4 / 128)),
        (MXFP8, "b200", 2 * (1 + 1 / 32)),
        (NVFP4, "b200", 2 * 9 / 16),
        (f"{FP8} --fp8-param-gather", "h100", 0),
        (f"{FP8} --fp8-param-gather", "b200", -1),
        (f"{NVFP4} --fp4-param-gather", "b200", 2 * 9 / 16 - 2),
        (f"{TENSORWISE} --first-last-layers-bf16 --num-layers-at-end-in-bf16 3", "b200", 4 / LAYERS),
    ],
)
def test_the_layers_weights_have_narrow_copies(flags, device, more_bytes):
    wide, narrow = (state_bytes(costs_of(each, device))["weights"].item() for each in ("", flags))
    assert (narrow - wide) / (LAYERS * IN_A_LAYER) == pytest.approx(more_bytes)


def test_fsdp_shards_and_gathers_narrow_weights_only_if_they_are_the_parameters():
    wide, cached, narrow = (
        costs_of(f"{FSDP} {more}", "h100") for more in ("", FP8, f"{FP8} --fp8-param-gather")
    )
    sizes = [state_bytes(each)["weights"].item() / (LAYERS * IN_A_LAYER) for each in (wide, cached, narrow)]
    assert np.subtract(sizes[1:], sizes[0]) == pytest.approx([2, -1 / 8])
    gathered = [sum(payloads(each, "all_gather", "weights")) for each in (wide, cached, narrow)]
    assert np.subtract(gathered[1:], gathered[0]) == pytest.approx([0, -IN_A_LAYER])


@pytest.mark.parametrize(("flags", "saved_bytes"), [(FP8, 1), (MXFP8, 0)])
def test_zero_gathers_narrow_weights_except_mxfp8s(flags, saved_bytes):
    (wide,), (narrow,) = (
        payloads(costs_of(each), "all_gather", "weights") for each in (flags, f"{flags} --fp8-param-gather")
    )
    assert (wide - narrow) / (LAYERS * IN_A_LAYER) == pytest.approx(saved_bytes, abs=1e-3)


@pytest.mark.parametrize(
    ("flags", "saved_per_token"),
    [
        # Attention keeps its own output, and under this recipe the projection keeps a narrow copy too.
        (FP8, 2 * HIDDEN + FFN - HIDDEN),
        (TENSORWISE, 2 * HIDDEN + FFN),
        (NVFP4, (2 * HIDDEN + FFN) * (2 - 9 / 16)),
    ],
)
def test_linear_layers_save_narrow_inputs(flags, saved_per_token):
    wide, narrow = (costs_of(each).footprints.saved_bytes[1].item() for each in ("", flags))
    assert (wide - narrow) / TOKENS == pytest.approx(saved_per_token)


def test_an_offload_moves_the_narrow_tensors():
    wide, narrow = (costs_of(f"--cpu-offloading-num-layers 2 {each}") for each in ("", TENSORWISE))
    assert (wide.footprints.host_bytes - narrow.footprints.host_bytes)[1] == TOKENS * (2 * HIDDEN + FFN)


def test_sequence_parallelism_gathers_narrow_inputs_and_scatters_wide_outputs():
    costs, whole = costs_of(f"{SP} {FP8}"), TOKENS * HIDDEN
    # The last is the output layer's.
    assert payloads(costs, "all_gather", "input") == [whole, whole, 2 * whole]
    assert payloads(costs, "reduce_scatter", "output") == [2 * whole, 2 * whole]


def test_products_and_casts_have_terms_of_their_own():
    wide, delayed, tensorwise, blockwise = (
        terms_of(each, "h100") for each in ("", FP8, TENSORWISE, BLOCKWISE)
    )
    assert wide[NARROW_MATMUL] == wide[CAST] == delayed[MATMUL] == 0
    assert 0.5 < delayed[NARROW_MATMUL] / wide[MATMUL] < 0.7
    assert blockwise[NARROW_MATMUL] > delayed[NARROW_MATMUL] == tensorwise[NARROW_MATMUL]
    assert tensorwise[CAST] > delayed[CAST] > 0
    assert terms_of(NVFP4)[NARROW_MATMUL] < terms_of(MXFP8)[NARROW_MATMUL]


def test_experts_are_narrow_and_their_router_is_not():
    operators = {
        module.name: module.operators[0].precision
        for block, _ in costs_of(MXFP8, model=EXPERTS).layers.sublayers
        for module in block.named("router", "fc1", "experts' fc2", "output layer")
    }
    assert operators == {"router": "bf16", "fc1": "mxfp8", "experts' fc2": "mxfp8", "output layer": "bf16"}


def test_mindspeed_keeps_each_micro_batchs_narrow_weights_unless_it_reuses_them():
    flags = f"--use-flash-attn --use-fused-rmsnorm {MXFP8}"
    each_time, reused = (
        costs_of(f"{flags} {more}", "ascend-950") for more in ("", "--fp8-reuse-quantized-weight")
    )
    more = (each_time.footprints.saved_bytes - reused.footprints.saved_bytes)[1].item()
    assert more == pytest.approx(IN_A_LAYER * (1 + 1 / 32))
    assert state_bytes(reused)["weights"] > state_bytes(each_time)["weights"]


@pytest.mark.parametrize(
    "flags",
    [
        FP8,
        f"{BLOCKWISE} --first-last-layers-bf16 --num-layers-at-start-in-bf16 0",
        f"{MXFP8} --fp8-param-gather --reuse-grad-buf-for-mxfp8-param-ag",
        f"{NVFP4} --fp4-param-gather",
    ],
)
def test_the_flags_read_back(flags):
    own = script(flags)
    words = framework_args("megatron", own.job.workload, own.layout)
    assert script(" ".join(words)).job.workload.stack.features == own.job.workload.stack.features
    assert own.job.workload.is_narrow and not own.job.workload.stack.unmodelled


@pytest.mark.parametrize(
    ("flags", "settings", "reason"),
    [
        (f"{BLOCKWISE} --ffn-hidden-size 11008", {"tp": 4}, "width of 11,008 to be a multiple of 128"),
        (f"{MXFP8} --ffn-hidden-size 11008", {"tp": 8}, None),
        (f"{BLOCKWISE} --ffn-hidden-size 11008 --tensor-model-parallel-size 4", {"tp": 4}, None),
        (f"{BLOCKWISE} --seq-length 512", {"tp": 8, "sequence_parallel": True}, "part of a sequence"),
        (f"{BLOCKWISE} --seq-length 512", {"tp": 8}, None),
        (BLOCKWISE, {"tp": 2, "sequence_parallel": True, "tp_overlap": True}, "no tp overlap in blockwise"),
        (NVFP4, {"tp": 2, "sequence_parallel": True, "tp_overlap": True}, "no tp overlap in nvfp4"),
        (MXFP8, {"tp": 2, "sequence_parallel": True, "tp_overlap": True}, None),
        (FP8, {"recompute_layernorm": 1}, "delayed recipe"),
        (f"{FP8} --fp8-param-gather", {"dp": 8, "zero_stage": 0}, "fp8-param-gather"),
    ],
)
def test_limits(flags, settings, reason):
    job, layout = script(flags).job, Layout(zero_stage=1).with_settings(settings)
    reasons = "; ".join(limit.because for limit in broken_limits(job.limits, job.workload, layout))
    assert reason in reasons if reason else not reasons


@pytest.mark.parametrize(
    ("flags", "device", "message"),
    [
        (FP8, "a100", "a100 has no matrix products in fp8. Train in bf16"),
        (FP8, "ascend-910c", "ascend-910c has no matrix products in fp8"),
        (MXFP8, "h100", "no matrix products in mxfp8. Train in fp8"),
        (f"{FP8} {NVFP4}", "b200", "both --fp8-format and --fp4-format"),
        (f"{FP8} --fp8-recipe late", "b200", "--fp8-recipe is 'late'"),
        (f"{FP8} --first-last-layers-bf16", "b200", "--fp8-recipe delayed"),
    ],
)
def test_what_cannot_run_is_refused(flags, device, message):
    with pytest.raises(InputError, match=message):
        script(flags, device)


def test_the_local_layers_have_no_fp8():
    assert not script(f"{FP8} --transformer-impl local", "a100").job.workload.is_narrow


def test_a_delta_nets_projection_is_split_in_whole_blocks():
    job = script(FP8).job
    net = {"key_heads": 16, "value_heads": 32, "key_head_dim": 128, "value_head_dim": 128, "conv_kernel": 4}
    model = job.workload.model.model_copy(update={"delta_net": DeltaNet(**net)})
    workload = job.workload.model_copy(update={"model": model})
    limits = list(Precision().limits(job.model_copy(update={"workload": workload}), Arguments(())))
    broken = [broken_limits(limits, job.workload, Layout(tp=tp)) for tp in (4, 8)]
    assert not broken[0] and "width of 12,352" in broken[1][0].because
