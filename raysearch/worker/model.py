"""Builds megatron-core's GPTModel from a plan."""

import itertools
import re
import zlib
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import MLATransformerConfig, ModuleSpec, TransformerConfig
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from raysearch.worker.devices import Device
from raysearch.worker.devices.base import DTYPES
from raysearch.worker.fused import group_experts
from raysearch.worker.layers import (
    BiasedProjection,
    CoreAttention,
    Norm,
    add_post_norms,
    cap_logits,
    squared_relu,
)
from raysearch.worker.megatron_versions import chunk_arguments, partition_stride
from raysearch.worker.plans import Training, Transformer

_INIT_STD = 0.02
_LEFT_OUT = IdentityOp, IdentityOp, IdentityFuncOp
_ACTIVATIONS = {"swiglu": F.silu, "geglu": F.gelu, "gelu": F.gelu, "relu2": squared_relu}


def transformer_config(plan: Transformer, **settings: Any) -> Any:
    """`settings` are added to the plan's, and must give num_layers."""
    config_class = MLATransformerConfig if plan.latent_attention else TransformerConfig
    return config_class(
        **{**plan.settings, **settings},
        activation_func=_ACTIVATIONS[plan.activation],
        params_dtype=DTYPES[plan.dtype],
        pipeline_dtype=DTYPES[plan.dtype],
        bf16=plan.dtype == "bf16",
        fp16=plan.dtype == "fp16",
        hidden_dropout=0.0,
        attention_dropout=0.0,
        init_method=_skip_init,
        output_layer_init_method=_skip_init,
    )


def _skip_init(weight: torch.Tensor) -> torch.Tensor:
    return weight


def build_chunks(device: Device, plan: Training, **settings: Any) -> tuple[Any, list[Any]]:
    """Megatron's config, and this rank's model chunks, with the same weights under every layout."""
    degrees, sizes, chunks = plan.degrees, plan.layers_by_chunk, []
    # Megatron's config wants even chunks. Each is then built with only the layers that it really has.
    config = transformer_config(
        plan.language,
        num_layers=max(sizes) * len(sizes),
        pipeline_model_parallel_size=degrees.pp,
        virtual_pipeline_model_parallel_size=degrees.vpp if degrees.vpp > 1 else None,
        **settings,
    )
    starts = [0, *itertools.accumulate(sizes)]
    for number in range(parallel_state.get_pipeline_model_parallel_rank(), len(sizes), degrees.pp):
        chunk = language_model(
            device,
            plan,
            config,
            range(starts[number], starts[number + 1]),
            share_embeddings_and_output_weights=plan.language.tied_embeddings,
            **chunk_arguments(number // degrees.pp if degrees.vpp > 1 else None),
        )
        chunks.append(chunk if plan.language.dtype == "fp32" else Float16Module(config, chunk))
    return config, chunks


def language_model(device: Device, plan: Training, config: Any, layers: range, **arguments: Any) -> Any:
    """These layers on the device, with the embedding or the output layer if they border on it."""
    language = plan.language
    positions = "rope" if language.rope else "none"
    model = GPTModel(
        config,
        block_spec(device, language, config, layers),
        vocab_size=language.padded_vocab_size,
        max_sequence_length=language.learned_positions or language.seq_length,
        pre_process=layers.start == 0,
        post_process=layers.stop == language.num_layers,
        position_embedding_type="learned_absolute" if language.learned_positions else positions,
        **arguments,
    )
    if language.post_norms:
        add_post_norms(device, config, model.decoder.layers)
    if language.capped_logits and model.post_process:
        cap_logits(model.output_layer)
    if device.kind != "cpu":
        # Routers and position tables are created on the CPU.
        model.to(device.torch_device)
    seed_weights(model, config, layers.start, language.tied_embeddings)
    if plan.fused_kernels:
        group_experts(device, model)
    return model


def block_spec(device: Device, plan: Transformer, config: Any, layers: range) -> Any:
    norm = ModuleSpec(module=Norm, params={"device": device})
    specs = [_layer_spec(device, plan, config, norm, *plan.kinds[layer]) for layer in layers]
    return TransformerBlockSubmodules(layer_specs=specs, layer_norm=norm)


def _layer_spec(device: Device, plan: Transformer, config: Any, norm: Any, mixer: str, mlp: str) -> Any:
    spec = get_gpt_layer_local_spec(
        num_experts=config.num_moe_experts if mlp == "experts" else None,
        moe_grouped_gemm=False,
        multi_latent_attention=plan.latent_attention,
    )
    parts, attention = spec.submodules, spec.submodules.self_attention.submodules
    parts.input_layernorm = parts.pre_mlp_layernorm = norm
    window = plan.window if mixer == "window" else None
    attention.core_attention = ModuleSpec(
        module=CoreAttention, params={"device": device, "cp_method": plan.cp_method, "window": window}
    )
    if plan.projection_bias:
        attention.linear_proj = BiasedProjection
    if plan.latent_attention:
        attention.q_layernorm = attention.kv_layernorm = norm
    elif config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = norm
    # Megatron's hybrid models leave half of a layer out in the same way.
    if mixer == "none":
        parts.input_layernorm, parts.self_attention, parts.self_attn_bda = _LEFT_OUT
    if mlp == "none":
        parts.pre_mlp_layernorm, parts.mlp, parts.mlp_bda = _LEFT_OUT
    return spec


@torch.no_grad()
def seed_weights(chunk: Any, config: Any, first_layer: int, tied_embeddings: bool = False) -> None:
    """Draw each whole matrix from a seed of its model-wide name, and keep this rank's shard."""
    local_experts = (config.num_moe_experts or 0) // config.expert_model_parallel_size
    offsets = {
        "layers": first_layer,
        "local_experts": local_experts * parallel_state.get_expert_model_parallel_rank(),
    }
    for name, weight in chunk.named_parameters():
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(weight)
        if weight.dim() == 1:
            continue
        name = re.sub(r"(layers|local_experts)\.(\d+)", lambda m: f"{m[1]}.{int(m[2]) + offsets[m[1]]}", name)
        if name == "output_layer.weight" and tied_embeddings:
            name = "embedding.word_embeddings.weight"
        generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
        shape, dim = list(weight.shape), weight.partition_dim
        group = (
            parallel_state.get_expert_tensor_parallel_group()
            if "local_experts" in name
            else parallel_state.get_tensor_model_parallel_group()
        )
        shards = group.size() if weight.tensor_model_parallel else 1
        shape[dim] *= shards
        whole = torch.empty(shape, dtype=weight.dtype, device=weight.device) if shards > 1 else weight
        whole.normal_(0, _INIT_STD, generator=generator)
        if shards > 1:
            slices = whole.chunk(shards * partition_stride(name, weight, config), dim)
            weight.copy_(torch.cat(slices[group.rank() :: shards], dim))
