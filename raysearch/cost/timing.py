"""Turns the operators and collectives of blocks into seconds, through the fitted predictors."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from predictors.communication import CommunicationTimeRegressor
from predictors.operators import OperatorTimeRegressor
from raysearch.cost.links import fitted_collectives, members_by_tier
from raysearch.cost.terms import (
    ATTENTION,
    CAST,
    CONTENTION,
    HOST,
    KERNEL,
    MATMUL,
    MEMORY,
    NARROW_MATMUL,
    SWAP,
    TERMS,
    link_terms,
)
from raysearch.job import DTYPE_BYTES, Hardware
from raysearch.job.layouts import Floats, Ints, Num
from raysearch.job.precision import NARROW_BYTES, backward_speed, is_microscaling, peak_flops, speed_up
from raysearch.journal.records import (
    CollectiveProbe,
    CollectiveTiming,
    Measurement,
    OperatorProbe,
    OperatorTiming,
)
from raysearch.workload.block import Block, Collective, HostWork, Operator
from raysearch.workload.operators import KINDS

FORWARD, BACKWARD = range(2)
_COLLECTIVES = CommunicationTimeRegressor.KINDS
_LAUNCHES_PER_COLLECTIVE = 3
# Places among an operator's parts.
_KERNELS, _LAUNCHES = 1, 3
# A copy engine takes no cores, but the streams wait for each other's events. Assumed.
_HIDDEN_COPY_COST = 0.1


class Described(NamedTuple):
    block: Block
    world_size: Ints
    """Of each of the layouts that its arrays run over."""


def _table(rows: Sequence[Sequence[Num]], widths: Sequence[int]) -> Floats:
    """Each row of numbers or arrays as `width` columns, side by side."""
    table, ends = np.empty((len(rows[0]), sum(widths))), np.cumsum(widths).tolist()
    for values, end, width in zip(rows, ends, widths, strict=True):
        for line, value in zip(table, values, strict=True):
            line[end - width : end] = value
    return table


def _once_for_repeats(function: Callable[[Floats], Floats], table: Floats) -> Floats:
    """A function of columns. Layouts come sorted, so most columns are the same as the one before."""
    is_new = np.ones(table.shape[1], bool)
    is_new[1:] = (table[:, 1:] != table[:, :-1]).any(0)
    return np.asarray(function(table.compress(is_new, 1)).take(is_new.cumsum() - 1, -1))


def _add(seconds: Floats, terms: Sequence[int], parts: Floats, calls: Num) -> None:
    if np.any(calls):
        for term, part in zip(terms, parts * calls, strict=True):
            seconds[term] += part


class Timing:
    """A predictor for each pass of each kind of operator, and one for the collectives."""

    def __init__(self, hardware: Hardware, measurements: Iterable[Measurement] = ()) -> None:
        self.hardware = hardware
        self._timings: dict[tuple[str, str], list[tuple[tuple[int, ...], OperatorTiming]]] = defaultdict(list)
        self._operators: dict[tuple[str, str, int], OperatorTimeRegressor] = {}
        calls = []
        self._links = set[str]()
        for measurement in measurements:
            probe, outcome = measurement.probe, measurement.outcome
            if isinstance(probe, OperatorProbe) and isinstance(outcome, OperatorTiming) and outcome.forward_s:
                self._timings[probe.op, probe.dtype].append((probe.shape, outcome))
            if isinstance(probe, CollectiveProbe) and isinstance(outcome, CollectiveTiming):
                self._links.add("node" if probe.nodes == 1 else "network")
                if probe.nodes > 1:
                    self._links.add(f"beyond {probe.beyond}")
                calls.append((probe, outcome.time_s))
        self.collectives = fitted_collectives(hardware, calls)

    def probed(self, dtype: str) -> set[str]:
        """Which of operators, narrow products, node and network rest on measurements."""
        is_narrow = dtype in NARROW_BYTES
        causes = {
            "operators": self._half if is_narrow else dtype,
            "narrow products": dtype if is_narrow else "",
        }
        return self._links | {cause for cause, own in causes.items() if self._timings.get(("linear", own))}

    @property
    def _half(self) -> str:
        """The 16-bit type of the operators beside narrow products."""
        probed = {dtype for (_, dtype), timings in self._timings.items() if timings}
        return "fp16" if "fp16" in probed and "bf16" not in probed else "bf16"

    def peak_flops(self, dtype: str) -> float:
        """FLOP/s for MFU. On a CPU, whose peak is not known, the fastest probed product stands in."""
        probed = self._timings.get(("linear", dtype)) if self.hardware.device == "cpu" else None
        rates = (2 * math.prod(shape) / timing.forward_s for shape, timing in probed or ())
        return max(rates, default=peak_flops(self.hardware, dtype))

    def features(self, kind: str, dtype: str, shapes: Floats) -> list[Floats]:
        """The predictor's X for each pass, from shapes of one kind, one in each row."""
        # Of a narrow product's three matrices, the result is 16 bits wide.
        element_bytes = DTYPE_BYTES.get(dtype) or (2 * NARROW_BYTES[dtype] + 2) / 3
        demands = KINDS[kind].demand(self.hardware, element_bytes, *shapes.T)
        return [_table([[*demand, *shapes.T]], [len(shapes)]).T for demand in demands]

    def operator(self, kind: str, dtype: str, direction: int) -> OperatorTimeRegressor:
        """Fitted when first asked for."""
        if (kind, dtype, direction) not in self._operators:
            hardware = self.hardware
            rows = [
                (*shape, seconds)
                for shape, timing in self._timings.get((kind, dtype), ())
                if (seconds := (timing.forward_s, timing.backward_s)[direction]) > 0
            ]
            table = np.reshape(rows, (-1, len(KINDS[kind].shape) + 1)).astype(float)
            wide = self._half if dtype in NARROW_BYTES else dtype
            flops_per_s = hardware.sustained_flops(dtype, "attention" in kind)
            bytes_per_s = hardware.memory_gb_per_s * 1e9 * hardware.memory_efficiency
            if not rows:
                # A profile lacks some kinds. They run on the same cores and memory as those that it has.
                share = (
                    hardware.attention_efficiency / hardware.compute_efficiency if "attention" in kind else 1
                )
                flops_per_s = 2 * share * self._rate_when_large("linear", wide) or flops_per_s
                bytes_per_s = self._rate_when_large("stream", wide) or bytes_per_s
            if dtype != wide:
                probed = 0 if rows else 2 * self._rate_when_large("linear", dtype)
                flops_per_s = probed or flops_per_s * speed_up(hardware, dtype)
                if direction == BACKWARD:
                    flops_per_s *= backward_speed(hardware, dtype)
            self._operators[kind, dtype, direction] = OperatorTimeRegressor(
                flops_per_s=flops_per_s,
                bytes_per_s=bytes_per_s,
                kernel_s=hardware.kernel_us * 1e-6,
            ).fit(self.features(kind, dtype, table[:, :-1])[direction], table[:, -1])
        return self._operators[kind, dtype, direction]

    def _rate_when_large(self, kind: str, dtype: str) -> float:
        """The product of the shape over the time, for the largest that were measured; 0 if none was."""
        sizes = sorted(
            (math.prod(shape), timing.forward_s) for shape, timing in self._timings.get((kind, dtype), ())
        )
        return float(np.median([size / seconds for size, seconds in sizes[-5:]] or [0]))

    def of(self, blocks: Sequence[Described], devices_per_node: int) -> list[Floats]:
        """For each block its seconds, shape (passes, terms, layouts)."""
        has_graphs = any(module.graphed for block, _ in blocks for module in block)
        tables = (self._partly_replayed if has_graphs else self._launched)(blocks, devices_per_node)
        for table, (block, _) in zip(tables, blocks, strict=True):
            for work in (work for module in block for work in module.host_work):
                self._add_host_work(table, work, self._speed_up(block))
        return tables

    def _speed_up(self, block: Block) -> float:
        """Of its products over those in 16 bits. Narrow ones are over sooner, and hide less."""
        narrow = next((op.precision for op in block.operators if op.precision in NARROW_BYTES), None)
        return speed_up(self.hardware, narrow) if narrow else 1

    def _partly_replayed(self, blocks: Sequence[Described], devices_per_node: int) -> list[Floats]:
        eager, graphed = (
            self._launched(
                [Described(Block(m for m in block if m.graphed == which), size) for block, size in blocks],
                devices_per_node,
            )
            for which in (False, True)
        )
        for table, replayed in zip(eager, graphed, strict=True):
            replayed[:, HOST] = 0
            table += replayed
        return eager

    def _launched(self, blocks: Sequence[Described], devices_per_node: int) -> list[Floats]:
        tables = [np.zeros((2, len(TERMS), len(world_size))) for _, world_size in blocks]
        # All the operators of one kind go through their predictor at once, and so do all the collectives.
        by_kind, calls = defaultdict(list), []
        for table, (block, world_size) in zip(tables, blocks, strict=True):
            for operator in block.operators:
                if operator.precision != "transposed" or not is_microscaling(self.hardware):
                    by_kind[operator.kind, operator.precision].append((table, operator))
            quicker = self._speed_up(block)
            if any(module.kind == "cross entropy" for module in block):
                table[FORWARD, KERNEL] += self.hardware.micro_batch_us * 1e-6
            for call in block.collectives:
                if quicker != 1 and call.group.purpose != "cp":
                    call = replace(call, overlap_flops=call.overlap_flops / quicker)
                calls.append((table, call, world_size))
        for (kind, precision), operators in by_kind.items():
            self._add_operators(kind, precision, operators)
        if calls:
            self._add_collectives(calls, devices_per_node)
        for table in tables:
            table[:, HOST] *= self.hardware.launch_us * 1e-6
        return tables

    def _add_host_work(self, table: Floats, work: HostWork, quicker: float) -> None:
        hardware = self.hardware
        gb_per_s = hardware.host_link_gb_per_s if work.through == "link" else hardware.host_memory_gb_per_s
        total_s = work.bytes / (1e9 * gb_per_s)
        products_s = work.overlap_flops / quicker / hardware.sustained_flops("bf16")
        for during, calls in ((FORWARD, work.calls.forward), (BACKWARD, work.calls.backward)):
            window_s = products_s + work.overlap_passes * table[during, :SWAP].sum(0)
            table[during, SWAP] += calls * (total_s - np.minimum(total_s, window_s) * (1 - _HIDDEN_COPY_COST))

    def _add_operators(self, name: str, precision: str, entries: Sequence[tuple[Floats, Operator]]) -> None:
        kind, widths = KINDS[name], [table.shape[-1] for table, _ in entries]
        terms = (ATTENTION if "attention" in name else MATMUL, KERNEL, MEMORY, HOST)
        # A transpose is made by a kernel that runs anyway.
        is_launched = precision != "transposed"
        if precision not in DTYPE_BYTES and name == "stream":
            terms, precision = (CAST, CAST, CAST, HOST), self._half
        elif precision not in DTYPE_BYTES:
            terms = (NARROW_MATMUL, NARROW_MATMUL, NARROW_MATMUL, HOST)

        def predicted(shapes: Floats) -> Floats:
            found = []
            for direction, X in enumerate(self.features(name, precision, shapes.T)[: 1 + kind.has_backward]):
                flops, idle, memory, kernel = self.operator(name, precision, direction).contributions(X).T
                found.append([flops, idle + kernel * is_launched, memory, X[:, 3] * is_launched])
            return np.array(found)

        parts = _once_for_repeats(predicted, _table([operator.shape for _, operator in entries], widths))
        for (table, operator), own in zip(entries, np.split(parts, np.cumsum(widths)[:-1], -1), strict=True):
            calls = operator.calls
            if operator.awaited:
                own[:, _KERNELS] += own[:, _LAUNCHES] * self.hardware.launch_us * 1e-6
            _add(table[FORWARD], terms, own[FORWARD], calls.forward)
            _add(
                table[BACKWARD], terms, own[FORWARD], calls.recompute if kind.has_backward else calls.backward
            )
            if kind.has_backward:
                _add(table[BACKWARD], terms, own[BACKWARD], kind.backward_calls(calls))

    def _add_collectives(
        self, entries: Sequence[tuple[Floats, Collective, Num]], devices_per_node: int
    ) -> None:
        hardware, network = self.hardware, self.hardware.network(devices_per_node)
        rows, domain = [], sum(tier.devices <= hardware.domain for tier in hardware.tiers)
        for _, call, world_size in entries:
            # A call that a layout does not make is given a group of one, which takes no time.
            size = np.where(call.calls.forward + call.calls.backward > 0, call.group.size, 1)
            window_s = call.overlap_flops / hardware.sustained_flops(call.payload.precision)
            sent_bytes = call.payload.bytes
            if call.share_sent:
                # A row crosses the network once for each node or rack, whose own links pass it on meanwhile.
                near = members_by_tier(network, False, size, call.group.stride, world_size)[domain]
                sent_bytes = sent_bytes * call.share_sent(np.where(near < size, size / near, size))
                # Such kernels send along one rail, and so escape what slows the library's all-to-all.
                sent_bytes = sent_bytes * np.where(near < size, hardware.exchange_efficiency, 1)
            sizes = (sent_bytes, size, call.group.stride, world_size)
            # On a CPU the same core does both, so nothing is hidden.
            hidable = (1 - call.exposed_share) * (hardware.overlap_cost < 1)
            rows.append((_COLLECTIVES.index(call.kind), *sizes, window_s, hidable))

        def predicted(table: Floats) -> Floats:
            kind, payload, size, stride, world_size, window_s, hidable = table
            pairwise = kind == _COLLECTIVES.index("send_recv")
            *inner, ranks = members_by_tier(network, pairwise, size, stride, world_size)
            latency, ramp, *transfers = self.collectives.by_tier(np.stack([kind, payload, ranks, *inner]).T)
            total = latency + ramp + sum(transfers)
            hidden = np.minimum(total * hidable, window_s)
            exposed = np.array([latency + ramp, *transfers]) * (1 - hidden / total)
            return np.vstack(
                [exposed, hidden * hardware.overlap_cost, np.full_like(total, _LAUNCHES_PER_COLLECTIVE)]
            )

        widths = [table.shape[-1] for table, _, _ in entries]
        calls = _table(rows, widths)
        made, parts = calls[2] > 1, np.zeros((6, sum(widths)))
        parts[:, made] = _once_for_repeats(predicted, calls.compress(made, 1))
        for (table, call, _), own in zip(entries, np.split(parts, np.cumsum(widths)[:-1], -1), strict=True):
            terms = (*range(len(TERMS))[link_terms(call.group.purpose)], CONTENTION, HOST)
            _add(table[FORWARD], terms, own, call.calls.forward)
            _add(table[BACKWARD], terms, own, call.calls.backward)
