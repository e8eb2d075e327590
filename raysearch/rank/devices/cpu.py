"""A CPU core as a device, with gloo. Its memory is the tracked bytes of live tensors."""

import functools
import logging
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import psutil
import torch

from raysearch.rank.devices.base import Device, Observation
from raysearch.rank.devices.observers import MemoryTracker

# The rest is left to the interpreters, Ray, gloo's copies and whatever else the machine runs.
_USABLE_PART_OF_RAM = 0.6


class Cpu(Device):
    kind = "cpu"
    backend = "gloo"
    fused_adam = True

    def __init__(self, local_size: int) -> None:
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)
        self.torch_device = torch.device("cpu")
        self.name = _processor_name()
        self.memory_bytes = int(_ram_bytes() * _USABLE_PART_OF_RAM / local_size)
        _redirect_cuda_to_cpu()

    def synchronize(self) -> None:
        pass

    def time_s(self, phases: Sequence[Callable[[], object]]) -> list[float]:
        times = []
        for phase in phases:
            start = time.perf_counter()
            phase()
            times.append(time.perf_counter() - start)
        return times

    @contextmanager
    def observe(self, limit_bytes: int | None) -> Iterator[Observation]:
        seen = Observation()
        with MemoryTracker(seen, min(limit_bytes or self.memory_bytes, self.memory_bytes)):
            yield seen

    def peak_bytes(self, seen: Observation, steps: Callable[[], None]) -> int:
        steps()
        return seen.peak_bytes

    def release(self) -> None:
        pass

    def rms_norm(self, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        result: torch.Tensor = _RmsNorm.apply(x, weight, eps)
        return result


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
    return min([psutil.virtual_memory().total, *(int(text) for text in texts if text.isdigit())])


class _Inert:
    """Stands in for a CUDA stream or event: every method does nothing."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __getattr__(self, name: str) -> Callable[..., "_Inert"]:
        return _Inert


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    return make


def _redirect_cuda_to_cpu() -> None:
    """megatron-core names CUDA throughout. Do for the CPU what transfer_to_npu does for Ascend."""
    tensor_type = torch.Tensor.type

    def cuda_spelling(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        answer = tensor_type(tensor, *args, **kwargs)
        return answer.replace("torch.", "torch.cuda.") if isinstance(answer, str) else answer

    def set_rng_state(state: torch.Tensor, *args: object, **kwargs: object) -> None:
        torch.set_rng_state(state)

    def get_rng_state(*args: object, **kwargs: object) -> torch.Tensor:
        return torch.get_rng_state()

    isend = torch.distributed.isend

    def isend_alias(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        # Megatron swaps out a tensor's storage right after an asynchronous send. NCCL keeps the old
        # one alive, but gloo would send freed memory.
        return isend(tensor.detach(), *args, **kwargs)

    replacements: list[tuple[object, str, object]] = [
        (torch.cuda, "current_device", lambda: "cpu"),
        (torch.cuda, "synchronize", _Inert),
        (torch.cuda, "current_stream", _Inert),
        (torch.cuda, "stream", nullcontext),
        (torch.cuda, "manual_seed", torch.default_generator.manual_seed),
        (torch.cuda, "get_rng_state", get_rng_state),
        (torch.cuda.random, "get_rng_state", get_rng_state),
        (torch.distributed, "isend", isend_alias),
        (torch.distributed.distributed_c10d, "isend", isend_alias),
        (torch.Tensor, "cuda", lambda tensor, *args, **kwargs: tensor),
        (torch.Tensor, "type", cuda_spelling),
    ]
    factories = ("empty", "full", "ones", "tensor", "zeros")
    replacements += [(torch, name, _on_cpu(getattr(torch, name))) for name in factories]
    for owner, name, replacement in replacements:
        setattr(owner, name, replacement)

    from megatron.core.tensor_parallel import random

    random._set_cuda_rng_state = set_rng_state
    # It warns whenever the CPU's generator moves along with the device's, and here they are one.
    logging.getLogger(random.__name__).setLevel(logging.ERROR)
    # Replaced last, because torch's own modules subclass and inspect it as megatron-core loads them.
    setattr(torch.cuda, "Stream", _Inert)  # noqa: B010
