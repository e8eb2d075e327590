"""Built-in hardware. docs/prediction.md says where the figures come from."""

import re
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

from raysearch.job.hardware import DeviceKind, Hardware, Tier

_A100 = Hardware(
    name="a100",
    device="cuda",
    devices_per_node=8,
    cores=108,
    memory_gib=79.2,
    half_tflops=312,
    fp32_tflops=19.5,
    memory_gb_per_s=2039,
    intra_node_gb_per_s=300,
    inter_node_gb_per_s=25,
    compute_efficiency=0.82,
    attention_efficiency=0.5,
    link_efficiency=0.85,
    kernel_us=4,
    host_memory_gib=2048,
    host_link_gb_per_s=12,
    host_memory_gb_per_s=25,
)

_H100 = _A100.replace(
    name="h100",
    cores=132,
    half_tflops=989,
    fp32_tflops=67,
    fp8_tflops=1979,
    memory_gb_per_s=3350,
    intra_node_gb_per_s=450,
    inter_node_gb_per_s=50,
    compute_efficiency=0.72,
    kernel_us=3,
    collective_us=7,
    network_efficiency=0.85,
    exchange_efficiency=0.6,
    attention_efficiency=0.55,
    launch_us=40,
    time_spread=0.45,
    host_link_gb_per_s=40,
    host_memory_gb_per_s=40,
)

_H200 = _H100.replace(name="h200", memory_gib=139.8, memory_gb_per_s=4800)

_A800 = _A100.replace(name="a800", intra_node_gb_per_s=200)

_H800 = _H100.replace(name="h800", intra_node_gb_per_s=200, time_spread=1)

_H20 = _H100.replace(
    name="h20",
    cores=78,
    memory_gib=95.6,
    half_tflops=148,
    fp32_tflops=44,
    fp8_tflops=296,
    memory_gb_per_s=4000,
    inter_node_gb_per_s=25,
    compute_efficiency=0.9,
    attention_efficiency=0.7,
    time_spread=1,
)

_GH200 = _H100.replace(
    name="gh200",
    devices_per_node=4,
    memory_gib=95.6,
    memory_gb_per_s=4000,
    inter_node_gb_per_s=25,
    full_mesh=True,
    host_memory_gib=480,
    host_link_gb_per_s=170,
    host_memory_gb_per_s=300,
    time_spread=1,
)

_BLACKWELL = _H100.replace(
    name="b200",
    cores=148,
    memory_gib=178.3,
    half_tflops=2250,
    fp32_tflops=75,
    fp8_tflops=4500,
    fp4_tflops=9000,
    memory_gb_per_s=8000,
    intra_node_gb_per_s=900,
    compute_efficiency=0.68,
    attention_efficiency=0.6,
    sustained_clock=0.88,
    link_efficiency=0.7,
    collective_us=9,
)

# One published node of them is a quarter slower than NVIDIA's, so its times are less sure than the others'.
_B200 = _BLACKWELL.replace(time_spread=0.8)

_B300 = _BLACKWELL.replace(
    name="b300", memory_gib=268, fp4_tflops=13500, fp4_efficiency=0.63, inter_node_gb_per_s=100
)

_GB200 = _BLACKWELL.replace(
    name="gb200",
    devices_per_node=4,
    cores=152,
    memory_gib=185,
    half_tflops=2500,
    fp32_tflops=80,
    fp8_tflops=5000,
    fp4_tflops=10000,
    sustained_clock=0.84,
    # An NVL72 rack. Its nodes reach each other through the switches that join the GPUs of one node.
    tiers=(Tier(devices=72, gb_per_s=900, efficiency=0.7, latency_us=2),),
    host_memory_gib=960,
    # Two GPUs share one Grace, which gives a lone one about 370.
    host_link_gb_per_s=185,
    host_memory_gb_per_s=150,
)

