"""The delta net, Mamba and sparse attention, held against megatron-core's own modules.

What those import from packages that need a GPU has a stand-in here.
"""

import math
import sys
import weakref
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.flop_counter import FlopCounterMode

from raysearch.job import FrameworkOptions, Layout
from raysearch.workload.footprint import footprint
from raysearch.workload.layers.gated_delta_net import gated_delta_net
from raysearch.workload.layers.mamba import mamba
from raysearch.workload.layers.sparse_attention import SparseLayer
from tests.models import workload
from tests.workload.mixer_models import DELTA_NET, MAMBA, SPARSE, block_of, without_first_norm
from tests.workload.test_description import KINDS, Traffic, payloads

LENGTH, BATCH = 256, 2
SP = {"tp": 2, "sequence_parallel": True}


@pytest.fixture
def megatron(device, as_rank):
    """Enters rank 0 of a layout, and gives what a module is built from."""
    if device.kind != "cpu":
        pytest.skip("the stand-ins are for the CPU")
    pytest.importorskip("megatron.core.ssm.gated_delta_net", reason="this megatron-core lacks these layers")
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer import ModuleSpec, TransformerConfig

    from raysearch.worker.layers import Norm

    @contextmanager
    def enter(model, layout, config_class=TransformerConfig, **settings):
        with as_rank(0, layout.world_size):
            parallel_state.initialize_model_parallel(
                layout.tp, context_parallel_size=layout.cp, create_gloo_process_groups=False
            )
            tensor_parallel.model_parallel_cuda_manual_seed(0)
            config = config_class(
                **{"num_layers": 1, "hidden_size": model.hidden_size, "normalization": "RMSNorm"},
                **{"bf16": True, "params_dtype": torch.bfloat16, "use_cpu_initialization": True},
                num_attention_heads=model.num_attention_heads,
                activation_func=F.silu,
                tensor_model_parallel_size=layout.tp,
                sequence_parallel=layout.sequence_parallel,
                **settings,
            )
            yield SimpleNamespace(
                config=config,
                groups=ProcessGroupCollection.use_mpu_process_groups(required_pgs=["tp", "cp"]),
                norm=ModuleSpec(module=Norm, params={"device": device}),
                column=tensor_parallel.ColumnParallelLinear,
                row=tensor_parallel.RowParallelLinear,
            )

    return enter


def hidden(layout, width):
    rows = LENGTH // layout.cp // (layout.tp if layout.sequence_parallel else 1)
    return torch.randn(rows, BATCH, width, dtype=torch.bfloat16, requires_grad=True)


def observe(module, forward):
    """The bytes that a forward pass saves and its FLOPs, and the traffic of both passes."""
    weights, noted = {each.untyped_storage().data_ptr() for each in module.parameters()}, []

    def note(tensor):
        noted.append(weakref.ref(kept := tensor.detach()))
        return kept

    with Traffic() as traffic:
        with saved_tensors_hooks(note, lambda tensor: tensor), FlopCounterMode(display=False) as flops:
            output = forward()
        storages = [each().untyped_storage() for each in noted if each() is not None]
        saved = {each.data_ptr(): each.nbytes() for each in storages if each.data_ptr() not in weights}
        output.backward(torch.ones_like(output))
    products = [count for op, count in flops.get_flop_counts()["Global"].items() if "mm" in str(op)]
    return sum(saved.values()), sum(products), traffic.bytes


def check_parameters_and_traffic(block, module, traffic):
    assert footprint(block).parameters == sum(each.numel() for each in module.parameters())
    for kind in set(KINDS.values()):
        assert traffic[kind] == np.sum(sum(payloads(block, kind))), kind


def forward_flops(block):
    """With what the description runs once in the backward pass, so that recompute does not repeat it."""
    products = [op for op in block.operators if op.kind in ("linear", "batched_matmul")]
    return sum(2 * math.prod(op.shape) * (op.calls.forward + op.calls.recompute) for op in products)


