"""Built-in hardware. docs/prediction.md says where the figures come from."""

from types import MappingProxyType

from raysearch.job.hardware import DeviceKind, Hardware


def _gpu(
    name: str, sms: int, gib: float, half: float, fp32: float, hbm: float, nvlink: float, nic: float
) -> Hardware:
    return Hardware(
        name=name,
        device="cuda",
        devices_per_node=8,
        cores=sms,
        memory_gib=gib,
        half_tflops=half,
        fp32_tflops=fp32,
        memory_gb_per_s=hbm,
        intra_node_gb_per_s=nvlink,
        inter_node_gb_per_s=nic,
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
    kernel_us=10,
    launch_us=10,
    collective_us=1000,
    overlap_cost=1,
    workspace_mib=0.01,
    runtime_gib=0,
    fragmentation=0,
    run_noise=0.03,
)

_ASCEND_910B = Hardware(
    name="ascend-910b",
    device="npu",
    devices_per_node=8,
    memory_gib=60.96,
    half_tflops=294.9,
    fp32_tflops=74,
    memory_gb_per_s=1759,
    intra_node_gb_per_s=196,
    inter_node_gb_per_s=25,
    full_mesh=True,
    cores=24,
    memory_efficiency=0.6,
    launch_us=25,
    collective_us=50,
)

_ASCEND_910C = _ASCEND_910B.replace(
    name="ascend-910c",
    devices_per_node=16,
    memory_gib=61.27,
    half_tflops=353.9,
    fp32_tflops=88,
    inter_node_gb_per_s=24.5,
    full_mesh=False,
)

PRESETS = MappingProxyType(
    {
        hardware.name: hardware
        for hardware in (
            _CPU,
            _gpu("a100", sms=108, gib=79.2, half=312, fp32=19.5, hbm=2039, nvlink=300, nic=25),
            _gpu("h100", sms=132, gib=79.2, half=989, fp32=67, hbm=3350, nvlink=450, nic=50),
            _gpu("h200", sms=132, gib=139.8, half=989, fp32=67, hbm=4800, nvlink=450, nic=50),
            _gpu("b200", sms=148, gib=178.3, half=2250, fp32=75, hbm=8000, nvlink=900, nic=50),
            _ASCEND_910B,
            _ASCEND_910C,
        )
    }
)


# What a device's name holds, and its preset. The first that matches counts.
_MARKS = (
    *(("a100", "a100"), ("a800", "a100"), ("h100", "h100"), ("h200", "h200"), ("b200", "b200")),
    *(("910c", "ascend-910c"), ("910_93", "ascend-910c"), ("910b", "ascend-910b"), ("ascend", "ascend-910b")),
    ("cpu", "cpu"),
)


def preset_named_in(device_name: str) -> Hardware | None:
    return next((PRESETS[name] for mark, name in _MARKS if mark in device_name.lower()), None)


def preset_for(kind: DeviceKind, device_name: str) -> tuple[Hardware, bool]:
    """The preset for a detected device, and whether it is that very device's or only one of its kind."""
    named = _CPU if kind == "cpu" else preset_named_in(device_name)
    return named or PRESETS["a100" if kind == "cuda" else "ascend-910b"], named is not None
