"""What training keeps for each parameter, and what a stage does with its gradients once in a step."""

import numpy as np

from raysearch.job import Workload
from raysearch.job.layouts import Layouts, Num
from raysearch.workload.block import Block, Calls, Group, Tensor
from raysearch.workload.builder import Builder
from raysearch.workload.features import with_features

ONCE = Calls(forward=1)
STEP_END = ("reduce gradients", "update", "gather weights")
"""The modules of `step_end`."""


def parameter_state(workload: Workload, x: Layouts, replicas: Num, trained: bool = True) -> Block:
    """The tensors of one parameter, of which `replicas` ranks have a copy."""
    b = Builder(workload, x, trained)
    b.begin("model state", "model state")
    b.module.tensors.append(Tensor("weights", 1, workload.dtype, "persistent", replicas=replicas))
    if not trained:
        return with_features(b)
    b.module.tensors.append(Tensor("gradients", 1, workload.grad_dtype, "persistent", replicas=replicas))
    b.begin("optimizer state", "optimizer state")
    b.module.tensors += [
        Tensor("main weights", int(b.element_bytes < 4), "fp32", "persistent", replicas=replicas),
        Tensor("moments", 2, "fp32", "persistent", replicas=replicas),
        Tensor("main gradients", int(workload.grad_bytes < 4), "fp32", "update", replicas=replicas),
    ]
    return with_features(b)


def step_end(workload: Workload, x: Layouts, dense: Num, experts: Num, shared: Num) -> Block:
    """For a stage with these trained parameters. `shared` are the embedding's, if it has a copy."""
    b, model, precision = Builder(workload, x), workload.model, workload.grad_dtype
    b.begin("reduce gradients", "reduce gradients")
    kinds = [(dense, Group("dp", x.dp * x.cp, x.tp))]
    if model.experts:
        kinds.append((experts, Group("dp", x.expert_dp, x.expert_tp * x.ep)))
    for count, group in kinds:
        b.collective("all_reduce", group, b.tensor("gradients", count, precision), Calls(forward=count > 0))

    b.begin("update", "update")
    b.module.config = dense + experts
    # The gradient buffer is zeroed, and scaled before it is reduced.
    b.operator("stream", ((dense + experts) * workload.grad_bytes * np.where(x.dp * x.cp > 1, 3, 1),), ONCE)
    b.operator("adam", (np.maximum(dense + experts, 1),), ONCE)
    ends = Group("pp", 2, x.tp * x.cp * x.dp * np.maximum(x.pp - 1, 1))
    b.collective("all_reduce", ends, b.tensor("embedding", shared, precision), Calls(forward=shared > 0))
    b.collective("all_reduce", Group("dp", x.tp * x.pp, 1), b.tensor("gradient norm", 1, "fp32"), ONCE)
    # With sequence parallelism each rank has only its own tokens' gradients of norms and routers.
    norms = sum(part != "none" for kind in model.layer_kinds for part in kind) * (1 + model.post_norms)
    routers = model.expert_layers * model.experts.choices if model.experts else 0
    small = (norms + routers) / x.pp * model.hidden_size
    b.collective("all_reduce", b.tp_group, b.tensor("norms", small, precision), Calls(forward=b.sp))
    b.begin("gather weights", "gather weights")
    return with_features(b)
