"""What the trainer and the probes need from a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import MappingProxyType

import torch
import torch.nn.functional as F
from torch import Tensor

from raysearch.worker.devices.observers import Observer
from raysearch.worker.devices.scaled_mm import Pass, scaled_product

DTYPES = MappingProxyType({"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16})


class Device(ABC):
    kind: str
    backend: str
    torch_device: torch.device
    name: str
    memory_bytes: int
    software: tuple[str, ...] = ()
    """Its own libraries, each with its version."""

    def adapt_megatron(self) -> None:  # noqa: B027 - most devices need nothing
        """Called once megatron-core has been imported."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all queued work."""

    @abstractmethod
    def time_s(self, phases: Sequence[Callable[[], object]]) -> list[float]:
        """Run the phases in order and return the device's time in each, without waits for the host."""

    @abstractmethod
    def observe(self, limit_bytes: int | None) -> Observer:
        """Hold tensors to a limit from now on, and count FLOPs in a `with`. Too slow for timed steps."""

    @abstractmethod
    def peak_bytes(self, seen: Observer, steps: Callable[[], object]) -> int:
        """Run the timed steps and return their peak of live tensors."""

    @abstractmethod
    def release(self) -> None:
        """Lift the memory limit and give back what is cached."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """RMSNorm that keeps only its input for the backward pass, as the frameworks' kernels do."""
        return F.rms_norm(x, weight.shape, weight, eps)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None = None, causal: bool = True
    ) -> Tensor:
        """Flash attention. Shapes are [sequence, batch, heads, width], and fewer queries are the last."""
        queries, keys = len(query), len(key)
        mask = _additive_mask(queries, keys, query.dtype, query.device) if causal and queries < keys else None
        return self._attention(query, key, value, scale, mask, causal and mask is None)

    def window_attention(
        self, query: Tensor, key: Tensor, value: Tensor, window: int, scale: float | None = None
    ) -> Tensor:
        """Each query sees this many keys, its own included. torch has no kernel, so it goes in pieces."""
        if window >= len(key):
            return self.attention(query, key, value, scale)
        outputs, end = [], len(key) - len(query)
        for piece in query.split(window):
            seen, end = slice(max(end - window, 0), end + len(piece)), end + len(piece)
            mask = _band_mask(len(piece), end - seen.start, window, query.dtype, query.device)
            outputs.append(self._attention(piece, key[seen], value[seen], scale, mask, False))
        return torch.cat(outputs)

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        mask: Tensor | None,
        causal: bool,
    ) -> Tensor:
        query, key, value = (x.permute(1, 2, 0, 3) for x in (query, key, value))
        output = F.scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=mask,
            is_causal=causal,
            scale=scale,
            enable_gqa=query.shape[1] != key.shape[1],
        )
        return output.permute(2, 0, 1, 3)

    def narrow_product(
        self, precision: str, rows: int, inner: int, columns: int, phase: Pass
    ) -> Callable[[], Tensor]:
        """A product of random matrices that are already cast to FP8 or FP4."""
        return scaled_product(self.torch_device, precision, rows, inner, columns, phase)

    # torch has no kernel for these three, so only some devices have them fused.

    def swiglu(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up

    def rope(self, x: Tensor, angles: Tensor) -> Tensor:
        """Of shapes [sequence, batch, heads, width] and [sequence, 1, 1, width]."""
        first, second = x.chunk(2, -1)
        return x * angles.cos().to(x.dtype) + torch.cat((-second, first), -1) * angles.sin().to(x.dtype)

    def grouped_matmul(self, x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        """Each run of x's rows, up to its end, times its matrix of `weights` [groups, in, out]."""
        runs = x.tensor_split(ends[:-1].tolist())
        return torch.cat([rows @ weight for rows, weight in zip(runs, weights, strict=True)])


@lru_cache(maxsize=2)
def _additive_mask(queries: int, keys: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    # Cached so that all layers share a rank's two masks instead of each keeping its own.
    return torch.full((queries, keys), -torch.inf, dtype=dtype, device=device).triu_(keys - queries + 1)


@lru_cache(maxsize=8)
def _band_mask(queries: int, keys: int, window: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    hidden = torch.full((queries, keys), -torch.inf, dtype=dtype, device=device)
    return hidden.triu(keys - queries + 1) + hidden.tril(keys - queries - window)
