"""A kind of device and its links. The figures are priors: measurements replace them."""

from itertools import pairwise
from typing import Literal

from pydantic import Field, field_validator

from raysearch.job.value import Positive, Size, Value, omit_when_unset

GIB = 2**30
DeviceKind = Literal["cpu", "cuda", "npu"]


def equal_share(nodes: int, room: int) -> int:
    """The nodes that a job takes of each rack that has room for so many.

    Schedulers give it the same number in each, such as 16 of an NVL72's 18 for a job of 64. Where that would
    leave half of each rack unused, it fills them one by one.
    """
    if nodes <= room:
        return room
    return next((share for share in range(room, room // 2, -1) if nodes % share == 0), room)


class Tier(Value):
    """One level of a network: the links among devices that share no smaller tier."""

    devices: Size
    """How many devices it joins."""
    gb_per_s: Positive
    """One device's peak bandwidth through it, one way."""
    efficiency: Positive = Field(0.8, le=1)
    """The part of that which a large collective reaches."""
    latency_us: Positive | None = None
    """What crossing it adds to a collective. By default, one and a half times `collective_us`."""

    _serialize = omit_when_unset("latency_us")


class Hardware(Value):
    name: str
    device: DeviceKind
    """Which adapter drives it."""
    devices_per_node: Size
    memory_gib: Positive
    """Memory of one device."""
    half_tflops: Positive
    """Peak dense TFLOP/s in bf16 and fp16."""
    fp32_tflops: Positive
    """Peak dense TFLOP/s in fp32."""
    fp8_tflops: float = Field(0, ge=0)
    """Peak dense TFLOP/s in FP8; 0 if it has none."""
    fp4_tflops: float = Field(0, ge=0)
    """The same in FP4. A device that has it also scales blocks of FP8 in its cores (MXFP8)."""
    memory_gb_per_s: Positive
    """Peak memory bandwidth."""
    intra_node_gb_per_s: Positive
    """Peak bandwidth from one device to the others in its node, one way."""
    inter_node_gb_per_s: Positive
    """One device's share of its node's network bandwidth, one way."""
    tiers: tuple[Tier, ...] = Field((), max_length=4)
    """Groups of nodes with faster links than the network's, such as a rack or a superpod."""
    host_memory_gib: Positive = 1536
    """Of a node. Its devices share it for what they swap out."""
    host_link_gb_per_s: Positive = 20
    """What one device copies to its host, or back, while all of a node's are doing so."""
    host_memory_gb_per_s: Positive = 15
    """One device's share of what its host's cores read and write, when they update parameters."""
    full_mesh: bool = False
    """Whether devices in a node are wired in pairs, so that a smaller group gets less bandwidth."""
    cores: Size = 1
    """Units that each work on one tile of a matrix product: SMs, or AI cores."""
    compute_efficiency: Positive = Field(0.7, le=1)
    """The part of peak FLOP/s that a large matrix product reaches."""
    sustained_clock: Positive = Field(1, le=1)
    """The part of its clock that it keeps under its power limit, if the efficiencies are of short bursts."""
    sustained_half_tflops: float = Field(0, ge=0)
    """The most that you measured products and attention in 16 bits to keep up; 0 for no such limit."""
    fp8_efficiency: Positive = Field(0.97, le=2)
    """An FP8 product's part of its peak, over `compute_efficiency`. Casts are counted apart."""
    fp4_efficiency: Positive = Field(0.75, le=2)
    """The same for FP4."""
    attention_efficiency: Positive = Field(0.55, le=1)
    """The part of peak FLOP/s that flash attention reaches on long sequences."""
    attention_tile: Size = 128
    """Masked keys that flash attention still computes for each query, in the blocks on the mask's edge."""
    attention_least_width: Size = 1
    """Narrower heads are no quicker than this, where the softmax runs on other cores than the products."""
    memory_efficiency: Positive = Field(0.8, le=1)
    """The part of peak memory bandwidth that a simple kernel reaches."""
    indexed_efficiency: Positive = Field(1, le=1)
    """The part of that which unfused kernels reach when they gather and scatter rows by an index."""
    link_efficiency: Positive = Field(0.8, le=1)
    """The part of a node's peak link bandwidth that a large collective reaches."""
    network_efficiency: Positive = Field(0.6, le=1)
    """The same between nodes, while all the devices are sending."""
    exchange_efficiency: Positive = Field(1, le=1)
    """The part of that which the library's all-to-all reaches. Its flows collide, and a ring's do not."""
    kernel_us: Positive = 3.0
    """Device time of the smallest kernel."""
    launch_us: Positive = 35.0
    """Host time for each kernel, with the framework's Python around it."""
    micro_batch_us: float = Field(0, ge=0)
    """How long the device waits in each micro-batch, while its host gets the batch and checks the loss."""
    collective_us: Positive = 10.0
    """Time of the smallest collective between two devices in a node."""
    network_us: Positive | None = None
    """What crossing the network adds to that. By default, one and a half times as much again."""
    overlap_cost: float = Field(0.3, ge=0, le=1)
    """The part of a hidden collective's time that the computation beside it loses."""
    workspace_mib: float = Field(70, ge=0)
    """What the math libraries take from torch's allocator."""
    runtime_gib: float = Field(2.0, ge=0)
    """Memory outside torch's allocator: the context and communication buffers."""
    fragmentation: float = Field(0.05, ge=0)
    """What the allocator reserves beyond its live tensors, as a part of them."""
    time_spread: Positive = 1
    """How far step times from these figures may be off. 1 is as for figures that no run has checked."""
    memory_spread: Positive = 1
    """The same for peak memory."""
    run_noise: Positive = 0.01
    """Relative standard deviation of the step time between identical runs."""

    _serialize = omit_when_unset("tiers", "network_us", "fp8_tflops", "fp4_tflops")

    @field_validator("tiers")
    @classmethod
    def _nested(cls, tiers: tuple[Tier, ...]) -> tuple[Tier, ...]:
        tiers = tuple(sorted(tiers, key=lambda tier: tier.devices))
        for inner, outer in pairwise(tier.devices for tier in tiers):
            if outer == inner or outer % inner:
                raise ValueError(f"one of {outer} devices does not hold two or more whole ones of {inner}")
        return tiers

    def tiers_problem(self) -> str | None:
        """What is wrong with tiers that a user gave. It is no validator, as a run may find smaller nodes."""
        per_node = self.devices_per_node
        for tier in self.tiers:
            if tier.devices == per_node or tier.devices % per_node:
                return (
                    f"a tier of {tier.devices} devices does not hold two or more whole nodes of {per_node}. "
                    "`devices` counts devices, not nodes, and a node's own links are intra_node_gb_per_s"
                )
        return None

    @property
    def domain(self) -> int:
        """How many devices reach each other as fast as those of a node: an NVLink domain, or a superpod."""
        fast = (tier.devices for tier in self.tiers if tier.gb_per_s >= self.intra_node_gb_per_s)
        return max(fast, default=self.devices_per_node)

    def with_domain(self, devices: int) -> "Hardware":
        if devices == self.domain:
            return self
        around = [t for t in self.tiers if t.devices > max(devices, self.domain) and t.devices % devices == 0]
        like = next((tier for tier in self.tiers if tier.devices == self.domain), self.network()[0])
        domain = [like.replace(devices=devices)]
        return self.replace(tiers=(*(domain if devices > self.devices_per_node else ()), *around))

    def network(self, devices_per_node: int | None = None) -> list[Tier]:
        """Every tier, from a node up to the whole cluster."""
        per_node = devices_per_node or self.devices_per_node
        node = Tier(devices=per_node, gb_per_s=self.intra_node_gb_per_s, efficiency=self.link_efficiency)
        cluster = Tier(
            devices=2**24,
            gb_per_s=self.inter_node_gb_per_s,
            efficiency=self.network_efficiency,
            latency_us=self.network_us,
        )
        of_whole_nodes = (t.replace(devices=max(t.devices // per_node, 1) * per_node) for t in self.tiers)
        return [node, *of_whole_nodes, cluster]

    def peak_flops(self, dtype: str) -> float:
        """FLOP/s."""
        return 1e12 * (self.fp32_tflops if dtype == "fp32" else self.half_tflops)

    def sustained_flops(self, dtype: str, attention: bool = False) -> float:
        """FLOP/s of a large product in a training step, or of attention on long sequences."""
        efficiency = self.attention_efficiency if attention else self.compute_efficiency
        flops = self.peak_flops(dtype) * efficiency * self.sustained_clock
        is_limited = self.sustained_half_tflops and dtype in ("bf16", "fp16")
        return min(flops, 1e12 * self.sustained_half_tflops) if is_limited else flops

    def usable_bytes(self, memory_gib: float | None = None) -> float:
        """The most that live tensors may take, of this device's memory or of another amount."""
        return max((memory_gib or self.memory_gib) - self.runtime_gib, 1e-9) * GIB / (1 + self.fragmentation)
