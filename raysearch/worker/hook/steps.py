"""Finds the training steps in code that we did not write, reports each, and ends the run after the last."""

from __future__ import annotations

import functools
import inspect
import math
import os
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any, NoReturn

from .events import Events
from .imports import wrap

# Where Megatron's train_step returns the gradient norm: it gained three results before that one in 2024.
_OLD_RESULTS, _OLD_NORM, _NEW_NORM = 4, 2, 5


class Steps:
    """A step is a call of Megatron's train_step or, in a loop of the user's own, of the first optimizer."""

    def __init__(self, settings: dict[str, Any], events: Events, out: Path) -> None:
        self._settings, self._events, self._out = settings, events, out
        self._rank = int(os.environ["RANK"])
        self.count = self._updates = 0
        self._meter: Any = None
        self._profiler: Any = None
        self._watch: Any = None
        self._optimizer: object = None
        self._inside = self._started = self._exporting = False
        self._clock = time.perf_counter()

    def attach(self, torch: Any) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        from .meters import meter_for

        self._meter = meter_for(self._settings["device"], self._settings["limit_bytes"])
        register_optimizer_step_post_hook(self._after_optimizer)

        @wrap(torch.distributed, "init_process_group")
        def init_process_group(start: Any, *args: Any, **kwargs: Any) -> None:
            start(*args, **kwargs)
            self._events.beat()
            # By now MindSpeed has put its own train_step in place.
            self._wrap_train_steps()
            if not self._started:
                self._started = True
                self._meter.start()

    def after_log_line(self, iteration: int) -> None:
        """Code with neither kind of step, which goes on past --exit-interval, ends here."""
        if not self.count and iteration > self._settings["exit_interval"]:
            os._exit(0)

    def at_exit(self) -> None:
        if self._started and not self.count:
            self._events.send("memory", peak_bytes=self._meter.take_peak_bytes())

    def _wrap_train_steps(self) -> None:
        for name, module in list(sys.modules.items()):
            step = vars(module).get("train_step") if inspect.ismodule(module) else None
            if inspect.isfunction(step) and (
                name.startswith(("megatron.", "mindspeed"))
                or "forward_step_func" in step.__code__.co_varnames
            ):
                vars(module)["train_step"] = self._recorded(step)

    def _recorded(self, train_step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(train_step)
        def step(*args: Any, **kwargs: Any) -> Any:
            if self._inside:
                return train_step(*args, **kwargs)
            if not self.count:
                self._events.beat()
                self._find_layers([*args, *kwargs.values()])
                self._clock = time.perf_counter()
            self._inside = True
            try:
                with self._watching():
                    result = train_step(*args, **kwargs)
            finally:
                self._inside = False
            self._ended(*_read(result))
            if self._updates == self._settings["steps"]:
                if self._watch:
                    self._events.send("layers", **self._watch.report())
                self._leave()
            return result

        return step

    def _find_layers(self, arguments: list[Any]) -> None:
        from .layers import LayerWatch
        from .parameters import chunks_among

        if self._settings["watch"] and (chunks := chunks_among(arguments)):
            self._watch = LayerWatch(chunks, self._meter)

    def _watching(self) -> AbstractContextManager[None]:
        """Memory in the last step of the warm-up, and time in the steps that are timed."""
        update, warm_up = self._updates + 1, self._settings["warm_up"]
        watching: AbstractContextManager[None] = nullcontext()
        if self._watch and "memory" in self._settings["watch"] and update == warm_up:
            watching = self._watch.sizing()
        elif self._watch and "time" in self._settings["watch"] and self._is_timed(update):
            watching = self._watch.timing()
        return watching

    def _after_optimizer(self, optimizer: object, *_: object) -> None:
        if self._inside:
            return
        self._optimizer = self._optimizer or optimizer
        if optimizer is self._optimizer:
            # It is let run to its log line, which holds the loss.
            if self._updates == self._settings["steps"]:
                self._leave()
            self._ended(None, None, False)

    def _ended(self, loss: float | None, grad_norm: float | None, skipped: bool) -> None:
        self._meter.synchronize()
        time_s, warm_up = time.perf_counter() - self._clock, self._settings["warm_up"]
        self.count += 1
        self._updates += not skipped
        peak_bytes = self._meter.take_peak_bytes()
        self._events.send(
            "step",
            time_s=time_s,
            loss=loss,
            grad_norm=grad_norm,
            timed=not skipped and self._is_timed(self._updates),
            # The first update makes the optimizer's state, so only later steps show the steady peak.
            peak_bytes=peak_bytes if self._updates > 1 else 0,
            flops=self._meter.flops,
        )
        if self._updates == warm_up:
            self._meter.stop_watching()
        if not skipped:
            self._profile()
        self._clock = time.perf_counter()

    def _is_timed(self, update: int) -> bool:
        """The profiler warms up for a step, and the other ranks wait in the next while it writes."""
        first, last = self._settings["profile_steps"]
        is_near_the_profiler = self._settings["profile_ranks"] and first - 1 <= update <= last + 1
        return update > self._settings["warm_up"] and not is_near_the_profiler

    def _profile(self) -> None:
        if self._rank not in self._settings["profile_ranks"]:
            return
        first, last = self._settings["profile_steps"]
        if self._profiler:
            # The last step writes the trace, which takes minutes on an NPU.
            self._exporting = self._updates == last
            if self._exporting:
                self._events.beat_while(lambda: True, until=lambda: not self._exporting)
            self._profiler.step()
            if self._exporting:
                self._profiler.stop()
                self._profiler, self._exporting = None, False
        elif self._updates == first - 2:
            self._out.mkdir(exist_ok=True)
            self._profiler = self._meter.profiler(self._out, self._rank, last - first + 1)
            self._profiler.start()

    def _leave(self) -> NoReturn:
        """Before whatever the code does at the end of training, such as saving."""
        import torch.distributed as dist

        sys.stdout.flush()
        # The first rank out of the barrier may close its connections on the others.
        with suppress(RuntimeError):
            if dist.is_initialized():
                dist.barrier()
        os._exit(0)


def _read(result: Any) -> tuple[float | None, float | None, bool]:
    """The loss, the gradient norm, and whether the update was skipped, from what train_step returned."""
    if not (isinstance(result, tuple) and len(result) >= _OLD_RESULTS and isinstance(result[0], dict)):
        return None, None, False
    losses = result[0]
    loss = losses.get("lm loss", losses.get("loss", next(iter(losses.values()), None)))
    return (
        _finite(loss),
        _finite(result[_NEW_NORM if len(result) > _NEW_NORM + 1 else _OLD_NORM]),
        bool(result[1]),
    )


def _finite(value: Any) -> float | None:
    try:
        return float(value) if math.isfinite(float(value)) else None
    except (TypeError, ValueError, RuntimeError):
        return None
