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


@dataclass(frozen=True)
class Answer:
    row: Row
    predicted: dict[str, Any]

    @property
    def verdict(self) -> str:
        return self.predicted.get("verdict", "refused")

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


def failed_runs(runs: Path) -> dict[str, Counter[str]]:
    """The verdicts on the runs of every table that ran out of memory, and on those that may have."""
    verdicts = {"oom": Counter[str](), "error": Counter[str]()}
    for path in sorted(runs.glob("*.csv")):
        if any(row.text("status") in verdicts for row in read_rows(path)):
            for each in answers(path):
                if (status := each.row.text("status")) in verdicts:
                    verdicts[status][each.verdict] += 1
    return verdicts
