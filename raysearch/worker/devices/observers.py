"""Dispatch modes that watch every operator that torch executes. The hook takes this file along."""

import math
import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

_GIB = 2**30


def _flops_beyond_torchs_table(name: str, args: Any, result: Any) -> int:
    """It lacks the CPU's attention and all of torch_npu. Attention's backward is five matmuls to two."""
    if name.startswith("_scaled_dot_product"):
        backward = name.endswith("backward")
        query, key = args[1:3] if backward else args[:2]
        return int((10 if backward else 4) * math.prod(query.shape) * key.shape[-2])
    if name.startswith("npu_fusion_attention"):
        return int((10 if "grad" in name else 4) * args[0].numel() * len(args[1]))
    if name == "npu_grouped_matmul":
        return int(2 * args[0][0].numel() * args[1][0].shape[-1])
    if name == "matmul":
        return int(2 * result.numel() * args[0].shape[-1])
    if name == "matmul_backward":
        return int(2 * args[0].numel() * args[1].shape[-1] * sum(args[3]))
    return 0


class Observer(TorchDispatchMode):
    """Counts the FLOPs of matmuls and attention. As is usual, masked-out attention scores count too."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self.peak_bytes = 0
        """Stays 0 on a device whose allocator keeps the peak."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        op = func.overloadpacket
        if op in flop_registry and not op.__name__.startswith("_scaled_dot_product"):
            self.flops += flop_registry[op](*args, **kwargs, out_val=result)
        else:
            self.flops += _flops_beyond_torchs_table(op.__name__, args, result)
        return result


class MemoryTracker(Observer):
    """Also follows the bytes of live tensors made while it is on, and holds them to a limit."""

    def __init__(self, limit_bytes: int) -> None:
        super().__init__()
        self.limit_bytes = limit_bytes
        self.live_bytes = 0
        self._storages: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._freed: list[int] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        for leaf in (result,) if isinstance(result, torch.Tensor) else tree_leaves(result):
            if isinstance(leaf, torch.Tensor):
                self._track(leaf.untyped_storage())
        return result

    def subtract_freed(self) -> None:
        while self._freed:
            self.live_bytes -= self._freed.pop()

    def _track(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()
        if key in self._storages:
            return

        # gloo's threads free tensors too, so a callback only appends and this thread does the sums.
        def on_free(_: object) -> None:
            del self._storages[key]
            self._freed.append(size)

        self._storages[key] = weakref.ref(storage, on_free)
        self.subtract_freed()
        self.live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        if self.live_bytes > self.limit_bytes:
            raise torch.OutOfMemoryError(
                f"CPU device out of memory: live tensors reached {self.live_bytes / _GIB:.4g} GiB "
                f"and the limit is {self.limit_bytes / _GIB:.4g} GiB"
            )
