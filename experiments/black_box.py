"""Tunes a layer that raysearch does not know, and a known model, and holds each against all its layouts.

    python -m experiments.black_box PATH/TO/Megatron-LM [own|known] [--keep FOLDER]

Everything trains in that checkout's unmodified pretrain_gpt.py on two CPU devices. Its own dependencies must
be importable, and its dataset helpers built. The known model is tuned as a black box, and as described.

Predictions are those from before the search's trials: from the probes, the proxy runs and the script's own
layout, which is not scored. Every legal layout then runs once at full depth, for the least number of steps.
The fastest few, and the picks, run again to show the machine's noise.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import numpy as np

from experiments.every_layout import accuracy, figure, measure, tune
from experiments.tuning_time import SCRIPT
from raysearch.cost.estimator import Estimator
from raysearch.inputs.request import read_request
from raysearch.job import GIB
from raysearch.job.settings import RankSettings
from raysearch.journal.store import JOURNAL_NAME, read_journal
from raysearch.profiling.script_trainer import trainer_for
from raysearch.space.legal import Space

OWN_LAYER = Path(__file__).resolve().parents[1] / "tests" / "fixtures"
MODELS = {
    # Its flags, a limit on memory that some of its layouts exceed, and the options of each tuning.
    "own": ("--spec own_layer layer_spec", 0.17, {"a layer of its own": ()}),
    "known": ("", 0.12, {"known, as a black box": ("--black-box",), "known, as described": ()}),
}
REPEATED = 4


def compare(checkout: Path, folder: Path, name: str) -> None:
    flags, memory_gib, tunings = MODELS[name]
    script = folder / f"{name}.sh"
    text = SCRIPT.format(checkout=checkout, experts=f"--num-workers 0 {flags}")
    script.write_text(f"export PYTHONPATH={OWN_LAYER}:$PYTHONPATH\n{text.replace('layers 4', 'layers 8')}")
    tuned = {
        title: tune(script, folder / title, "--memory-gib", str(memory_gib), *options)
        for title, options in tunings.items()
    }
    legal = {title: list(Space(result.job).layouts()) for title, (result, _) in tuned.items()}
    picks = [result.candidates[0].layout for result, _ in tuned.values()]
    layouts = list(dict.fromkeys([*(x for each in legal.values() for x in each), *picks]))
    job = list(tuned.values())[-1][0].job
    trainer = trainer_for(read_request([str(script)], {})[0].part(RankSettings), job)
    outcomes, costs_s = measure(job, layouts, 1, trainer)
    true_s, true_gib = (
        np.array([figure(each, quantity) for (each,) in outcomes])
        for quantity in ("step_time_s", "peak_allocated_gib")
    )
    rows = zip(layouts, true_s.tolist(), true_gib.tolist(), strict=True)
    (folder / f"{name}.json").write_text(json.dumps([(x.model_dump(), *rest) for x, *rest in rows]))
    fastest = [layouts[i] for i in true_s.argsort() if true_gib[i] * GIB <= job.hardware.usable_bytes()]
    repeated = list(dict.fromkeys([*picks, *fastest[:REPEATED]]))
    again_s = [[figure(each, "step_time_s") for each in row] for row in measure(job, repeated, 2, trainer)[0]]
    times_s = np.column_stack([[true_s[layouts.index(x)] for x in repeated], again_s])
    noise, typical_s = np.sqrt(np.log(times_s).var(1, ddof=1).mean()), np.median(times_s, 1)

    for (title, (result, tuning_s)), pick in zip(tuned.items(), picks, strict=True):
        own = result.baseline.candidate.layout
        journal = read_journal(folder / title / JOURNAL_NAME)
        before = [m for m in journal if not m.proposal or (m.proposal.layout == own and not m.heat)]
        estimator = Estimator(job.hardware, job.workload.dtype, before)
        scored = [layouts.index(x) for x in legal[title] if x != own]
        predicted = [estimator.estimate(result.job.workload, layouts[i]) for i in scored]
        all_s = sum(costs_s[layouts.index(x)][0] for x in legal[title])
        runs = [m.proposal is not None for m in journal if m.probe.kind == "training"]
        regret = typical_s[repeated.index(pick)] / typical_s.min() - 1
        report = {
            "legal layouts": len(legal[title]),
            "runs of the script": f"{runs.count(False)} proxy runs and {runs.count(True)} whole ones",
            "repeat noise": f"{noise:.1%} (standard deviation of one layout between rounds)",
            **accuracy(job, predicted, true_s[scored], true_gib[scored]),
            "pick": f"{pick}, {regret:.1%} slower than the best",
            "tuning / trying all": f"{tuning_s / all_s:.2f} ({tuning_s:.0f} s / {all_s:.0f} s)",
        }
        print(f"\n{title}", *(f"{key}: {value}" for key, value in report.items()), sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkout", type=Path)
    parser.add_argument("model", nargs="?", choices=MODELS)
    parser.add_argument(
        "--keep", type=Path, help="a folder for the work directories and each layout's figures"
    )
    options = parser.parse_args()
    os.environ["RAY_ADDRESS"] = "local"
    with tempfile.TemporaryDirectory() as scratch:
        for name in [options.model] if options.model else MODELS:
            compare(options.checkout.resolve(), (options.keep or Path(scratch)).resolve(), name)


if __name__ == "__main__":
    main()
