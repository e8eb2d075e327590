"""What feature words add to a workload and a layout that are known otherwise, read as a script's would be."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from raysearch.frameworks.feature_words import as_flags, kept_by_name
from raysearch.frameworks.options import options_of
from raysearch.job import Framework, FrameworkOptions, Layout, Workload
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.layout import feature_settings, feature_words
from raysearch.space.dimensions import DIMENSIONS

_NOT_READ = ("dp", "vpp")


@dataclass(frozen=True)
class AddedFlags:
    """Their flags are not a whole script's, so one that is absent says nothing."""

    words: tuple[str, ...]
    framework: Framework
    workload: Workload
    layout: Layout

    @cached_property
    def added(self) -> Arguments:
        return as_flags(self.words, self.framework)

    @cached_property
    def before(self) -> Arguments:
        """The flags of what is known otherwise, as far as a feature reads them."""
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
                flags |= dimension.write(self.framework, workload, self.layout, Arguments(()))
        return Arguments(()).updated({name: value for name, value in flags.items() if value})

    @cached_property
    def args(self) -> Arguments:
        args = Arguments([*self.before.words, *self.added.words])
        if args.has("recompute-modules") and not args.has("recompute-granularity"):
            return args.with_("recompute-granularity", "selective")
        return args

    @cached_property
    def whole_options(self) -> FrameworkOptions:
        """As a script with no other flags would have them."""
        return options_of(self.args, self.framework)

    def options(self) -> dict[str, Any]:
        """The framework options that they change, by name."""
        before, after = options_of(self.before, self.framework), self.whole_options
        changed = {name: value for name, value in after if value != getattr(before, name)}
        if "unfused" in changed:
            changed["unfused"] = tuple(kernel for kernel in after.unfused if kernel not in before.unfused)
        # A kernel that is not named is taken to be fused already.
        changed.pop("npu_kernels", None)
        kept = feature_settings(after.features) | kept_by_name(self.words, self.framework)
        return changed | {"features": feature_words(kept)}

    def settings(self) -> dict[str, Any]:
        """The dimensions that they change, by name."""
        layout, changed = self.layout, {}
        for name, dimension in DIMENSIONS.items():
            if name in _NOT_READ:
                continue
            if (value := dimension.read(self.args, layout)) != dimension.read(self.before, layout):
                changed[name] = value
                layout = layout.with_settings({name: value})
        return changed
