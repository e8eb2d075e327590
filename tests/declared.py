"""The manual's tables of dimensions, features, modules and flags. `make docs` writes them."""

import re
from pathlib import Path

from raysearch.frameworks.switches import flags_of
from raysearch.frameworks.unmodelled import UNMODELLED
from raysearch.job.layouts import Layouts
from raysearch.space.dimensions import CHOSEN_TO_FIT, DIMENSIONS, KEPT_FEATURES
from raysearch.workload.description import describe
from raysearch.workload.optimizer import parameter_state, step_end
from tests.models import DEEPSEEK, HYBRIDS, QWEN_VL, TINY, workload

DOCS = Path(__file__).parents[1] / "docs"


def _row(each):
    name = f"`{each.name}`" + (f" (`{each.short_name}`)" if each.short_name else "")
    flags = [each.spelling.get(framework) for framework in ("megatron", "mindspeed")]
    megatron, mindspeed = (f"`--{flag}`" if flag else "" for flag in flags)
    meaning = each.summary
    if each.needs_fused_kernels and each.name not in CHOSEN_TO_FIT:
        meaning += " The built-in trainer lacks it."
    if getattr(each, "changes_training", False):
        meaning += " It changes the training."
    for flag in getattr(each, "not_modelled_with", ()):
        meaning += f" Not modelled beside `--{flag}`."
    return (
        f"| {name} | {meaning} | {megatron} | {'the same' if megatron == mindspeed != '' else mindspeed} |\n"
    )


def _module_rows():
    models, x = [*TINY.values(), *HYBRIDS.values(), DEEPSEEK.replace(mtp_layers=1), QWEN_VL], Layouts(1)
    blocks = [block for model in models for _, block in describe(workload(model)).whole_model()]
    blocks += [parameter_state(workload(), x, 1), step_end(workload(), x, 1, 0, 0)]
    names = {}
    for module in (module for block in blocks for module in block):
        names.setdefault(module.kind, set()).add(module.name)
    return [f"| `{kind}` | {', '.join(sorted(own))} |\n" for kind, own in names.items()]


def _times(bounds):
    if callable(bounds):
        return "by its value"
    return "" if bounds == (1, 1) else " to ".join(f"{round(factor, 2):g}" for factor in bounds)


def _unmodelled_row(each):
    flags = [f"`--{flag}`" for flag in flags_of(each.switches)]
    flags += [f"no `--{flag}`" for flag in each.missing.split()]
    cells = (
        each.name,
        ", ".join(flags),
        _times(each.state),
        _times(each.activations),
        ", ".join(each.shrinks),
    )
    return f"| {' | '.join(cells)} |\n"


def pages():
    """The text that each page should have."""
    texts = {}
    listed = [each for name, each in DIMENSIONS.items() if name not in CHOSEN_TO_FIT]
    savers = [each for name, each in DIMENSIONS.items() if name in CHOSEN_TO_FIT]
    for page, head, rows in (
        ("usage.md", "| Dimension | Meaning | Megatron-LM | MindSpeed |\n", map(_row, listed)),
        ("usage.md", "| Saver | Meaning | Megatron-LM | MindSpeed |\n", map(_row, savers)),
        ("usage.md", "| Feature | Meaning | Megatron-LM | MindSpeed |\n", map(_row, KEPT_FEATURES)),
        ("architecture.md", "| Kind of module | Names |\n", _module_rows()),
        (
            "flags.md",
            "| Feature | Flags | State | Activations | May shrink |\n",
            map(_unmodelled_row, UNMODELLED),
        ),
    ):
        text = texts.get(DOCS / page) or (DOCS / page).read_text()
        before, after = re.split(re.escape(head) + r"(?:\|.*\n)*", text)
        texts[DOCS / page] = before + head + "|---" * head.count("| ") + "|\n" + "".join(rows) + after
    return texts


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
