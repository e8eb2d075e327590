"""Fills a block. It knows the sizes that all the modules of a layer share."""

from collections.abc import Callable
from copy import copy
from functools import cached_property

import numpy as np

from raysearch.job import DTYPE_BYTES, Workload
from raysearch.job.layout import feature_settings
from raysearch.job.layouts import Layouts, Num
from raysearch.journal.records import CollectiveKind
from raysearch.workload.block import (
    Block,
    Calls,
    Collective,
    Group,
    HostWork,
    Lifetime,
    Module,
    Operator,
    Parameter,
    Precision,
    Tensor,
)

BOTH_PASSES = Calls(forward=1, input_gradient=1)


class Builder:
    """All that is added goes to `module`. Sizes are elements of the job's dtype unless they say bytes."""

    module: Module
    window: int | None = None
    """The tokens that this block's attention sees, if not all."""

    def __init__(self, workload: Workload, x: Layouts, trained: bool = True) -> None:
        """`x` comes from `SubModel.layouts`."""
        self.block, self.workload, self.x, self.trained = Block(), workload, x, trained
        self.model, self.options, self.npu = workload.model, workload.stack, workload.stack.npu_kernels
        self.kept = feature_settings(self.options.features)
        """The settings of the features that are not searched, by name."""
        self.element_bytes = DTYPE_BYTES[workload.dtype]
        self.tp, self.tp_group = x.tp, Group("tp", x.tp, 1)
        # 2D tensor parallelism also leaves each rank one part in tp of the residual stream.
        self.sp = np.minimum(x.tp - 1, 1) if "tp_2d" in self.kept else x.sequence_parallel

    @cached_property
    def tokens(self) -> Num:
        """Of one micro-batch, on this rank."""
        return self.x.column("tokens").astype(float)

    @cached_property
    def own_tokens(self) -> Num:
        """The tokens whose norms and residuals this rank computes."""
        return self.tokens / np.where(self.sp, self.tp, 1)

    @cached_property
    def hidden(self) -> Num:
        """One copy of the residual stream."""
        return self.own_tokens * self.model.hidden_size

    @property
    def product_calls(self) -> Calls:
        """Of a product with a weight. A frozen weight needs no gradient."""
        return Calls(1, 1, int(self.trained))

    def at_width(self, hidden_size: int) -> "Builder":
        """It fills the same block, for a stretch in which tokens have another width."""
        other = copy(self)
        other.model = self.model.model_copy(update={"hidden_size": hidden_size})
        other.hidden = self.own_tokens * hidden_size
        return other

    def begin(self, name: str, kind: str = "other", *inputs: Tensor) -> None:
        self.module = Module(name, kind, list(inputs))
        self.block.append(self.module)

    def tensor(
        self, name: str, elements: Num, precision: Precision | None = None, kept: Num = True
    ) -> Tensor:
        return Tensor(name, elements, precision or self.workload.dtype, kept=kept)

    def operator(self, kind: str, shape: tuple[Num, ...], calls: Calls = BOTH_PASSES) -> None:
        self.module.operators.append(Operator(kind, shape, self.workload.dtype, calls))

    def activation_product(
        self, shape: tuple[Num, ...], count: Num = 1, precision: Precision | None = None, gradients: int = 2
    ) -> None:
        """A batched product in which neither factor is a weight, so that both get an input's gradient."""
        calls = Calls(forward=count, input_gradient=gradients * count)
        self.module.operators.append(
            Operator("batched_matmul", shape, precision or self.workload.dtype, calls)
        )

    def elementwise(self, forward: Num = 0, backward: Num = 0, count: Num = 1) -> None:
        """A memory-bound kernel in each pass in which it reads and writes any elements."""
        for elements, calls in ((forward, Calls(forward=count)), (backward, Calls(input_gradient=count))):
            if np.ndim(elements) or elements:
                self.operator("stream", (elements * self.element_bytes,), calls)

    def collective(
        self, kind: CollectiveKind, group: Group, payload: Tensor, calls: Calls, overlap_flops: Num = 0
    ) -> None:
        self.module.collectives.append(Collective(kind, group, payload, calls, overlap_flops))

    def host_link(self, size_bytes: Num, calls: Calls, overlap_flops: Num = 0) -> None:
        """A copy to the host or back, one way."""
        self.module.host_work.append(HostWork("link", size_bytes, calls, overlap_flops))

    def offload(self, name: str, where: Num, forward_flops: Num = 0, backward_flops: Num = 0) -> Num:
        """A saved tensor waits on the host. The FLOPs hide its way there and back. Returns its bytes."""
        saved = [each for each in self.block.tensors if each.name == name and each.lifetime == "saved"]
        elements: Num = 0
        for tensor in saved:
            elements = np.maximum(elements, tensor.elements * np.logical_and(tensor.kept, where))
            tensor.kept = np.logical_and(tensor.kept, np.logical_not(where))
        moved = Tensor(name, elements, saved[0].precision if saved else "byte", "on host")
        self.module.tensors.append(moved)
        self.host_link(moved.bytes, Calls(forward=1), forward_flops)
        self.host_link(moved.bytes, Calls(input_gradient=1), backward_flops)
        return moved.bytes

    def save(self, tensor: Tensor, where: Num = True) -> None:
        """Keep it for the backward pass."""
        kept = np.logical_and(tensor.kept, where)
        saved = Tensor(tensor.name, tensor.elements, tensor.precision, kept=kept, routed=tensor.routed)
        self.module.tensors.append(saved)

    def temporary(self, elements: Num, lifetime: Lifetime = "temporary") -> None:
        self.module.tensors.append(Tensor(lifetime, elements, self.workload.dtype, lifetime))

    def weight(
        self, elements: Num, copies: Num = 1, of_experts: bool = False, in_matmul: bool = False
    ) -> Num:
        """A parameter. Returns the size of its gradient before that is added to the gradient buffer."""
        self.module.parameters.append(Parameter(elements, copies, of_experts, self.trained))
        return self.accumulate(elements, copies, in_matmul, of_experts)

    def accumulate(
        self, elements: Num, copies: Num = 1, in_matmul: bool = False, of_experts: bool = False
    ) -> Num:
        """As `weight`, for a parameter that another module owns."""
        if not self.trained:
            return 0
        grad_bytes = self.workload.grad_bytes
        if in_matmul and self.options.fuses(
            "experts' accumulation" if of_experts else "gradient accumulation"
        ):
            # The matrix product itself adds to the buffer, which it must also read.
            self.operator("stream", (elements * copies * grad_bytes,), Calls(weight_gradient=1))
            self.temporary(elements, "placeholder")
            return 0
        moved_bytes = elements * (self.element_bytes + 2 * grad_bytes)
        self.operator("stream", (moved_bytes,), Calls(weight_gradient=copies))
        return elements

    def checkpoint(self, where: Num) -> None:
        """The module keeps only its inputs, and runs its forward pass again before its backward."""
        module, remade = self.module, 0
        for work in module.work:
            work.calls = work.calls._replace(recompute=work.calls.recompute + work.calls.forward * where)
        inputs = {tensor.name for tensor in module.inputs}
        for tensor in module.tensors:
            if tensor.lifetime == "saved":
                if tensor.name not in inputs:
                    remade = remade + tensor.bytes * tensor.kept * where / self.element_bytes
                tensor.kept = np.logical_and(tensor.kept, np.logical_not(where))
        for tensor in module.tensors:
            if tensor.lifetime == "temporary":
                tensor.elements = tensor.elements + remade
        others, module.tensors = module.tensors, []
        for tensor in module.inputs:
            self.save(tensor, where)
        module.tensors += others

    def discard_output(self, where: Num) -> None:
        """As `checkpoint`, and the modules that would save this one's output get it back only then."""
        name = self.module.name
        self.checkpoint(where)
        for reader in self.block:
            saved = [each for each in reader.tensors if each.name == name and each.lifetime == "saved"]
            for output in saved:
                for tensor in reader.tensors:
                    if tensor.lifetime == "temporary":
                        # The output is computed again, and then copied to where the first one was.
                        tensor.elements = tensor.elements + 2 * output.elements * output.kept * where
                output.kept = np.logical_and(output.kept, np.logical_not(where))


Describe = Callable[[Builder], None]
"""Fills the block of one sublayer."""