_GB300 = _GB200.replace(
    name="gb300",
    memory_gib=277,
    fp4_tflops=15000,
    fp4_efficiency=0.63,
    inter_node_gb_per_s=100,
    compute_efficiency=0.77,
    sustained_clock=0.94,
)

_CPU = Hardware(
    name="cpu",
    device="cpu",
    devices_per_node=8,
    memory_gib=8,
    half_tflops=0.01,
    fp32_tflops=0.1,
    memory_gb_per_s=20,
    intra_node_gb_per_s=2,
    inter_node_gb_per_s=0.5,
    link_efficiency=0.7,
    kernel_us=10,
    launch_us=10,
    collective_us=1000,
    overlap_cost=1,
    workspace_mib=0.01,
    runtime_gib=0,
    fragmentation=0,
    run_noise=0.03,
    host_memory_gib=64,
    host_link_gb_per_s=10,
    host_memory_gb_per_s=20,
)

_ASCEND_910B = Hardware(
    name="ascend-910b",
    device="npu",
    devices_per_node=8,
    memory_gib=60.96,
    half_tflops=294.9,
    fp32_tflops=83,
    memory_gb_per_s=1759,
    intra_node_gb_per_s=196,
    inter_node_gb_per_s=25,
    full_mesh=True,
    workspace_mib=10,
    time_spread=0.75,
    memory_spread=0.7,
    cores=20,
    launch_us=45,
    # As in the recorded Qwen3 profile.
    micro_batch_us=4200,
    # These eight are fitted by experiments/ascend_presets.py.
    compute_efficiency=0.905,
    attention_efficiency=0.46,
    attention_tile=256,
    memory_efficiency=0.73,
    indexed_efficiency=0.33,
    link_efficiency=0.72,
    overlap_cost=0.2,
    collective_us=36,
    # Assumed.
    attention_least_width=128,
    host_memory_gib=1536,
    host_link_gb_per_s=20,
    host_memory_gb_per_s=15,
)

_ASCEND_910C = _ASCEND_910B.replace(
    name="ascend-910c",
    devices_per_node=16,
    memory_gib=61.27,
    cores=24,
    half_tflops=353.9,
    fp32_tflops=99.5,
    inter_node_gb_per_s=24.5,
    full_mesh=False,
    link_efficiency=0.9,
    # A superpod, whose switches join its dies as they join those of one node. RoCE is only beyond it.
    tiers=(Tier(devices=768, gb_per_s=196, efficiency=0.7, latency_us=5),),
    host_memory_gib=2048,
)

# Servers that only RoCE joins.
_ASCEND_910C_ROCE = _ASCEND_910C.replace(name="ascend-910c-roce", tiers=())

# The 950DT. No run or kernel of it is published, so it has the efficiencies of Huawei's simulator.
_ASCEND_950 = _ASCEND_910C.replace(
    name="ascend-950",
    devices_per_node=8,
    memory_gib=88.5,
    cores=36,
    half_tflops=486,
    fp8_tflops=919,
    fp4_tflops=1783,
    memory_gb_per_s=4000,
    intra_node_gb_per_s=840,
    inter_node_gb_per_s=50,
    tiers=(Tier(devices=1024, gb_per_s=840, efficiency=0.7, latency_us=5),),
    compute_efficiency=0.7,
    memory_efficiency=0.6,
    link_efficiency=0.7,
    time_spread=1.5,
    memory_spread=1,
)


def _variant(family: Hardware, name: str, cores: int, mhz: int, **others: float) -> Hardware:
    """A cube core does 8,192 FLOPs a cycle in half precision."""
    half_tflops = round(cores * mhz * 8192e-6, 1)
    fp32_tflops = round(family.fp32_tflops * half_tflops / family.half_tflops, 1)
    return family.replace(name=name, cores=cores, half_tflops=half_tflops, fp32_tflops=fp32_tflops, **others)