class UnitLength(torch.autograd.Function):
    """flash-linear-attention's keeps its output."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(output := F.normalize(x, dim=-1))
        return output

    @staticmethod
    def backward(ctx, grad):
        return grad


@pytest.mark.parametrize("settings", [{}, {"tp": 2}, SP])
def test_the_delta_nets_torch_path(megatron, monkeypatch, settings):
    from megatron.core.ssm import gated_delta_net as real

    monkeypatch.setattr(real, "HAVE_FLA", True)
    monkeypatch.setattr(real, "l2norm", UnitLength.apply, raising=False)
    layout, net = Layout(micro_batch_size=BATCH, **settings), DELTA_NET.delta_net
    sizes = {"num_key_heads": net.key_heads, "num_value_heads": net.value_heads}
    sizes |= {"key_head_dim": net.key_head_dim, "value_head_dim": net.value_head_dim, "conv_kernel_dim": 4}
    sizes = {f"linear_{name}": size for name, size in sizes.items()}
    with megatron(DELTA_NET, layout, deterministic_mode=True, **sizes) as m:
        parts = real.GatedDeltaNetSubmodules(m.column, m.norm, m.row)
        module = real.GatedDeltaNet(m.config, parts, pg_collection=m.groups)
        saved, flops, traffic = observe(module, lambda: module(hidden(layout, 64), None)[0])

    work = workload(DELTA_NET, LENGTH, BATCH, "bf16", stack=FrameworkOptions(features=["torch-delta-rule"]))
    block = without_first_norm(block_of(gated_delta_net, work, layout))
    check_parameters_and_traffic(block, module, traffic)
    assert forward_flops(block) == flops
    # Of the four chunks, the last passes on no state.
    assert footprint(block).saved_bytes == pytest.approx(saved, rel=0.02)


def rearrange(x, pattern):
    return x.squeeze(1) if pattern == "d 1 w -> d w" else x.transpose(0, 1)


def repeat(x, pattern, g, n, r):
    return x.unflatten(-1, (g, n)).repeat_interleave(r, -2).flatten(-2)


class GatedNorm(torch.nn.Module):
    def __init__(self, size, **_):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(size, dtype=torch.bfloat16))

    def forward(self, x):
        return x * self.weight


@pytest.mark.parametrize("settings", [{}, SP, {"cp": 2}, {**SP, "cp": 4}])
def test_mambas_parameters_and_collectives(megatron, monkeypatch, settings):
    """The last layout has more ranks than groups."""
    for_inference = "megatron.core.inference.contexts.attention_context.triton.tensor_ops"
    monkeypatch.setitem(sys.modules, for_inference, mock.Mock())
    from megatron.core.ssm import mamba_context_parallel
    from megatron.core.ssm import mamba_mixer as real

    sizes, scanned = MAMBA.mamba, []

    def scan(projected, *_, D, headdim, **__):
        scanned.append(projected.nbytes)
        return projected[..., : len(D) * headdim]

    stand_ins = {
        "HAVE_MAMBA_SSM": True,
        "ExtendedRMSNorm": GatedNorm,
        "mamba_split_conv1d_scan_combined": scan,
    }
    stand_ins |= {"HAVE_EINOPS": True, "rearrange": rearrange, "repeat": repeat}
    for name, value in stand_ins.items():
        for importer in (real, mamba_context_parallel):
            monkeypatch.setattr(importer, name, value, raising=False)
    layout = Layout(micro_batch_size=BATCH, **settings)
    named = {"num_heads": sizes.heads, "head_dim": sizes.head_dim}
    named |= {"state_dim": sizes.state_size, "num_groups": sizes.groups}
    with megatron(MAMBA, layout, **{f"mamba_{name}": size for name, size in named.items()}) as m:
        module = real.MambaMixer(
            m.config, real.MambaMixerSubmodules(m.column, m.row), 64, pg_collection=m.groups
        )
        *_, traffic = observe(module, lambda: module(hidden(layout, 64))[0])

    block = without_first_norm(block_of(mamba, workload(MAMBA, LENGTH, BATCH, "bf16"), layout))
    check_parameters_and_traffic(block, module, traffic)
    assert [each.bytes for each in block.tensors if each.name == "mixer input"] == scanned


class WholeLinear(torch.nn.Linear):
    """Transformer Engine's, where it is not split."""

    def __init__(self, width_in, width_out, **_):
        super().__init__(width_in, width_out, bias=False, dtype=torch.bfloat16)

    def forward(self, x):
        return super().forward(x), None


def test_sparse_attention_keeps_all_its_scores(megatron, monkeypatch):
    from megatron.core.transformer import MLATransformerConfig, ModuleSpec
    from megatron.core.transformer.enums import AttnMaskType
    from megatron.core.transformer.experimental_attention_variant import dsa as real

    monkeypatch.setattr(real, "hadamard_transform", lambda x, scale: x * scale)
    layout, sizes, latent = (
        Layout(micro_batch_size=BATCH, **SP),
        SPARSE.sparse_attention,
        SPARSE.latent_attention,
    )
    named = {
        "n_heads": sizes.index_heads,
        "head_dim": sizes.index_head_dim,
        "topk": sizes.topk,
        "loss_coeff": 0,
    }
    named = {f"dsa_indexer_{name}": size for name, size in named.items()}
    named |= {"q_lora_rank": latent.q_lora_rank, "qk_pos_emb_head_dim": latent.rope_head_dim}
    with megatron(SPARSE, layout, MLATransformerConfig, rope_type="rope", **named) as m:
        parts = real.DSAIndexerSubmodules(WholeLinear, WholeLinear, m.norm, WholeLinear)
        indexer = real.DSAttentionSubmodules(ModuleSpec(module=real.DSAIndexer, submodules=parts))
        module = real.DSAttention(m.config, indexer, 1, AttnMaskType.causal, "self", pg_collection=m.groups)
        head = partial(torch.randn, LENGTH, BATCH, 2, dtype=torch.bfloat16, requires_grad=True)
        width = SPARSE.head_width + latent.rope_head_dim
        inputs = head(width), head(width), head(latent.v_head_dim), None
        inputs += hidden(layout, 64), hidden(layout, latent.q_lora_rank), AttnMaskType.causal
        saved, flops, traffic = observe(module, lambda: module(*inputs))

    block = block_of(SparseLayer(owns_indexer=True), workload(SPARSE, LENGTH, BATCH, "bf16"), layout)
    block = block.named("indexer", "core attention", "indexer loss")
    check_parameters_and_traffic(block, module, traffic)
    assert forward_flops(block) == flops
    assert footprint(block).saved_bytes == pytest.approx(saved, rel=0.01)
