"""Step times and verdicts on vendors' runs, as `raysearch predict` gives them from the presets alone."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from raysearch.commands.predict import predict
from raysearch.inputs.run_table import parse_run, read_rows
from raysearch.inputs.sheet import Row
from raysearch.job.presets import chip_named_in
from raysearch.workload.description import model_flops

TABLES = (
    *("ascend_modellink", "ascend_ci_times", "ascend_2026", "mosaic_fsdp"),
    *("nvidia_dgxc", "megatron_bridge", "moe_zoo"),
)
TODAYS = TABLES[-3:]
"""Those of FP8, of experts at scale, and of racks."""


@dataclass(frozen=True)
class Answer:
    row: Row
    predicted: dict[str, Any]

    @property
    def verdict(self) -> str:
        return self.predicted.get("verdict", "refused")

    @property
    def has_experts(self) -> bool:
        return (self.row.whole("num_experts") or 0) > 1

    @property
    def true_s(self) -> float:
        return self.row.real("step_time_s")

    @property
    def baseline_s(self) -> float:
        """The model's FLOPs at half of the devices' bf16 peak."""
        run = parse_run(self.row)
        peak_flops = chip_named_in(run.device).preset.peak_flops("bf16")
        return model_flops(run.workload) / run.layout.world_size / (peak_flops / 2)


def answers(path: Path) -> list[Answer]:
    return [Answer(*pair) for pair in zip(read_rows(path), predict(path).rows, strict=True)]


def summary(found: list[Answer]) -> dict[str, Any]:
    """Of runs that finished, and so really fitted. Rows that name something as not modelled count too."""
    verdicts = Counter(each.verdict for each in found)
    scored = [each for each in found if each.verdict != "refused"]
    true_s, baseline_s = np.array([(each.true_s, each.baseline_s) for each in scored]).T
    middle, low, high = (
        np.array([each.predicted[f"step_time{end}_s"] for each in scored]) for end in ("", "_low", "_high")
    )
    errors = np.abs(middle / true_s - 1)
    return {
        "rows": len(found),
        "refused": verdicts["refused"],
        "with something not modelled": sum(bool(each.predicted["not_modelled"]) for each in scored),
        "mean error": errors.mean(),
        "median error": np.median(errors),
        "baseline's mean": np.abs(baseline_s / true_s - 1).mean(),
        "intervals that hold": ((low <= true_s) & (true_s <= high)).mean(),
        "called not fitting": len(scored) - verdicts["fits"],
        **{verdict: verdicts[verdict] for verdict in ("tight", "unknown", "too_large")},
    }


def rank_of_the_fastest(found: list[Answer]) -> tuple[int, int]:
    """Where the prediction puts the fastest layout of a table's one sweep, and among how many."""
    sweep = [each for each in found if each.row.text("sweep")]
    predicted_s = [
        each.predicted.get("step_time_s", np.inf) for each in sorted(sweep, key=lambda a: a.true_s)
    ]
    return sum(seconds <= predicted_s[0] for seconds in predicted_s), len(sweep)


def targets(found: dict[str, list[Answer]]) -> list[tuple[str, int, Any, str]]:
    """What is measured, on how many rows, the figure, and its target."""
    dgxc, bridge, zoo = (found[name] for name in TODAYS)
    dense, experts = ([each for each in bridge if each.has_experts == wanted] for wanted in (False, True))
    errors = {
        "nvidia_dgxc": (dgxc, "8%"),
        "its dense rows": ([each for each in dgxc if not each.has_experts], ""),
        "its expert rows": ([each for each in dgxc if each.has_experts], ""),
        "megatron_bridge, dense": (dense, "10%"),
        "megatron_bridge, experts": (experts, "15%"),
        "moe_zoo": (zoo, "12%"),
    }
    (rank, layouts), whole = rank_of_the_fastest(zoo), summary([*dgxc, *bridge, *zoo])
    count = whole["rows"]
    return [
        *(
            (f"mean error: {name}", len(own), summary(own)["mean error"], most)
            for name, (own, most) in errors.items()
        ),
        ("rank of moe_zoo's fastest layout", layouts, rank, "1 or 2"),
        ("called not fitting", count, whole["called not fitting"] / count, "8%"),
        ("refused", count, whole["refused"], "0"),
        ("intervals that hold", count, whole["intervals that hold"], "85% to 95%"),
    ]


def failed_runs(runs: Path) -> dict[str, Counter[str]]:
    """The verdicts on the runs of every table that ran out of memory, and on those that may have."""
    verdicts = {"oom": Counter[str](), "error": Counter[str]()}
    for path in sorted(runs.glob("*.csv")):
        if any(row.text("status") in verdicts for row in read_rows(path)):
            for each in answers(path):
                if (status := each.row.text("status")) in verdicts:
                    verdicts[status][each.verdict] += 1
    return verdicts
