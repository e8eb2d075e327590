from raysearch.job import Framework, Layout, Workload
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.layout import feature_settings
from raysearch.workload.feature import Feature
from raysearch.workload.features.moe_dispatcher import FLEX_BACKENDS, dispatcher_of
from raysearch.workload.layers.routing import expert_groups

_GROUPS, _CHOSEN = "moe-router-num-groups", "moe-router-group-topk"


class ExpertGroups(Feature):
    """Group-limited routing, such as `4of8`: a token's experts lie in a few groups, so DeepEP and HybridEP
    send it to fewer nodes. The other dispatchers send as much as without it."""

    name, is_switch = "expert_groups", False
    changes_training = True
    also_reads = (_GROUPS, _CHOSEN)

    def read(self, args: Arguments, layout: Layout) -> str | None:
        if dispatcher_of(args) not in FLEX_BACKENDS:
            return None
        chosen, groups = args.number(_CHOSEN, default=0), args.number(_GROUPS, default=0)
        return f"{chosen}of{groups}" if 0 < chosen < groups <= args.size("num-experts") else None

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        setting = layout.setting(self.name)
        return dict(zip((_CHOSEN, _GROUPS), expert_groups(setting), strict=True)) if setting else {}

    def refusal(self, framework: Framework, workload: Workload, flags: Arguments) -> str | None:
        chosen, groups = expert_groups(feature_settings(workload.stack.features)[self.name])
        if not (experts := workload.model.experts):
            return "expert-groups needs a model with experts"
        if experts.count % groups:
            return f"{groups} groups do not divide the {experts.count} experts"
        if (open_experts := experts.count // groups * chosen) < experts.topk:
            return (
                f"{chosen} of {groups} groups have {open_experts} experts, and a token visits {experts.topk}"
            )
        return None
