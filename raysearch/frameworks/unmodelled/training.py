"""Kinds of training that are not modelled."""

from raysearch.frameworks.unmodelled.declaration import LARGE, Unmodelled

UNMODELLED = (
    Unmodelled(
        "A frozen model that is not described",
        "lora freeze-base-for-mtp",
        state=(0.1, 1),
        activations=(0.5, 1),
        shrinks=("dp communication", "optimizer"),
        doubt=0.3,
    ),
    Unmodelled("Quantized frozen weights", "qlora", settings="qlora-*", state=(0.25, 1)),
    Unmodelled(
        "LoRA with local learning rules",
        "lu-lora-final-layer-index",
        settings="lu-lora-* lora-*",
        activations=(0.5, 1),
        shrinks=("compute",),
        doubt=0.3,
    ),
    Unmodelled("Documents of a fixed length", "fix-sub-seq-length!=-1"),
    Unmodelled("Samples longer than the sequence length", "no-cut-token", activations=(1, 2)),
    Unmodelled("A capacity for each rank", "moe-expert-rank-capacity-factor", activations=(0.5, 1)),
    Unmodelled("Routing skewed on purpose", "moe-router-force-biased", activations=(1, 1.5)),
    Unmodelled(
        "A reference or a teacher model",
        "stage!=sft|dpo qad-enable export-kd-teacher-load perform-rl-step",
        settings="dpo-* refer-model-iter is-pairwise-dataset no-qad-enable qad-* kl-* "
        "export-kd-* rl-* no-rl-* grpo-* *langrl-* refit-method",
        # A second set of weights, and perhaps two sequences for each sample.
        state=(1, 1.35),
        activations=(1, 2),
        doubt=LARGE,
    ),
    Unmodelled("Stored logits", "logits-save-dir logits-load-dir", settings="logits-*", activations=(1, 1.3)),
    Unmodelled("Evaluation alone", "skip-train", state=(0.1, 1), activations=(0.05, 1), doubt=LARGE),
)
