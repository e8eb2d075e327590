"""What a script's settings of torch_npu's allocator change."""

from raysearch.job import Hardware
from raysearch.job.launch import Launch
from raysearch.job.presets import PRESETS

# Real out-of-memory messages show about this much, and experiments/npu_fragmentation.py under 1%.
_WITH_EXPANDABLE_SEGMENTS = 0.025


def fragmentation(hardware: Hardware, launch: Launch | None) -> float:
    """The presets' figure is for fixed segments, the default. One that the user changed is kept."""
    settings = launch.variables.get("PYTORCH_NPU_ALLOC_CONF", "") if launch else ""
    expands = "expandable_segments:True" in settings.replace(" ", "").split(",")
    is_the_presets = hardware.fragmentation == PRESETS["ascend-910b"].fragmentation
    if hardware.device == "npu" and expands and is_the_presets:
        return _WITH_EXPANDABLE_SEGMENTS
    return hardware.fragmentation
