"""What the flags say of each layer: whether it is real, what number it has, and which chunk holds it."""

import ast
import re
from dataclasses import dataclass
from itertools import accumulate

from raysearch.errors import InputError
from raysearch.frameworks.hybrid import is_hybrid, read_pattern
from raysearch.job.arguments import Arguments, whole_numbers
from raysearch.job.model import MAX_LAYERS
from raysearch.job.stages import across_chunks
from raysearch.workload.features.dualpipev import passes_megatrons_split, unbuilt_layers, uses_dualpipev

END_FLAGS = ("decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers")
PER_RANK = "enable-recompute-layers-per-pp-rank"
_NOT_BESIDE_DUALPIPEV = (
    "num-layers-per-virtual-pipeline-stage",
    "num-layer-list",
    "pipeline-model-parallel-layout",
)
_MOST_ITEMS = 8 * MAX_LAYERS
_REPEATED = re.compile(r"(?:\(([^()]*)\)|([^()*\d]))\*(\d{1,5})")


@dataclass(frozen=True)
class Chunks:
    vpp: int
    sizes: tuple[int, ...]
    """Real layers in each of the pp x vpp chunks. Empty if the framework would refuse the split."""


def padded_count(args: Arguments) -> int:
    """--num-layers, which counts no-op layers."""
    if hybrid := read_pattern(args):
        return len(hybrid.symbols)
    count = args.number("num-layers", "encoder-num-layers")
    if count is None or not 0 < count <= MAX_LAYERS:
        raise InputError(f"--num-layers is {count}: should be 1 to {MAX_LAYERS}")
    return count


def real_layers(args: Arguments) -> list[int]:
    """The places of the layers that are built and are not no-ops. A hybrid stack builds them all."""
    count, has_noops = padded_count(args), args.has("noop-layers") and not is_hybrid(args)
    noops = set(whole_numbers(args.text("noop-layers"), "noop-layers")) if has_noops else set()
    if outside := noops - set(range(count)):
        raise InputError(f"--noop-layers names layer {max(outside)}, and --num-layers is {count}")
    unbuilt = unbuilt_layers(args)
    return [place for place in range(count) if place not in noops and place not in unbuilt]


def pattern(args: Arguments, flag: str) -> list[int] | int:
    """A whole number, or a list such as `([0]*3+[1]*58)`."""
    text = args.text(flag, "1")

    def value(node: ast.expr) -> list[int] | int:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
                return -number
            case ast.List(items):
                return [item for item in map(value, items) if isinstance(item, int)]
            case ast.BinOp(left, op, right):
                match value(left), op, value(right):
                    case list(a), ast.Add(), list(b):
                        return a + b
                    case (list(a), ast.Mult(), int(n)) | (int(n), ast.Mult(), list(a)):
                        if len(a) * n <= _MOST_ITEMS:
                            return a * n
        raise SyntaxError

    try:
        return value(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError, OverflowError):
        raise InputError(f"--{flag} is {text[:60]!r}: should be a number or a list of 0 and 1") from None


