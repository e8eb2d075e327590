"""The layers that the built-in trainer lacks."""

from raysearch.errors import InputError
from raysearch.job import Model


def require_built_in(model: Model, has_gates: bool = True) -> None:
    """`has_gates` says whether the ranks' megatron-core has output gates, as it has since 0.16."""
    experts = model.experts
    lacking = {
        "the gated delta net": model.delta_net,
        "Mamba": model.mamba,
        "sparse attention": model.sparse_attention,
        "attention sinks": model.attention_sinks,
        "capped attention scores": model.capped_scores,
        "ALiBi": model.positions == "alibi",
        "a QK norm across heads": model.qk_norm_across_heads,
        "experts with biases": experts and model.linear_bias,
        "experts with geglu": experts and model.activation == "geglu",
        "latent experts": experts and experts.latent_size,
        "zero-computation experts": experts and experts.zero_count,
        "shortcut-connected experts": experts and experts.shortcut,
        "output gates on megatron-core before 0.16": not has_gates
        and (model.attention_gate or (experts and experts.shared_gate)),
    }
    if names := [name for name, is_used in lacking.items() if is_used]:
        raise InputError(
            f"the built-in trainer cannot run {', '.join(names)}. Give your launch script to measure the job "
            "with your own code, or use `plan` to predict it"
        )
