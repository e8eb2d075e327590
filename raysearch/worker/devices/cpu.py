"""A CPU core as a device, with gloo. Its memory is the tracked bytes of live tensors."""

import os
import platform
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from raysearch.worker.devices.base import Device
from raysearch.worker.devices.cuda_on_cpu import redirect_megatron, redirect_torch
from raysearch.worker.devices.observers import MemoryTracker, Observer

# An older torch answers grouped queries on a CPU by writing the scores to memory.
_FLASH_TAKES_QUERY_GROUPS = torch.__version__ >= "2.10"

# The rest is left to the interpreters, Ray, gloo's copies and whatever else the machine runs.
_USABLE_PART_OF_RAM = 0.6


class Cpu(Device):
    kind = "cpu"
    backend = "gloo"

    def __init__(self, local_size: int) -> None:
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)
        self.torch_device = torch.device("cpu")
        self.name = _processor_name()
        self.memory_bytes = int(_ram_bytes() * _USABLE_PART_OF_RAM / local_size)
        redirect_torch()

    def adapt_megatron(self) -> None:
        redirect_megatron()

    def synchronize(self) -> None:
        pass

    def time_s(self, phases: Sequence[Callable[[], object]]) -> list[float]:
        times = []
        for phase in phases:
            start = time.perf_counter()
            phase()
            times.append(time.perf_counter() - start)
        return times

    def observe(self, limit_bytes: int | None) -> Observer:
        return MemoryTracker(min(limit_bytes or self.memory_bytes, self.memory_bytes))

    def peak_bytes(self, seen: Observer, steps: Callable[[], object]) -> int:
        steps()
        return seen.peak_bytes

    def release(self) -> None:
        pass

    def rms_norm(self, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        result: torch.Tensor = _RmsNorm.apply(x, weight, eps)
        return result

    def _attention(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float | None,
        mask: torch.Tensor | None,
        causal: bool,
    ) -> torch.Tensor:
        batch, groups = key.shape[1:3]
        if _FLASH_TAKES_QUERY_GROUPS or groups == query.shape[2]:
            return super()._attention(query, key, value, scale, mask, causal)
        # Each group becomes a sample of its own, whose heads all view one key and one value.
        query = query.unflatten(2, (groups, -1)).flatten(1, 2)
        key, value = (x.flatten(1, 2)[:, :, None].expand(-1, -1, query.shape[2], -1) for x in (key, value))
        output = super()._attention(query, key, value, scale, mask, causal)
        return output.reshape(len(output), batch, -1, output.shape[-1])


class _RmsNorm(torch.autograd.Function):
    """torch's CPU RMSNorm is a chain of operators that keeps twice the memory of a fused kernel."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        scale = x.float().square().mean(-1, keepdim=True).add_(eps).rsqrt_().to(x.dtype)
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        product = (grad * x).mul_(scale)
        grad_weight = product.flatten(0, -2).sum(0)
        along_x = product.mul_(weight).mean(-1, keepdim=True).mul_(scale)
        del product
        return (grad * weight).addcmul_(x, along_x, value=-1).mul_(scale), grad_weight, None


def _processor_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def _ram_bytes() -> int:
    """The machine's memory, or its container's if that is less."""
    files = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
    texts = [file.read_text().strip() for file in files if file.exists()]
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([installed, *(int(text) for text in texts if text.isdigit())])
