"""Tells of each collective that this rank starts, with the kind of parallelism that its group serves."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .imports import wrap
from .parameters import size_bytes

# The methods of a process group, whose names differ between torch's releases.
_KINDS = {
    "all_reduce": r"allreduce.*",
    "all_gather": r"_?all_?gather.*",
    "reduce_scatter": r"_?reduce_scatter.*",
    "all_to_all": r"all_?to_?all.*",
    "send_recv": r"send",
}
# By the first of these in the name under which Megatron or MindSpeed keeps the group.
_PURPOSES = {"DATA": "dp", "PIPELINE": "pp", "EXPERT": "ep", "CONTEXT": "cp", "TENSOR": "tp", "_TP_": "tp"}


def _purposes() -> dict[int, str]:
    """By each group's id."""
    found = {}
    for module_name, module in list(sys.modules.items()):
        if module_name.endswith(("parallel_state", "model_parallel_utils")):
            for name, value in vars(module).items():
                purpose = next((purpose for word, purpose in _PURPOSES.items() if word in name), None)
                for group in (value if isinstance(value, list) else [value]) if purpose else ():
                    found[id(group)] = str(purpose)
    return found


@contextmanager
def telling(tell: Callable[[str, str, int], None]) -> Iterator[None]:
    """`tell` gets the kind, the purpose, and the bytes of the larger of its input and its output.

    The groups' own methods are wrapped, since Megatron keeps references to torch.distributed's functions.
    """
    groups, purposes, originals = torch.distributed.ProcessGroup, _purposes(), {}

    def wrapper(kind: str) -> Callable[..., Any]:
        def call(start: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
            if group.size() > 1:
                tell(kind, purposes.get(id(group), "other"), max(map(size_bytes, args[:2]), default=0))
            return start(group, *args, **kwargs)

        return call

    for kind, pattern in _KINDS.items():
        for name in filter(re.compile(pattern).fullmatch, list(vars(groups))):
            originals[name] = vars(groups)[name]
            wrap(groups, name)(wrapper(kind))
    try:
        yield
    finally:
        for name, original in originals.items():
            setattr(groups, name, original)
