"""The description of the work, held against what megatron-core really executes."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from raysearch.cluster.plans import training_plan
from raysearch.cost.estimator import Estimator
from raysearch.cost.memory import memory_parts
from raysearch.job import FrameworkOptions, LayerKind, Layout
from raysearch.job.layouts import Layouts
from raysearch.job.presets import PRESETS
from raysearch.workload.description import model_flops, parameter_count
from raysearch.workload.footprint import Footprint
from tests.models import DEEPSEEK, HYBRIDS, LLAMA, LLAMA_8B, TINY, workload

SP = {"tp": 2, "sequence_parallel": True}
CASES = [
    ("llama", {"dp": 2}, 0),
    ("llama", {"dp": 2, "zero_stage": 1, "recompute": "selective"}, 0),
    ("llama", {"tp": 2}, 0),
    ("llama", {**SP, "recompute": "full"}, 0),
    ("llama", {"tp": 4, "sequence_parallel": True}, 0),
    ("llama", {"cp": 2, "cp_method": "ulysses"}, 0),
    ("qwen", {"cp": 2, "cp_method": "all_gather"}, 0),
    ("qwen", {"pp": 2, "recompute": "full", "recompute_num_layers": 1}, 0),
    ("gpt", {"dp": 2}, 0),
    ("gpt", {**SP, "pp": 2, "first_stage_layers": 3, "last_stage_layers": 1}, 2),
    ("gpt", {"pp": 2, "vpp": 2}, 0),
    ("gemma", {"tp": 2}, 0),
    ("mixtral", {"dp": 2, "ep": 2}, 0),
    ("mixtral", {**SP, "etp": 1, "ep": 2}, 0),
    ("deepseek", {"dp": 4, "ep": 2, "zero_stage": 1}, 0),
    ("deepseek", {**SP, "pp": 2}, 0),
    ("halves", {"dp": 2}, 0),
    ("halves", {**SP, "pp": 2, "recompute": "full"}, 2),
    ("gated", SP, 0),
    ("bounded", {"dp": 2}, 0),
    ("bounded", {**SP, "pp": 2}, 0),
    ("windowed", {"dp": 2}, 0),
]
KINDS = {"allreduce": "all_reduce", "allgather": "all_gather", "reduce_scatter": "reduce_scatter"}
KINDS |= {"alltoall": "all_to_all", "send": "send_recv"}


class Traffic(TorchDispatchMode):
    """Bytes of the whole buffer of each collective among two or more ranks."""

    def __init__(self):
        super().__init__()
        self.bytes = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kind = next((kind for mark, kind in KINDS.items() if mark in func.__name__), None)
        if func.namespace == "c10d" and kind:
            group = next(a for a in args if isinstance(a, torch.ScriptObject))
            if torch.distributed.ProcessGroup.unbox(group).size() > 1:
                buffers = [torch.utils._pytree.tree_leaves(a) for a in args[:2]]
                self.bytes[kind] += max(sum(getattr(t, "nbytes", 0) for t in side) for side in buffers)
        return func(*args, **(kwargs or {}))


def costs_of(work, layout, hardware="cpu"):
    return Estimator(PRESETS[hardware], work.dtype).costs(work, Layouts.of([layout]), all_stages=True)


def layer(costs, name):
    """The footprint of one layer of a kind."""
    kind = [each.name for each in costs.description.kinds].index(name)
    return Footprint._make(sizes[kind, 0] for sizes in costs.footprints)


def per_step(costs, stage, amount):
    """Sums `amount(block)`, which gives a forward and a backward figure, over one step of a stage."""
    total, (counts, recomputed, *_) = 0, costs.stages.contents
    for kind, count, again in zip(costs.description.kinds, counts, recomputed, strict=True):
        for sublayer in kind.sublayers:
            forward, backward = amount(costs.layers.sublayers[sublayer].block)
            total += count[stage, 0] * (forward + backward) + again[stage, 0] * forward
    return float(np.sum(total * costs.micro_batches))


def executed_flops(block):
    forward = backward = 0
    for op in block.operators:
        if op.kind == "linear":
            flops, gradients = 2 * math.prod(op.shape), op.calls.input_gradient + op.calls.weight_gradient
        elif op.kind == "attention":
            batch, heads, _, queries, keys, width = op.shape
            flops, gradients = 4 * batch * heads * queries * keys * width, 2.5 * op.calls.input_gradient
        else:
            continue
        forward, backward = (
            forward + flops * op.calls.forward,
            backward + flops * (gradients + op.calls.recompute),
        )
    return forward, backward


def payloads(block, kind):
    calls = [call for call in block.collectives if call.kind == kind]
    return [
        sum(call.payload.bytes * getattr(call.calls, side) * (call.group.size > 1) for call in calls)
        for side in ("forward", "backward")
    ]


@pytest.mark.parametrize(("name", "settings", "rank"), CASES)
def test_flops_traffic_parameters_and_memory_match_megatron(device, as_rank, name, settings, rank):
    from raysearch.worker.trainer import EQUAL_SHARES, Trainer, train

    layout = Layout(micro_batch_size=2, **settings)
    dtype = "fp32" if device.kind == "cpu" else "bf16"
    work = workload(
        (TINY | HYBRIDS)[name],
        128,
        4 * layout.dp * layout.pp,
        dtype,
        stack=FrameworkOptions(routing_spread=0),
    )
    costs, stage = costs_of(work, layout), layout.stage_of(rank)

    with as_rank(rank, layout.world_size):
        trainer = Trainer(device, training_plan(work, layout), lambda: None, **EQUAL_SHARES)
        held = sum(weight.numel() for chunk in trainer.chunks for weight in chunk.parameters())
        with Traffic() as traffic:
            trainer.step()
    del trainer
    assert held == sum(costs.parameters)[stage, 0]
    for kind in set(KINDS.values()) - {"send_recv"}:
        described = per_step(costs, stage, lambda block, kind=kind: payloads(block, kind))
        for block, _ in costs.all_work()[-3:]:
            described += np.broadcast_to(payloads(block, kind)[0], layout.pp)[stage]
        assert traffic.bytes[kind] == pytest.approx(described, rel=0.01, abs=4096), kind

    with as_rank(rank, layout.world_size):
        trainer, report = train(Trainer, device, training_plan(work, layout, fake_rank=rank), 0, lambda: None)
        trainer.close()
    # Random routing gives a rank's experts a little more or less than their share.
    # The pieces of a window also compute some scores outside it.
    flops_tolerance = 0.03 if layout.ep > 1 or work.model.sliding_window else 1e-9
    assert report["flops"][0] == pytest.approx(per_step(costs, stage, executed_flops), rel=flops_tolerance)
    if device.kind == "cpu":
        # An accelerator's library workspace would dwarf these tiny models.
        memory_tolerance = 0.07 if work.model.experts else 0.03
        assert memory_parts(costs)[:, stage].sum() == pytest.approx(
            report["peak_bytes"][0], rel=memory_tolerance
        )


def test_a_stage_boundary_carries_what_megatron_sends(device, as_rank):
    from raysearch.worker.trainer import Trainer

    layout, work = Layout(pp=2, **SP), workload()
    with as_rank(0, 4), Traffic() as traffic:
        Trainer(device, training_plan(work, layout), lambda: None).step()
    boundary = costs_of(work, layout).all_work()[-4][0]
    assert traffic.bytes["send_recv"] == 4 * payloads(boundary, "send_recv")[0] == 4 * 64 * 64 * 4


def test_llama_3_8b_has_its_published_size_and_megatrons_flops():
    assert parameter_count(LLAMA_8B) == 8_030_261_248
    in_products = 8_030_261_248 - 128256 * 4096 - 65 * 4096
    attention = 32 * 2 * 8192 * 4096
    assert model_flops(workload(LLAMA_8B, 8192, 2)) == pytest.approx(
        2 * 8192 * (6 * in_products + 3 * attention)
    )


@pytest.mark.parametrize(
    ("dtype", "grad_dtype", "zero_stage", "bytes_per_parameter"),
    [
        ("bf16", None, 0, 18),
        ("bf16", None, 1, 6 + 12 / 4),
        ("fp32", None, 1, 8 + 8 / 4),
        ("bf16", "bf16", 0, 16),
    ],
)
def test_bytes_per_parameter(dtype, grad_dtype, zero_stage, bytes_per_parameter):
    work = workload(dtype=dtype, stack=FrameworkOptions(grad_dtype=grad_dtype))
    state = memory_parts(costs_of(work, Layout(dp=2, cp=2, cp_method="ulysses", zero_stage=zero_stage)))[
        0, 0, 0
    ]
    assert state == parameter_count(LLAMA) * bytes_per_parameter


def test_unfused_attention_with_dropout_keeps_what_korthikanti_et_al_derive():
    model = LLAMA_8B.replace(
        num_query_groups=None, activation="gelu", ffn_hidden_size=16384, learned_positions=2048
    )
    stack = FrameworkOptions(fused_kernels=True, flash_attention=False, dropout=True)
    costs = costs_of(workload(model, 2048, 8, "fp16", stack=stack), Layout(tp=8))
    s, h, a, t = 2048, 4096, 32, 8
    assert layer(costs, "dense").saved_bytes == pytest.approx(
        s * h * (10 + 24 / t + 5 * a * s / (h * t)), rel=1e-3
    )


def test_a_fused_loss_keeps_no_fp32_logits():
    plain, fused = (
        layer(
            costs_of(workload(LLAMA_8B, 4096, 1, "bf16", stack={"fused_cross_entropy": on}), Layout()), "loss"
        )
        for on in (False, True)
    )
    assert plain.saved_bytes - fused.saved_bytes == 2 * 4096 * 128256


def test_multi_token_prediction_adds_a_layer_and_a_loss_to_the_last_stage():
    plain, deeper = (costs_of(workload(DEEPSEEK.replace(mtp_layers=n)), Layout(pp=2)) for n in (0, 1))
    assert deeper.parameters[0][0] == plain.parameters[0][0]
    assert deeper.parameters[1][1] - plain.parameters[1][1] == layer(plain, "experts").expert_parameters
    assert (
        per_step(deeper, 1, lambda block: (sum(op.kind == "cross_entropy" for op in block.operators), 0)) == 8
    )


def test_uneven_routing_loads_the_busiest_rank_more_as_ep_grows():
    def routed(ep, spread):
        work = workload(DEEPSEEK, 4096, 8, stack=FrameworkOptions(routing_spread=spread))
        return layer(costs_of(work, Layout(dp=8, ep=ep)), "experts").routed_bytes

    assert 0 == routed(8, 0) < routed(1, 0.3) < routed(2, 0.3) < routed(8, 0.3)
    # The expected largest of 8 normal draws is 1.42 standard deviations up.
    assert routed(8, 0.3) / routed(1, 0.3) == pytest.approx(1 + 1.42 * 0.3, rel=0.03)


def test_a_model_may_have_any_number_of_kinds_of_layer_in_any_order():
    def with_pattern(pattern):
        kinds = {"d": ("attention", "dense"), "e": ("attention", "experts")}
        kinds |= {"a": ("attention", "none"), "m": ("none", "dense")}
        model = DEEPSEEK.with_layers([LayerKind(*kinds[letter]) for letter in pattern])
        costs = costs_of(
            workload(model), Layout(pp=2, first_stage_layers=len(pattern) - 2, last_stage_layers=2)
        )
        return sum(costs.parameters)[:, 0], Estimator(PRESETS["cpu"], "fp32").path(costs).stage_s[:, 0]

    # Attention followed by an MLP is a dense layer, wherever it lies.
    np.testing.assert_allclose(with_pattern("amedmaed"), with_pattern("ddedde"))
    assert with_pattern("ddddee")[0][1] > with_pattern("eedddd")[0][1]