# By what a device's name holds. A name comes before those that it contains.
_A2_VARIANTS = {
    "910b1": _variant(_ASCEND_910B, "ascend-910b1", 24, 1850),
    "910b2c": _variant(_ASCEND_910B, "ascend-910b2c", 24, 1800),
    "910b2": _variant(_ASCEND_910B, "ascend-910b2", 24, 1800),
    "910b3": _variant(_ASCEND_910B, "ascend-910b3", 20, 1800),
    "910b4[-_]1": _variant(_ASCEND_910B, "ascend-910b4-1", 20, 1500),
    # Attention passes its scores between cores through memory, so it is slower where that is.
    "910b4": _variant(
        _ASCEND_910B,
        "ascend-910b4",
        20,
        1500,
        memory_gib=29.49,
        memory_gb_per_s=880,
        attention_efficiency=0.4,
    ),
}
_A3_VARIANTS = {
    f"910[-_]{part}": _variant(_ASCEND_910C, f"ascend-910-{part}", cores, mhz)
    for part, cores, mhz in (
        *((9362, 20, 1500), (9372, 20, 1800)),
        *((9381, 24, 1800), (9382, 24, 1800)),
        *((9391, 24, 1850), (9392, 24, 1850)),
    )
}
_FAMILIES = {
    each.name: family.name
    for family, variants in ((_ASCEND_910B, _A2_VARIANTS), (_ASCEND_910C, _A3_VARIANTS))
    for each in variants.values()
} | {_ASCEND_910C_ROCE.name: _ASCEND_910C.name}

PRESETS = MappingProxyType(
    {
        each.name: each
        for each in (
            *(_CPU, _A100, _A800, _H100, _H800, _H20, _H200, _GH200, _B200, _B300, _GB200, _GB300),
            *(_ASCEND_910B, _ASCEND_910C, _ASCEND_910C_ROCE, _ASCEND_950),
            *sorted((*_A2_VARIANTS.values(), *_A3_VARIANTS.values()), key=lambda each: each.name),
        )
    }
)


@dataclass(frozen=True)
class Chip:
    """A device that raysearch knows by name, whether or not it has a preset of its own."""

    pattern: str
    """What its name holds, in lower case."""
    preset: Hardware
    likeness: Literal["exact", "close", "far"] = "exact"
    """How well the preset describes it. `close` is the same generation, and `far` is another."""


# The first that matches counts, so a name comes before those that it contains.
_CHIPS = (
    Chip(r"910_95|ascend\W?950\W?pr", _ASCEND_950, "close"),
    Chip(r"ascend\W?950", _ASCEND_950),
    Chip(r"910c.*roce", _ASCEND_910C_ROCE),
    Chip(r"910b4.*64 ?g", PRESETS["ascend-910b4-1"]),
    # The 3 in "910B32G" is of its memory.
    *(Chip(rf"{name}(?!\d)", each) for name, each in (_A2_VARIANTS | _A3_VARIANTS).items()),
    Chip(r"910c|910[-_]93", _ASCEND_910C),
    Chip(r"910b", _ASCEND_910B),
    Chip(r"910(a|pro|premium)", _ASCEND_910B, "far"),
    Chip(r"310[pb]|ascend\W?310", _ASCEND_910B, "far"),
    # The servers that hold them.
    Chip(r"atlas.*(?<![a-z\d])a3(?![a-z\d])", _ASCEND_910C),
    Chip(r"atlas.*(?<![a-z\d])a2(?![a-z\d])", _ASCEND_910B),
    Chip(r"ascend", _ASCEND_910B, "close"),
    Chip(r"gh200(?!\d)", _GH200),
    Chip(r"gb200(?!\d)", _GB200),
    Chip(r"gb300(?!\d)", _GB300),
    Chip(r"b300(?!\d)", _B300),
    Chip(r"b200(?!\d)", _B200),
    Chip(r"h200(?!\d)", _H200),
    Chip(r"h100.*(pcie|nvl(?!ink))", _H100, "close"),
    Chip(r"h800.*(pcie|nvl(?!ink))", _H800, "close"),
    Chip(r"h100(?!\d)", _H100),
    Chip(r"h800(?!\d)", _H800),
    Chip(r"h20(?!\d)", _H20),
    Chip(r"a1000", _A100, "far"),
    Chip(r"a100(?!\d)", _A100),
    Chip(r"a800(?!\d)", _A800),
    Chip(r"cpu", _CPU),
    # Older or smaller parts, which no preset describes.
    Chip(r"(?<![a-z\d])(v100|p100|t4|a10g?|a30|a40|l4|l20|l40s?)(?![a-z\d])|rtx|geforce", _A100, "far"),
)

