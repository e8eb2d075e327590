"""Whether a layout is legal, and if not the reason. Each dimension declares its own rules."""

from raysearch.job import Framework, Layout, Workload
from raysearch.job.arguments import Arguments
from raysearch.job.dimension import Dimension, Rule, beside
from raysearch.job.layout import LISTS
from raysearch.job.layouts import Layouts
from raysearch.job.stages import SPLIT, with_even_stages
from raysearch.space.dimensions import DIMENSIONS
from raysearch.space.encoder import ENCODER_RULES, GIVEN_ENCODER_RULES, GIVEN_TEXT_ONLY_RULES


def _needs_fused_kernels(dimension: Dimension) -> Rule:
    return Rule(
        lambda w, x: (x.column(dimension.name) > 0) & (not w.stack.fused_kernels),
        lambda w, x: (
            f"{dimension.name} needs the framework's fused kernels, which the built-in trainer lacks"
        ),
        waived=beside("transformer-impl"),
    )


RULES = (
    *(rule for dimension in DIMENSIONS.values() for rule in dimension.rules),
    *(_needs_fused_kernels(dimension) for dimension in DIMENSIONS.values() if dimension.needs_fused_kernels),
)


def rules_for(workload: Workload) -> tuple[Rule, ...]:
    return (*ENCODER_RULES, *RULES) if workload.model.vision else RULES


def why_illegal(
    workload: Workload, layout: Layout, script: tuple[Framework, Arguments] | None = None
) -> str | None:
    """The first rule that the layout breaks, or None. If it is a script's own, its flags may waive some."""
    row = Layouts.of([layout])
    for name in LISTS:
        if len(layout.setting(name)) not in (0, layout.stages * layout.vpp):
            chunks = f"{layout.stages} stages" if layout.vpp == 1 else f"{layout.stages * layout.vpp} chunks"
            lists = name if name == "recomputed_layers" else "encoder_layers and language_layers"
            return f"{lists} need an entry for each of the {chunks}"
    rules = (
        rules_for(workload) + GIVEN_ENCODER_RULES if workload.model.vision else GIVEN_TEXT_ONLY_RULES + RULES
    )
    binding = (rule for rule in rules if not (script and rule.waived(*script)))
    return next((rule.why(workload, layout) for rule in binding if rule.broken(workload, row)[0]), None)


def without_idle_settings(workload: Workload, layout: Layout) -> Layout:
    """Frameworks accept settings that do nothing, and the search has none."""
    for name, dimension in DIMENSIONS.items():
        harmless = [rule for rule in dimension.rules if rule.harmless]
        if layout.setting(name) and any(rule.broken(workload, Layouts.of([layout]))[0] for rule in harmless):
            layout = layout.with_settings({name: Layout().setting(name)})
    return layout


def completed(layout: Layout, workload: Workload, devices: int) -> Layout:
    """Fill in what a user need not spell out: dp, each dimension's usual value, and the most even stages."""
    if "dp" not in layout.model_fields_set:
        replica = layout.world_size - layout.encoder_devices
        layout = layout.replace(dp=max((devices - layout.encoder_devices) // replica, 1))
    layout = layout.with_settings(
        {name: each.completed(workload, layout) for name, each in DIMENSIONS.items()}
    )
    model = workload.model
    if not (any(layout.setting(name) for name in SPLIT if name != "recomputed_layers") or model.vision):
        layout = with_even_stages(model.num_layers, Layouts.of([layout]))[0].replace(
            recomputed_layers=layout.recomputed_layers
        )
    if layout.recomputed_layers and not layout.recompute_num_layers:
        layout = layout.replace(recompute_num_layers=max(layout.recomputed_layers) or None)
    return layout
