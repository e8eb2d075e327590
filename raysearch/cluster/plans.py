"""Turns probes into the plain values that a rank takes, since of raysearch a rank has only `worker`."""

import itertools
from typing import Any

from raysearch.job import GIB, Layout, Model, Workload
from raysearch.job.layouts import Layouts
from raysearch.job.stages import layers_by_chunk, layers_by_stage
from raysearch.job.submodels import submodels
from raysearch.journal.records import CollectiveProbe, OperatorProbe, Probe
from raysearch.worker.plans import Degrees, Multimodal, PipelineStage, Training, Transformer, VisionEncoder
from raysearch.worker.protocol import CheckProbe, CollectiveCall, OperatorCall, Work


def work_of(probe: Probe | CheckProbe) -> Work:
    if isinstance(probe, CheckProbe):
        return probe
    if isinstance(probe, OperatorProbe):
        return OperatorCall(probe.op, probe.shape, probe.dtype)
    if isinstance(probe, CollectiveProbe):
        return CollectiveCall(probe.op, probe.payload_bytes, probe.group_size, probe.per_node)
    return training_plan(probe.workload, probe.layout, probe.memory_gib, probe.fake_rank)


def training_plan(
    workload: Workload, layout: Layout, memory_gib: float | None = None, fake_rank: int | None = None
) -> Training:
    model = workload.model
    return Training(
        language=_transformer(workload, layout),
        degrees=_degrees(layout),
        world_size=layout.world_size,
        layers_by_chunk=() if model.vision else tuple(layers_by_chunk(model, layout)),
        vocab_size=model.vocab_size,
        global_batch_size=workload.global_batch_size,
        micro_batch_size=layout.micro_batch_size,
        fp32_gradients=workload.grad_bytes == 4,
        distributed_optimizer=layout.zero_stage == 1,
        fused_kernels=workload.stack.npu_kernels is not None,
        multimodal=_multimodal(workload, layout) if model.vision else None,
        limit_bytes=int(memory_gib * GIB) if memory_gib else None,
        fake_rank=fake_rank,
    )


def _degrees(layout: Layout) -> Degrees:
    return Degrees(layout.tp, layout.pp, layout.vpp, layout.cp, layout.dp, layout.ep, layout.etp)


def _transformer(workload: Workload, layout: Layout) -> Transformer:
    model = workload.model
    return Transformer(
        settings=_model_settings(model) | _layout_settings(layout),
        dtype=workload.dtype,
        activation=model.activation,
        latent_attention=model.latent_attention is not None,
        cp_method=layout.cp_method,
        kinds=tuple((kind.mixer, kind.mlp) for kind in model.layer_kinds),
        window=model.sliding_window,
        padded_vocab_size=int(model.padded_vocab_size(layout.tp)),
        seq_length=workload.seq_length,
        learned_positions=model.learned_positions,
        rope=model.has_rope,
        tied_embeddings=model.tied_embeddings,
        projection_bias=model.projection_bias,
        post_norms=model.post_norms,
        capped_logits=model.capped_logits,
    )


def _model_settings(model: Model) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "hidden_size": model.hidden_size,
        "ffn_hidden_size": model.ffn_hidden_size,
        "num_attention_heads": model.num_attention_heads,
        "num_query_groups": model.kv_heads,
        "kv_channels": model.head_width,
        "gated_linear_unit": model.gated,
        "bias_activation_fusion": model.gated,
        "normalization": "RMSNorm" if model.norm == "rms" else "LayerNorm",
        "add_bias_linear": model.linear_bias,
        "add_qkv_bias": model.qkv_bias,
        "qk_layernorm": model.qk_norm,
    }
    # Older releases lack these two.
    if model.attention_gate:
        settings["attention_output_gate"] = True
    if model.experts and model.experts.shared_gate:
        settings["moe_shared_expert_gate"] = True
    if experts := model.experts:
        settings |= {
            "num_moe_experts": experts.count,
            "moe_router_topk": experts.topk,
            "moe_router_pre_softmax": experts.topk == 1,
            "moe_ffn_hidden_size": experts.ffn_hidden_size,
            "moe_shared_expert_intermediate_size": experts.shared_ffn_hidden_size or None,
            "moe_token_dispatcher_type": "alltoall",
            # A balancing loss depends on the micro-batch, so layouts would train differently.
            "moe_router_load_balancing_type": "none",
        }
    if latent := model.latent_attention:
        settings |= {
            "q_lora_rank": latent.q_lora_rank,
            "kv_lora_rank": latent.kv_lora_rank,
            "qk_head_dim": model.head_width,
            "qk_pos_emb_head_dim": latent.rope_head_dim,
            "v_head_dim": latent.v_head_dim,
            "qk_layernorm": True,
            "rope_type": "rope",
            "rotary_scaling_factor": 1.0,
        }
    return settings