# Parts whose name tells their memory without a figure for it, in GiB.
_MEMORY_OF_PARTS = (
    (r"h20\W?3e|gh200.*(hbm3e|144)", _H200.memory_gib),
    # The figure in another GH200's name is the memory of its CPU.
    (r"gh200", _GH200.memory_gib),
    (r"h[18]00\W?nvl(?!ink)", 93.1),
)
_SIZE = re.compile(r"(?<!\d)(\d{1,3}) ?g(?:i?b)?(?![a-z/]|\.\d)|(?<=a[18]00[-_])(40)(?![\da-z])")
_NETWORK_GBIT = frozenset({100, 200, 400, 800})
_USABLE_PART = {"cuda": 0.985, "npu": 29.49 / 32, "cpu": 1}
"""Of the nominal size."""


def family_of(hardware: Hardware) -> str:
    """The name of the preset that stands for all of its variants. Runs take the same memory on them."""
    return _FAMILIES.get(hardware.name, hardware.name)


def as_fast(one: Hardware, other: Hardware) -> bool:
    """Whether times on one preset may hold for the other. A family's own stands for any of its variants."""
    if family_of(one) != family_of(other):
        return False
    speeds = {(PRESETS[each.name].half_tflops, PRESETS[each.name].memory_gb_per_s) for each in (one, other)}
    return len(speeds) == 1 or family_of(one) in (one.name, other.name)


def chip_named_in(device_name: str) -> Chip | None:
    return next((chip for chip in _CHIPS if re.search(chip.pattern, device_name.lower())), None)


def memory_named_in(device_name: str) -> float | None:
    """GiB of one device, where its name tells of another size than its preset's."""
    name, chip = device_name.lower(), chip_named_in(device_name)
    preset = chip.preset if chip else _A100
    memory_gib = next((gib for pattern, gib in _MEMORY_OF_PARTS if re.search(pattern, name)), None)
    sizes = {int("".join(found)) for found in _SIZE.findall(name)} - _NETWORK_GBIT
    if sizes and not memory_gib:
        # A MIG slice is named after its device, and a server after the sum of its eight.
        size = min(sizes) / 8 if min(sizes) > 3 * preset.memory_gib else min(sizes)
        is_the_presets = size * 0.92 < preset.memory_gib <= size
        memory_gib = preset.memory_gib if is_the_presets else round(size * _USABLE_PART[preset.device], 2)
    if not chip or chip.likeness == "far":
        return memory_gib or None
    # A variant's run may be predicted with its family's preset, which has the usual size.
    memory_gib = memory_gib or preset.memory_gib
    return None if memory_gib == PRESETS[family_of(preset)].memory_gib else memory_gib


def preset_for(kind: DeviceKind, device_name: str) -> tuple[Hardware, bool]:
    """The preset for a detected device, and whether it is that very device's or only the nearest."""
    if kind == "cpu":
        return _CPU, True
    chip = chip_named_in(device_name)
    if chip is None or chip.preset.device != kind:
        return _A100 if kind == "cuda" else _ASCEND_910B, False
    return chip.preset, chip.likeness == "exact"
