"""Plans a framework's training examples, without running them, and counts the verdicts on their layouts.

    python experiments/verdicts.py CHECKOUT [--match REGEX] [--only-read] [--longest-sequence TOKENS]

CHECKOUT is MindSpeed-LLM's or Megatron-LM's. Each script is described, a black box, or refused. Only those
that are described are planned, since a black box needs proxy runs. Megatron-LM's are planned for the H100.
A script with A3 in its name, or with 16 devices in a node, is planned for the 910C, and others for the 910B.
"""

import argparse
import os
import re
import statistics
from collections import Counter
from pathlib import Path

from raysearch import api
from raysearch.errors import InputError, NothingFitsError
from raysearch.frameworks.architectures import why_black_box
from raysearch.inputs.request import read_request
from raysearch.job import Layout
from raysearch.job.arguments import Arguments
from raysearch.workload.features.lengths import VariableLengths

PATTERNS = ("examples/mcore/**/pretrain*.sh", "examples/mcore/**/tune*.sh")
MEGATRON_PATTERNS = (
    *(
        f"examples/{name}/*train*.sh"
        for name in ("gpt3", "llama", "mixtral", "mamba", "gptoss", "bert", "t5")
    ),
    *("examples/megatron_fsdp/train*.sh", "examples/megatron_fsdp/sbatch_mfsdp*.sh"),
)
# For the examples that leave their vocabulary to the tokenizer's files, which a user would have. Of
# MindSpeed-LLM's, only Llama 2's do.
LLAMA_2_VOCABULARY = 32000


def command_of(path: Path) -> list[str]:
    """With a word for each path that it takes as an argument."""
    places = re.findall(r"(?m)^\w+=\$([1-9])\b", path.read_text())
    return [str(path), *(f"path-{n}" for n in range(max(map(int, places), default=0)))]


def planned(path: Path, longest_sequence: int | None = None):
    command = command_of(path)
    request, _ = read_request(command, {})
    is_a3 = "a3" in path.stem.lower().split("_") or request.launch.launcher.per_node == 16
    chip = "h100" if request.framework != "mindspeed" else "ascend-910c" if is_a3 else "ascend-910b"
    options = {"vocab_size": LLAMA_2_VOCABULARY} if "vocab_size" in request.unsaid else {}
    if longest_sequence and VariableLengths().read(Arguments(request.launch.args), Layout()):
        options["features"] = f"longest-sequence={longest_sequence}"
    return api.plan(command, hardware=chip, top=1, **options)


def reading(path: Path) -> tuple[str, str]:
    """How it is read, and why."""
    try:
        launch = read_request(command_of(path), {})[0].launch
    except InputError as error:
        is_for_architecture = "an architecture that" in str(error)
        return "refused for its architecture" if is_for_architecture else "refused", str(error)
    reason = why_black_box(launch.entry_point, Arguments(launch.args))
    return ("black box", reason) if reason else ("described", "")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkout")
    parser.add_argument("--match", default="", help="only the scripts whose path has this pattern")
    parser.add_argument("--only-read", action="store_true", help="plan nothing")
    parser.add_argument("--longest-sequence", type=int, help="stated for the scripts whose lengths vary")
    parser.add_argument("--only-experts", action="store_true", help="leave out the dense models")
    options = parser.parse_args()
    os.chdir(options.checkout)
    readings, verdicts, gains, ignoring = Counter[str](), Counter[str](), {}, 0
    patterns = PATTERNS if Path("mindspeed_llm").is_dir() else MEGATRON_PATTERNS
    paths = sorted(
        path for each in patterns for path in Path().glob(each) if re.search(options.match, str(path))
    )
    with_experts = [path for path in paths if "--num-experts" in path.read_text()]
    for path in with_experts if options.only_experts else paths:
        outcome, remark = reading(path)
        readings[outcome] += 1
        if outcome == "described" and not options.only_read:
            try:
                result = planned(path, options.longest_sequence)
            except NothingFitsError as error:
                outcome, remark = "too_large, as is every other layout", str(error)
            except InputError as error:
                outcome, remark = "not planned", str(error)
            else:
                own = result.baseline
                outcome = own.candidate.predicted.verdict if own else "called illegal"
                gains |= {path: own.speedup} if own and own.speedup else {}
                ignoring += bool(result.not_modelled)
                remark = "; ".join(result.notes)
                if own:
                    peak_gib, ignored = own.candidate.predicted.peak_allocated_gib, result.not_modelled
                    remark = f"{peak_gib:.1f} GiB, gain {own.speedup or 0:.2f}, {' '.join(ignored)}"
            verdicts[outcome] += 1
        print(f"{path.name}: {outcome}: {remark[-400:]}", flush=True)
    print(f"{readings.total()} scripts: {dict(readings.most_common())}")
    if verdicts:
        print(f"{verdicts.total()} planned: {dict(verdicts.most_common())}")
        print(f"{ignoring} have a flag that is not modelled")
    for name, group in (("claimed gain", paths), ("with experts", with_experts)):
        if claimed := [gains[path] for path in group if path in gains]:
            print(f"{name}: median {statistics.median(claimed):.2f}, largest {max(claimed):.2f}")


if __name__ == "__main__":
    main()
