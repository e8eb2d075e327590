"""What the hook asks of a device: to wait for it, its peak memory, and its profiler."""

from __future__ import annotations

import gc
import time
from pathlib import Path
from typing import Any

import torch


class Meter:
    """A GPU's. The others differ from it in a call or two."""

    flops = 0
    """Of the last step that was watched, where counting them cannot disturb the training code."""

    def __init__(self, limit_bytes: int | None) -> None:
        self.limit_bytes = limit_bytes
        self._peak_bytes = 0

    @property
    def api(self) -> Any:
        return torch.cuda

    def start(self) -> None:
        """Called when the rank has chosen its device, and before it builds its model."""
        if self.limit_bytes:
            total = self.api.get_device_properties(self.api.current_device()).total_memory
            self.api.set_per_process_memory_fraction(min(1.0, self.limit_bytes / total))

    def synchronize(self) -> None:
        self.api.synchronize()

    def now(self) -> Any:
        """A moment in the device's queue, which is not waited for."""
        event = self.api.Event(enable_timing=True)
        event.record()
        return event

    def seconds(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end)) / 1e3

    def levels_bytes(self) -> tuple[int, int]:
        """The live tensors, and their peak since this or `take_peak_bytes` was last called."""
        live_bytes, peak_bytes = self._read_and_reset()
        self._peak_bytes = max(self._peak_bytes, peak_bytes)
        return live_bytes, peak_bytes

    def take_peak_bytes(self) -> int:
        """The peak of live tensors since the last call, or 0 if it is not known."""
        self.levels_bytes()
        peak_bytes, self._peak_bytes = self._peak_bytes, 0
        return peak_bytes

    def _read_and_reset(self) -> tuple[int, int]:
        levels = int(self.api.memory_allocated()), int(self.api.max_memory_allocated())
        self.api.reset_peak_memory_stats()
        return levels

    def stop_watching(self) -> None:
        """Called before the timed steps."""

    def profiler(self, folder: Path, rank: int, steps: int) -> Any:
        """One that warms up for a step, and then records these."""
        collection = torch.profiler.record_function("Python GC")

        def mark(phase: str, _: object) -> None:
            if phase == "start":
                collection.__enter__()
            else:
                collection.__exit__(None, None, None)

        def export(done: Any) -> None:
            gc.callbacks.remove(mark)
            done.export_chrome_trace(str(folder / f"rank-{rank}.json.gz"))

        gc.callbacks.append(mark)
        return torch.profiler.profile(
            activities=torch.profiler.supported_activities(),
            schedule=torch.profiler.schedule(wait=0, warmup=1, active=steps, repeat=1),
            on_trace_ready=export,
            record_shapes=True,
            profile_memory=True,
        )


class NpuMeter(Meter):
    @property
    def api(self) -> Any:
        # Not torch.cuda, which only transfer_to_npu turns into this.
        import torch_npu

        return torch_npu.npu

    def profiler(self, folder: Path, rank: int, steps: int) -> Any:
        import torch_npu

        return torch_npu.profiler.profile(
            activities=[torch_npu.profiler.ProfilerActivity.CPU, torch_npu.profiler.ProfilerActivity.NPU],
            schedule=torch_npu.profiler.schedule(wait=0, warmup=1, active=steps, repeat=1),
            on_trace_ready=torch_npu.profiler.tensorboard_trace_handler(
                str(folder), worker_name=f"rank{rank}"
            ),
            record_shapes=True,
            profile_memory=True,
            # Level 0 has neither the kernels' shapes nor the communication files.
            experimental_config=torch_npu.profiler._ExperimentalConfig(
                profiler_level=torch_npu.profiler.ProfilerLevel.Level1,
                data_simplification=True,
                gc_detect_threshold=1,
            ),
        )


class CpuMeter(Meter):
    """Following every tensor is slow, so it ends with the warm-up."""

    _tracker: Any = None

    def start(self) -> None:
        from ..devices.observers import MemoryTracker

        self._tracker = MemoryTracker(self.limit_bytes or 2**62)
        self._tracker.__enter__()

    def synchronize(self) -> None:
        pass

    def now(self) -> float:
        return time.perf_counter()

    def seconds(self, start: float, end: float) -> float:
        return end - start

    def take_peak_bytes(self) -> int:
        if self._tracker is not None:
            self.flops, self._tracker.flops = self._tracker.flops, 0
        return super().take_peak_bytes()

    def _read_and_reset(self) -> tuple[int, int]:
        if self._tracker is None:
            return 0, 0
        self._tracker.subtract_freed()
        live_bytes, peak_bytes = self._tracker.live_bytes, self._tracker.peak_bytes
        self._tracker.peak_bytes = live_bytes
        return live_bytes, peak_bytes

    def stop_watching(self) -> None:
        if self._tracker is not None:
            self._tracker.__exit__(None, None, None)
            self._tracker = None


def meter_for(kind: str, limit_bytes: int | None) -> Meter:
    return {"cpu": CpuMeter, "cuda": Meter, "npu": NpuMeter}[kind](limit_bytes)
