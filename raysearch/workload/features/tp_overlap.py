from collections.abc import Iterator

import numpy as np

from raysearch.job import Framework, Hardware, Job, Layout, Workload
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.dimension import Rule
from raysearch.job.layouts import Num
from raysearch.job.limit import Limit
from raysearch.job.presets import chip_named_in, family_of
from raysearch.workload.builder import Builder
from raysearch.workload.feature import Feature

_MC2, _COC = "use-ascend-mc2", "use-ascend-coc"
_FUSED_COC_TP = 8
_FEWEST_COC_PIECES, _MOST_COC_PIECES = 2, 8
# Each piece is sliced, multiplied, sent and waited for.
_COC_LAUNCHES_PER_PIECE = 3
# MC2 chooses its own. This many suit the published runs.
_PIECES_IN_A_KERNEL = 4


class TpOverlap(Feature):
    """Tensor parallelism's collectives are cut up and hidden behind matrix products: MC2 or CoC on Ascend.

    MC2 and CoC (communication over computation) exclude each other. MindSpeed-LLM's deprecated --use-mc2 is
    neither: it becomes --use-ascend-mc2 only when the arguments are validated, and by then the classes of the
    linear layers have been chosen.
    """

    name = "tp_overlap"
    spelling = {"megatron": "tp-comm-overlap", "mindspeed": _MC2}
    companions = ("tp-comm-overlap-cfg", "use-mc2", _COC, "coc-fused-kernel", "coc-mode", "coc-parallel-num")
    follows = ("tp", "sequence_parallel")
    searched = needs_fused_kernels = True
    changes_memory = False
    acts_on = ("parallel linear",)
    rules = (
        Rule(
            lambda w, x: (x.tp_overlap == 1) & (x.sequence_parallel == 0),
            lambda w, x: "tp overlap needs sequence parallelism",
            harmless=True,
        ),
    )

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        def never(because: str) -> Limit:
            return Limit(quantity=self.name, most=0, because=because)

        if not _overlaps(args):
            for flag in filter(
                args.has, ("lora-target-modules", "tp-2d", "unaligned-linear", "use-nanopipe")
            ):
                yield never(f"--{flag} excludes tp overlap")
        if job.framework != "mindspeed" or not job.workload.stack.fused_kernels:
            return
        if args.has("fp8-format") and args.get("fp8-recipe") != "mxfp8" and not _uses_coc(args):
            yield never("--fp8-format excludes tp overlap")
        # The vendor documents these two. A script's own MC2 or CoC is trusted, since some of its examples
        # use them there too.
        if not args.has(_MC2, _COC):
            lacks = "tp overlap is MC2, which MindSpeed does not support"
            if job.hardware.device == "npu" and not _is_atlas_a2(job.hardware):
                yield never(f"{lacks} on {job.hardware.name}, only on Atlas A2")
            if job.workload.model.experts:
                yield never(f"{lacks} for a model with experts")

    def read(self, args: Arguments, layout: Layout) -> bool:
        return _overlaps(args) and layout.tp > 1

    def note(self, args: Arguments) -> str | None:
        if args.has(_COC) and not _overlaps(args):
            return (
                "--use-ascend-coc overlaps nothing without --coc-fused-kernel, or --coc-parallel-num above 1 "
                "in CoC's default mode, so the script is read as having no tp overlap"
            )
        if args.has("use-mc2") and not _overlaps(args):
            return (
                "--use-mc2 does not switch MindSpeed-LLM's linear layers to MC2, so the script is read as "
                "having no tp overlap. The flag that does is --use-ascend-mc2"
            )
        return None

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        if not (framework == "mindspeed" and layout.tp_overlap and given.has(_COC)):
            return super().write(framework, workload, layout, given)
        # MindSpeed documents the fused kernel for tp=8 alone. The script vouches for its own tp.
        proven_tp = (_FUSED_COC_TP, given.number("tensor-model-parallel-size", default=1))
        fused = given.has("coc-fused-kernel") and layout.tp in proven_tp
        flags: Flags = {_COC: True, "coc-fused-kernel": fused}
        if fused or _coc_splits(given):
            return flags | {flag: given.get(flag) for flag in ("coc-mode", "coc-parallel-num")}
        return flags | {"coc-parallel-num": _FEWEST_COC_PIECES}

    def transform(self, b: Builder, setting: Num) -> None:
        """The product is cut into pieces, and all but one run beside the collective that it waits for."""
        rows, width_in, width_out = b.module.operators[0].shape
        in_python = b.npu.coc_pieces if b.npu else 0
        is_fused = np.isin(b.tp, (_FUSED_COC_TP, b.npu.fused_coc_tp) if b.npu and b.npu.fused_coc_tp else ())
        pieces = np.where(is_fused, _PIECES_IN_A_KERNEL, in_python or _PIECES_IN_A_KERNEL) if b.npu else b.tp
        for call in list(b.module.collectives):
            if call.payload.name not in ("input", "output", "output gradient") or call.kind == "all_reduce":
                continue
            call.overlap_flops = setting * 2.0 * rows * width_in * width_out * (pieces - 1) / pieces
            # In Transformer Engine's ring a rank starts with the piece that it already has.
            call.exposed_share = 1 / pieces if b.npu else 0
            if in_python:
                # Pieces interleave the ranks' tokens, so the product's other side is copied into order.
                copied = rows * (width_out if call.payload.name == "input" else width_in)
                if call.payload.name == "output gradient":
                    copied = copied + call.payload.elements
                moved = 2 * b.element_bytes * copied
                launches = _COC_LAUNCHES_PER_PIECE * pieces
                b.operator("stream", (moved / launches,), call.calls.times(setting * launches * ~is_fused))


def coc_pieces(args: Arguments) -> int:
    """In the layouts that overlap, as `write` has them. 0 for MC2, and a run table's fused kernel."""
    if not args.has(_COC) or (args.has("coc-fused-kernel") and not fused_coc_tp(args)):
        return 0
    pieces = args.number("coc-parallel-num", default=1) if _coc_splits(args) else _FEWEST_COC_PIECES
    return min(pieces, _MOST_COC_PIECES)


def fused_coc_tp(args: Arguments) -> int:
    is_fused = args.has(_COC) and args.has("coc-fused-kernel")
    return max(args.number("tensor-model-parallel-size", default=0), 0) if is_fused else 0


def _coc_splits(args: Arguments) -> bool:
    """Whether CoC's Python path cuts the products up. Its modes 0 and 1 overlap nothing."""
    return args.number("coc-parallel-num", default=1) > 1 and args.get("coc-mode") not in ("0", "1")


def _uses_coc(args: Arguments) -> bool:
    return args.has(_COC) and (args.has("coc-fused-kernel") or _coc_splits(args))


def _overlaps(args: Arguments) -> bool:
    return args.has("tp-comm-overlap", _MC2) or _uses_coc(args)


def _is_atlas_a2(hardware: Hardware) -> bool:
    if chip := chip_named_in(hardware.name):
        return family_of(chip.preset) == "ascend-910b" and (chip.likeness == "exact" or hardware.full_mesh)
    # The user's own hardware may be called anything. An A2 node is a full mesh, and an A3 is switched.
    return hardware.full_mesh