def layer_numbers(args: Arguments) -> list[int]:
    """What MindSpeed-LLM takes each real layer's place to be, when it chooses the layer's kind.

    It counts the layers before a stage as if all stages were equal, whatever --num-layer-list says.
    """
    if not args.get("num-layer-list") or args.has("noop-layers"):
        return real_layers(args)
    sizes, count = whole_numbers(args.text("num-layer-list"), "num-layer-list"), padded_count(args)
    if sum(sizes) != count or min(sizes) < 0:
        return real_layers(args)
    return [stage * (count // len(sizes)) + n for stage, size in enumerate(sizes) for n in range(size)]


def _from_layout_text(text: str) -> list[int]:
    """Megatron's notation, such as `Et|(tt|)*30L`."""
    text = text.replace(",", "")
    while len(text) <= _MOST_ITEMS and (match := _REPEATED.search(text)):
        repeated = (match[1] or match[2] or "") * min(int(match[3]), _MOST_ITEMS)
        text = text[: match.start()] + repeated + text[match.end() :]
    if len(text) > _MOST_ITEMS or not re.fullmatch(r"[EtmL|]+", text):
        raise InputError(f"--pipeline-model-parallel-layout cannot be read: {text[:60]!r}")
    return [chunk.count("t") for chunk in text.split("|")]


def _from_table(text: str) -> list[int]:
    """MindSpeed's `[[1,2],[2,2]]`: a row for each stage, and a column for each of its chunks."""
    flag = "pipeline-num-transformer-layers"
    rows = [whole_numbers(row.strip(", "), flag) for row in re.findall(r"\[([^\[\]]+)\]", text)]
    return [size for column in zip(*rows, strict=False) for size in column]


def _from_counts(args: Arguments, pp: int) -> tuple[int, list[int]]:
    ends = [int(args.has(f"account-for-{part}-in-pipeline-split")) for part in ("embedding", "loss")]
    slots = padded_count(args) + sum(ends)
    vpp = args.number("num-virtual-stages-per-pipeline-rank", default=1)
    if per_chunk := args.number("num-layers-per-virtual-pipeline-stage"):
        vpp = slots // pp // per_chunk
        if vpp * pp * per_chunk != slots:
            return max(vpp, 1), []
    if not 0 < vpp * pp <= _MOST_ITEMS:
        return max(vpp, 1), []
    first, last = (args.number(flag) for flag in END_FLAGS)
    given = [size for size in (first, last) if size is not None]
    if given and (per_chunk or any(ends) or min(given) < 1):
        return vpp, []
    stages = [(slots - sum(given)) // max(pp - len(given), 1)] * pp
    stages[0] = stages[0] if first is None else first
    stages[-1] = stages[-1] if last is None else last
    sizes = [size // vpp for size in stages] * vpp
    sizes[0] -= ends[0]
    sizes[-1] -= ends[1]
    return vpp, sizes


def _slots(args: Arguments, pp: int) -> tuple[int, list[int]]:
    """vpp, and each chunk's layers with its no-ops."""
    if (hybrid := read_pattern(args)) and len(hybrid.chunks) > 1:
        vpp, sizes = max(len(hybrid.chunks) // pp, 1), list(map(len, hybrid.chunks))
    elif uses_dualpipev(args):
        is_refused = args.has(*_NOT_BESIDE_DUALPIPEV) or not passes_megatrons_split(args)
        size = 0 if is_refused else padded_count(args) // (2 * pp)
        # The layers that are not built lie where the micro-batches turn.
        vpp, sizes = 2, [size] * (pp - 1) + [size + len(unbuilt_layers(args))] + [size] * pp if size else []
    elif args.has("pipeline-model-parallel-layout"):
        sizes = _from_layout_text(args.text("pipeline-model-parallel-layout"))
        vpp = max(len(sizes) // pp, 1)
    elif args.has("pipeline-num-transformer-layers"):
        sizes = _from_table(args.text("pipeline-num-transformer-layers"))
        vpp = max(len(sizes) // pp, 1)
    elif args.has("num-layer-list") and not args.has("noop-layers"):
        vpp, sizes = 1, whole_numbers(args.text("num-layer-list"), "num-layer-list")
    else:
        vpp, sizes = _from_counts(args, pp)
    return vpp, sizes


def chunks(args: Arguments, pp: int) -> Chunks:
    vpp, sizes = _slots(args, pp)
    if len(sizes) != pp * vpp or sum(sizes) != padded_count(args) or min(sizes) < 0:
        return Chunks(vpp, ())
    owners = [j for j, size in enumerate(sizes) for _ in range(size)]
    real = [owners[place] for place in real_layers(args) if place < len(owners)]
    return Chunks(vpp, tuple(real.count(j) for j in range(len(sizes))))


def recomputed_by_chunk(args: Arguments, pp: int, count: int) -> list[int]:
    """The real layers that each chunk recomputes with --recompute-num-layers `count`. No-ops use it up."""
    (vpp, sizes), real = _slots(args, pp), set(real_layers(args))
    is_shared = args.has(PER_RANK) and not uses_dualpipev(args)
    counts = across_chunks(count, pp, vpp, sizes) if is_shared else [min(count, n) for n in sizes]
    starts = accumulate(sizes, initial=0)
    return [len(real.intersection(range(start, start + n))) for start, n in zip(starts, counts, strict=False)]


def recomputes_wasted(args: Arguments, pp: int, count: int) -> int:
    """The most real layers that a chunk leaves out because no-ops are among the `count` it recomputes."""
    real, size = set(real_layers(args)), padded_count(args) // (pp * chunks(args, pp).vpp)
    wasted = [0]
    for start in range(0, padded_count(args), max(size, 1)):
        is_real = [place in real for place in range(start, start + size)]
        wasted.append(min(is_real[:count].count(False), is_real[count:].count(True)))
    return max(wasted)