def _layout_settings(layout: Layout) -> dict[str, Any]:
    interleaved = layout.vpp > 1
    settings: dict[str, Any] = {
        "tensor_model_parallel_size": layout.tp,
        "context_parallel_size": layout.cp,
        "expert_model_parallel_size": layout.ep,
        "sequence_parallel": layout.sequence_parallel,
        "expert_tensor_parallel_size": layout.etp,
        "recompute_granularity": None if layout.recompute == "none" else layout.recompute,
        # These three are what Megatron-LM's command line sets by default.
        "overlap_p2p_comm": interleaved,
        "batch_p2p_comm": not interleaved,
        "deallocate_pipeline_outputs": True,
    }
    if layout.recompute == "full":
        settings["recompute_method"] = "block" if layout.recompute_num_layers else "uniform"
        settings["recompute_num_layers"] = layout.recompute_num_layers or 1
    return settings


def _multimodal(workload: Workload, layout: Layout) -> Multimodal:
    model, vision = workload.model, workload.model.vision
    assert vision
    encoder_layout = Layouts.of([layout]).of_encoder(vision.tiles)[0]
    encoder = VisionEncoder(
        transformer=_transformer(submodels(workload)[1].workload, encoder_layout),
        spans=tuple(
            vision.window if vision.window and vision.windowed(layer) else vision.seq_length
            for layer in range(vision.num_layers)
        ),
        tiles=vision.tiles,
        patches=vision.patches,
        patch_values=vision.patch_values,
        class_token=vision.class_token,
        rotary=vision.any_size,
        merged_patches=vision.projector.merge**2,
        pooled=vision.projector.pooled,
        projector_norm=vision.projector.norm,
        projector_widths=(vision.projected_width, vision.projector.ffn_hidden_size, model.hidden_size),
    )
    return Multimodal(
        encoder=encoder,
        stages=_stages(workload, layout, encoder_layout),
        encoder_degrees=_degrees(encoder_layout) if layout.encoder_pp else None,
        frozen=model.frozen,
    )


def _stages(workload: Workload, layout: Layout, encoder_layout: Layout) -> tuple[PipelineStage, ...]:
    model, vision = workload.model, workload.model.vision
    assert vision
    language, encoder = submodels(workload)

    def hidden_states(own: Layout, length: int, width: int) -> tuple[int, int, int]:
        return length // (own.tp if own.sequence_parallel else 1), own.micro_batch_size, width

    stages = []
    language_ranges, encoder_ranges = (
        itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(sizes)]))
        for sizes in layers_by_stage(model, layout)
    )
    for number, (in_language, in_encoder) in enumerate(zip(language_ranges, encoder_ranges, strict=True)):
        if in_language.stop:
            shape, mode = hidden_states(layout, workload.seq_length, model.hidden_size), language.mode
        elif in_encoder.stop < vision.num_layers:
            shape, mode = hidden_states(encoder_layout, vision.seq_length, vision.hidden_size), encoder.mode
        else:
            shape = (vision.shown.tokens_per_tile, encoder_layout.micro_batch_size, model.hidden_size)
            mode = encoder.head_mode
        ranks = layout.ranks_of(number)
        stages.append(PipelineStage(ranks, in_encoder, in_language, shape, mode != "forward only"))
    return tuple(stages)
