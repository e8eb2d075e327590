"""The kinds of layer that feature words give a model, read with the code that reads a script's flags."""

from typing import Any

from raysearch.errors import InputError
from raysearch.frameworks import hybrid
from raysearch.frameworks.layer_patterns import DELTA_NET, INTERVAL, SPARSE, layer_kinds
from raysearch.frameworks.shape import mixer_fields, mlp_fields, mtp_depth
from raysearch.frameworks.switches import switched_on
from raysearch.job import Model
from raysearch.job.arguments import Arguments, whole_numbers

# In the notation of `frameworks.switches`. A window in every layer is a feature, and leaves the model alone.
_OF_MIXERS = f"{DELTA_NET} {SPARSE} {INTERVAL}!=0 window-attn-skip-freq"
_OF_MLPS = "moe-layer-freq!=-?[01]"
_FIELDS: dict[str, dict[str, Any]] = {
    "squared-relu": {"activation": "relu2"},
    "softmax-type=learnable": {"attention_sinks": True},
    "attention-output-gate": {"attention_gate": True},
    f"{INTERVAL}!=0": {"attention_gate": True},
    "add-dense-bias": {"projection_bias": True},
    "attn-logit-softcapping": {"capped_scores": True},
}
_EXPERTS_SIZES = {"moe-latent-size": "latent_size", "num-zero-experts": "zero_count"}
_GATES = "shared-expert-gate moe-shared-expert-gate"
KIND_SWITCHES = " ".join((hybrid.SWITCHES, _OF_MIXERS, _OF_MLPS, *_FIELDS, *_EXPERTS_SIZES, _GATES))


def _with_kinds(model: Model, added: Arguments, args: Arguments) -> Model:
    """What the model says already, such as a Mamba layer's sizes, stays."""
    is_hybrid = hybrid.is_hybrid(added)
    of_mixers, of_mlps = (is_hybrid or switched_on(added, each) for each in (_OF_MIXERS, _OF_MLPS))
    if not (of_mixers or of_mlps):
        return model
    no_ops = whole_numbers(text, "noop-layers") if (text := args.get("noop-layers")) else []
    args = args.with_("num-layers", model.num_layers + len(set(no_ops)))
    kinds, fields = layer_kinds(args), dict[str, Any]()
    if len(kinds) != model.num_layers:
        raise InputError(f"the hybrid pattern has {len(kinds)} layers, and the model {model.num_layers}")
    if of_mixers:
        known = {
            name: sizes
            for name in ("sliding_window", "sparse_attention", "delta_net", "mamba")
            if (sizes := getattr(model, name))
        }
        fields |= mixer_fields(args, kinds, known)
    if of_mlps:
        mlps, leading = mlp_fields(kinds)
        has_experts = model.experts and any(kind.mlp == "experts" for kind in kinds)
        experts = (
            model.experts.replace(leading_dense_layers=leading) if model.experts and has_experts else None
        )
        fields |= {"mlps": mlps, "experts": experts}
    return model.replace(**fields, mtp_layers=(is_hybrid and mtp_depth(args)) or model.mtp_layers)


def with_kind_words(model: Model, added: Arguments, args: Arguments) -> Model:
    """`added` are the words' flags, and `args` has them beside those of the model's shape."""
    if not switched_on(added, KIND_SWITCHES):
        return model
    model = _with_kinds(model, added, args)
    for switch, fields in _FIELDS.items():
        model = model.replace(**fields) if switched_on(added, switch) else model
    if not (experts := model.experts):
        return model
    sizes: dict[str, Any] = {name: n for flag, name in _EXPERTS_SIZES.items() if (n := added.number(flag))}
    if experts.shared_ffn_hidden_size and switched_on(added, _GATES):
        sizes["shared_gate"] = True
    return model.replace(experts=experts.replace(**sizes))
