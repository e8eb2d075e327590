"""What feature words add to a workload and a layout, read with the code that reads a script's flags."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from raysearch.frameworks.feature_words import as_flags, set_by_name
from raysearch.frameworks.kind_words import with_kind_words
from raysearch.frameworks.options import options_of
from raysearch.job import Framework, FrameworkOptions, Layout, Workload
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.layout import feature_settings, feature_words
from raysearch.space.dimensions import DIMENSIONS

_NOT_READ = ("dp", "vpp")


@dataclass(frozen=True)
class AddedFlags:
    """The words' flags are not a whole script's, so one that is absent says nothing."""

    words: tuple[str, ...]
    framework: Framework
    workload: Workload
    layout: Layout
    script: Arguments | None = None

    @cached_property
    def added(self) -> Arguments:
        return as_flags(self.words, self.framework)

    @cached_property
    def before(self) -> Arguments:
        """The script's flags, or else those that a feature may read of the workload and the layout."""
        if self.script is not None:
            return self.script
        workload, model, options = self.workload, self.workload.model, self.workload.stack
        flags: Flags = {
            workload.dtype: workload.dtype != "fp32",
            "num-layers": model.num_layers,
            "hidden-size": model.hidden_size,
            "num-attention-heads": model.num_attention_heads,
            "swiglu": model.activation == "swiglu",
            "multi-latent-attention": bool(model.latent_attention),
            "num-experts": model.experts and model.experts.count,
            "moe-token-dispatcher-type": model.experts and "alltoall",
            "seq-length": workload.seq_length,
            "global-batch-size": workload.global_batch_size,
            "use-flash-attn": options.flash_attention,
            "num-virtual-stages-per-pipeline-rank": self.layout.vpp > 1 and self.layout.vpp,
        }
        for name, dimension in DIMENSIONS.items():
            if name not in _NOT_READ:
                written = dimension.write(self.framework, workload, self.layout, Arguments(()))
                flags |= {flag: value for flag, value in written.items() if value}
        return Arguments(()).updated({flag: value for flag, value in flags.items() if value})

    @cached_property
    def args(self) -> Arguments:
        args = self.before
        for flag in self.added:
            args = args.with_(flag, *self.added.values(flag))
        if self.added.has("recompute-modules") and not args.has("recompute-granularity"):
            return args.with_("recompute-granularity", "selective")
        return args

    @cached_property
    def whole_options(self) -> FrameworkOptions:
        """As a script with no other flags would have them."""
        return options_of(self.args, self.framework)

    def with_them(self) -> Workload:
        """The workload, with the kept features, the framework options and what is not modelled."""
        model, own = self.workload.model, self.workload.stack
        before, after = options_of(self.before, self.framework), self.whole_options
        changed = {name: value for name, value in after if value != getattr(before, name)}
        # A kernel that is not named is taken to be fused already.
        changed.pop("npu_kernels", None)
        for name in changed.keys() & {"unfused", "ignored", "unmodelled"}:
            new = (each for each in changed[name] if each not in getattr(before, name))
            changed[name] = tuple(dict.fromkeys((*getattr(own, name), *new)))
        named = {k: v for k, v in set_by_name(self.words, self.framework).items() if k not in DIMENSIONS}
        kept = feature_settings([*own.features, *set(after.features) - set(before.features)]) | named
        if self.added.get("position-embedding-type", "learned_absolute") != "learned_absolute":
            model = model.replace(learned_positions=None)
        if self.added.has("disable-bias-linear"):
            model = model.replace(linear_bias=False)
        model = with_kind_words(model, self.added, self.args)
        return self.workload.replace(
            model=model, stack=own.replace(**changed | {"features": feature_words(kept)})
        )

    def settings(self) -> dict[str, Any]:
        """The dimensions that they set, by name."""
        layout, found = self.layout, {}
        for name, dimension in DIMENSIONS.items():
            if name in _NOT_READ:
                continue
            value = dimension.read(self.args, layout)
            is_named = value and self.added.has(*dimension.spelling.values())
            if is_named or value != dimension.read(self.before, layout):
                found[name] = value
                layout = layout.with_settings({name: value})
        return found | {k: v for k, v in set_by_name(self.words, self.framework).items() if k in DIMENSIONS}
