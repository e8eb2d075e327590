"""The hardware that a benchmark starts from: the right preset, a withheld one, or another device's."""

from raysearch.job import Hardware
from raysearch.job.presets import PRESETS

_DATASHEET = (
    *("device", "devices_per_node", "cores", "memory_gib", "memory_gb_per_s", "tiers", "full_mesh"),
    *("half_tflops", "fp32_tflops", "fp8_tflops", "fp4_tflops", "intra_node_gb_per_s", "inter_node_gb_per_s"),
)
OTHERS = ("a100", "h100", "h20", "b200", "ascend-910b")


def withheld(preset: str) -> Hardware:
    """The datasheet with the default efficiencies, as a user would write it for a device that has no preset.

    The default time of a launch was fitted on GPUs, so they get Ascend's.
    """
    own = PRESETS[preset]
    launch_us = PRESETS["a100" if own.device == "npu" else "ascend-910b"].launch_us
    return Hardware(name="withheld", launch_us=launch_us, **{name: getattr(own, name) for name in _DATASHEET})


def wrong(preset: str, other: str) -> Hardware:
    """Another device's preset, with this one's memory."""
    return PRESETS[other].replace(memory_gib=PRESETS[preset].memory_gib)


def starts(preset: str) -> dict[str, Hardware]:
    others = {f"wrong: {other}": wrong(preset, other) for other in OTHERS if other != preset}
    return {"right": PRESETS[preset], "withheld": withheld(preset), **others}
