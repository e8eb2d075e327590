"""An Ascend NPU, with torch_npu and HCCL, and the kernels that MindSpeed runs on it."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from raysearch.errors import ClusterError
from raysearch.worker.devices.accelerator import Accelerator
from raysearch.worker.devices.scaled_mm import Pass, random_matrix

# FlashAttentionScore takes a causal mask of this one size for every sequence length.
_MASK_SIDE = 2048
_CAUSAL_FROM_THE_END, _BAND = 3, 4
# npu_grouped_matmul's codes: one tensor as the result, and the dimension that the groups divide.
_ONE_OUTPUT, _BY_ROWS, _BY_INNER = 3, 0, 2


class Npu(Accelerator):
    kind = "npu"
    backend = "hccl"

    def __init__(self, local_rank: int) -> None:
        try:
            import torch_npu
            from torch_npu.contrib import transfer_to_npu  # noqa: F401 - sends torch.cuda calls to the NPU
        except (ImportError, RuntimeError) as error:
            raise ClusterError(
                f"torch_npu does not load ({error}). Pass the interpreter that has it as --python, and "
                "CANN's environment as --setup 'source .../set_env.sh'."
            ) from error
        super().__init__(torch_npu.npu, local_rank)
        self.software = (f"torch_npu {torch_npu.__version__}",)
        # Older releases cannot ask.
        if ask_version := getattr(torch_npu.npu.utils, "get_cann_version", None):
            self.software += (f"CANN {ask_version() or 'unknown'}",)
        # As MindSpeed does. Otherwise some operators are compiled for each new shape.
        torch_npu.npu.set_compile_mode(jit_compile=False)
        _name_types_as_on_cuda()
        _allow_the_fake_process_group()

    def adapt_megatron(self) -> None:
        from megatron.core.tensor_parallel import random

        # Megatron's own reaches for CUDA's generators, which torch_npu 2.7 does not redirect.
        random._set_cuda_rng_state = lambda state, *_, **__: self.api.set_rng_state(state)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        result: Tensor = torch.ops.npu.npu_rms_norm(x, weight, epsilon=eps)[0]
        return result

    @cached_property
    def _causal_mask(self) -> Tensor:
        """Boolean, since with an additive mask torch_npu writes the scores to memory."""
        return torch.ones(_MASK_SIDE, _MASK_SIDE, dtype=torch.bool).triu_(1).to(self.torch_device)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None = None, causal: bool = True
    ) -> Tensor:
        masking = {"atten_mask": self._causal_mask, "sparse_mode": _CAUSAL_FROM_THE_END} if causal else {}
        return self._fusion_attention(query, key, value, scale, **masking)

    def window_attention(
        self, query: Tensor, key: Tensor, value: Tensor, window: int, scale: float | None = None
    ) -> Tensor:
        band = {"sparse_mode": _BAND, "pre_tockens": window - 1, "next_tockens": 0}
        return self._fusion_attention(query, key, value, scale, atten_mask=self._causal_mask, **band)

    def _fusion_attention(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, **masking: object
    ) -> Tensor:
        heads, width = query.shape[2:]
        output: Tensor = torch.ops.npu.npu_fusion_attention(
            *(x.flatten(2) for x in (query, key, value)), heads, "SBH", scale=scale or width**-0.5, **masking
        )[0]
        return output.view(query.shape)

    def swiglu(self, x: Tensor) -> Tensor:
        result: Tensor = torch.ops.npu.npu_swiglu(x, dim=-1)
        return result

    def rope(self, x: Tensor, angles: Tensor) -> Tensor:
        result: Tensor = _Rope.apply(x, angles.cos().to(x.dtype), angles.sin().to(x.dtype))
        return result

    def grouped_matmul(self, x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        result: Tensor = _GroupedMatmul.apply(x, weights, ends)
        return result

    def narrow_product(
        self, precision: str, rows: int, inner: int, columns: int, phase: Pass
    ) -> Callable[[], Tensor]:
        """With MindSpeed's kernels. `torch._scaled_mm` takes other scales here, or falls back to the host."""
        import torch_npu

        ops, scaling = torch.ops.npu, dict[str, object]()
        if precision == "fp8":
            cast = cast_weight = partial(ops.npu_dynamic_quant, quant_mode="pertensor")
        elif precision == "mxfp8":
            cast = cast_weight = partial(ops.npu_dynamic_mx_quant, axis=-1)
            exponents = torch_npu.float8_e8m0fnu
            scaling = {"scale_dtype": exponents, "pertoken_scale_dtype": exponents, "group_sizes": [1, 1, 32]}
        elif precision == "blockwise fp8":
            cast, cast_weight = (partial(ops.npu_dynamic_block_quant, row_block_size=n) for n in (1, 128))
            scaling = {"group_sizes": [1, 128, 128]}
        else:
            raise ValueError(f"MindSpeed has no product in {precision}")
        where, narrow = self.torch_device, torch.float8_e4m3fn
        left, left_scales = cast(random_matrix(rows, inner, where), dst_type=narrow)
        right, right_scales = cast_weight(random_matrix(columns, inner, where), dst_type=narrow)
        operands = left, right.t(), right_scales.transpose(0, 1) if scaling else right_scales
        return partial(
            ops.npu_quant_matmul,
            *operands,
            pertoken_scale=left_scales,
            output_dtype=torch.bfloat16,
            **scaling,
        )


class _Rope(torch.autograd.Function):
    """torch_npu's own backward pass keeps the input, which MindSpeed's does not."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
        ctx.save_for_backward(cos, sin)
        return torch.ops.npu.npu_rotary_mul(x.contiguous(), cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        # The transpose of the rotation: each half takes the other half's sines, with their sign turned.
        turned = -torch.cat(sin.chunk(2, -1)[::-1], -1)
        return torch.ops.npu.npu_rotary_mul(grad.contiguous(), cos, turned), None, None


class _GroupedMatmul(torch.autograd.Function):
    """torch_npu has no backward pass for it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(x, weights, ends)
        return _grouped(x, weights, ends, _BY_ROWS)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weights, ends = ctx.saved_tensors
        grad = grad.contiguous()
        of_weights = _grouped(x.t(), grad, ends, _BY_INNER).view(weights.shape)
        return _grouped(grad, weights.transpose(1, 2), ends, _BY_ROWS), of_weights, None


def _grouped(left: Tensor, right: Tensor, ends: Tensor, divided: int) -> Tensor:
    products: list[Tensor] = torch.ops.npu.npu_grouped_matmul(
        [left], [right], group_list=ends, split_item=_ONE_OUTPUT, group_type=divided, group_list_type=0
    )
    return products[0]


def _name_types_as_on_cuda() -> None:
    """Megatron's optimizer knows a tensor by a name such as torch.cuda.BFloat16Tensor."""
    tensor_type = Tensor.type

    def cuda_spelling(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        answer = tensor_type(tensor, *args, **kwargs)
        return answer.replace("torch.npu.", "torch.cuda.") if isinstance(answer, str) else answer

    setattr(Tensor, "type", cuda_spelling)  # noqa: B010


def _allow_the_fake_process_group() -> None:
    import torch.testing._internal.distributed.fake_pg

    devices = torch.distributed.Backend.backend_capability["fake"]
    if "npu" not in devices:
        devices.append("npu")
