"""Watches each layer of the user's model, and its head: their memory, collectives and time."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from .meters import Meter
from .parameters import counted, kind_of, layers_of, outside_the_layers, size_bytes, tensors_in
from .traffic import telling


class _Pass:
    """One micro-batch through one part. Its marks are the forward pass's two ends, then the backward's."""

    def __init__(self, input_bytes: int) -> None:
        self.input_bytes, self.output_bytes = input_bytes, 0
        self.marks: list[Any] = []
        self.peaks_bytes = [0, 0]
        """During each of the two passes."""
        self.calls: Counter[tuple[str, str]] = Counter()
        self.sent_bytes: Counter[tuple[str, str]] = Counter()

    @property
    def _start_bytes(self) -> int:
        """A layer's output stands in for its input, which was there before it. A loss is too small to."""
        return int(self.marks[0]) - max(self.input_bytes - self.output_bytes, 0)

    @property
    def saved_bytes(self) -> int:
        return max(int(self.marks[1]) - self._start_bytes, 0)

    @property
    def peak_bytes(self) -> int:
        """Above what was there before it. The gradient that it is handed counts as its own."""
        forward, backward = self.peaks_bytes
        in_backward = self.saved_bytes + self.output_bytes + backward - self.marks[2]
        return int(max(forward - self._start_bytes, in_backward))


def _activations(values: Any) -> Any:
    return next((each for each in tensors_in(values) if each.is_floating_point()), None)


class LayerWatch:
    """It only reads, and nothing of it is left on the model between the steps that it watches."""

    def __init__(self, chunks: Sequence[torch.nn.Module], meter: Meter) -> None:
        self._chunks, self._meter = chunks, meter
        self._layers = [layer for chunk in chunks for layer in layers_of(chunk)]
        self._sized: dict[int, list[_Pass]] = {}
        self._timed: dict[int, list[_Pass]] = {}
        """By the id of a layer, or of the chunk whose head it is."""
        self._running: list[_Pass] = []

    @contextmanager
    def sizing(self) -> Iterator[None]:
        """For a step that is not timed."""
        with self._hooked(self._sized, self._live_bytes), telling(self._count):
            yield

    @contextmanager
    def timing(self) -> Iterator[None]:
        with self._hooked(self._timed, self._meter.now):
            yield

    def report(self) -> dict[str, Any]:
        """The device must have finished its work."""
        layers = [
            {
                "number": getattr(layer, "layer_number", None),
                "kind": kind_of(layer),
                **counted(layer.parameters()),
                **self._figures(layer),
            }
            for layer in self._layers
        ]
        last = self._chunks[-1]
        return {"layers": layers, "head": {**counted(outside_the_layers(last)), **self._figures(last)}}

    def _figures(self, part: torch.nn.Module) -> dict[str, Any]:
        figures: dict[str, Any] = {}
        if sized := self._sized.get(id(part)):
            figures["saved_bytes"] = statistics.median(each.saved_bytes for each in sized)
            figures["peak_bytes"] = statistics.median(each.peak_bytes for each in sized)
            calls, sent = sized[-1].calls, sized[-1].sent_bytes
            figures["collectives"] = [
                {"kind": kind, "purpose": purpose, "calls": count, "total_bytes": sent[kind, purpose]}
                for (kind, purpose), count in calls.items()
            ]
        if timed := self._timed.get(id(part)):
            for name, ends in (("forward_s", slice(2)), ("backward_s", slice(2, 4))):
                figures[name] = statistics.median(self._meter.seconds(*each.marks[ends]) for each in timed)
        return figures

    def _live_bytes(self) -> int:
        live_bytes, peak_bytes = self._meter.levels_bytes()
        for each in self._running:
            during = len(each.marks) // 2
            each.peaks_bytes[during] = max(each.peaks_bytes[during], peak_bytes)
        return live_bytes

    def _count(self, kind: str, purpose: str, sent_bytes: int) -> None:
        for each in self._running:
            each.calls[kind, purpose] += 1
            each.sent_bytes[kind, purpose] += sent_bytes

    @contextmanager
    def _hooked(self, finished: dict[int, list[_Pass]], read: Callable[[], Any]) -> Iterator[None]:
        begun: dict[int, _Pass] = {}
        head = self._chunks[-1]

        def mark(each: _Pass, number: int, part: int) -> None:
            # A pass that is cut up, as by a checkpoint, has its marks out of order and is not counted.
            if len(each.marks) == number:
                each.marks.append(read())
                (self._running.remove if number % 2 else self._running.append)(each)
                if number == 3:
                    finished.setdefault(part, []).append(each)

        def begin(part: int, activations: Any) -> None:
            if torch.is_grad_enabled() and activations is not None and activations.requires_grad:
                each = begun[part] = _Pass(size_bytes(activations))
                mark(each, 0, part)
                activations.register_hook(lambda _: mark(each, 3, part))

        def end(part: int, activations: Any) -> None:
            if each := begun.pop(part, None):
                mark(each, 1, part)
                each.output_bytes = size_bytes(activations)
                # A model that returns its logits leaves a part of its head, the loss, to its caller.
                is_whole = part != id(head) or each.output_bytes < each.input_bytes
                if is_whole and activations is not None and activations.requires_grad:
                    activations.register_hook(lambda _: mark(each, 2, part))

        def before(layer: Any, args: Any, kwargs: Any) -> None:
            begin(id(layer), _activations((kwargs.get("hidden_states"), args, kwargs)))

        def after(part: Any, _: Any, output: Any) -> None:
            end(id(part), _activations(output))

        with ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
            for part in (*self._layers, head):
                hooks.enter_context(part.register_forward_hook(after))
            for layer in layers_of(head)[-1:]:
                hooks.enter_context(
                    layer.register_forward_hook(lambda _, __, output: begin(id(head), _activations(output)))
                )
            try:
                yield
            finally:
                self._running.clear()
