"""Plans MindSpeed-LLM's training examples, without running them, and counts the verdicts on their layouts.

    python experiments/verdicts.py MINDSPEED_LLM_CHECKOUT [--longest-sequence TOKENS] [--only-experts]

A script with A3 in its name, or with 16 devices in a node, is planned for the 910C, and others for the 910B.
"""

import argparse
import os
import statistics
from collections import Counter
from pathlib import Path

from raysearch import api
from raysearch.errors import InputError, NothingFitsError
from raysearch.inputs.request import read_request
from raysearch.job import Layout
from raysearch.job.arguments import Arguments
from raysearch.workload.features.lengths import VariableLengths

PATTERNS = ("examples/mcore/**/pretrain*.sh", "examples/mcore/**/tune*.sh")
# Only Llama 2's examples leave their vocabulary to the tokenizer's files, which a user would have.
LLAMA_2_VOCABULARY = 32000


def planned(path: Path, longest_sequence: int | None = None):
    request, _ = read_request(str(path), {})
    is_a3 = "a3" in path.stem.lower().split("_") or request.launch.launcher.per_node == 16
    options = {"vocab_size": LLAMA_2_VOCABULARY} if "vocab_size" in request.unsaid else {}
    if longest_sequence and VariableLengths().read(Arguments(request.launch.args), Layout()):
        options["features"] = f"longest-sequence={longest_sequence}"
    return api.plan(path, hardware="ascend-910c" if is_a3 else "ascend-910b", top=1, **options)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkout")
    parser.add_argument("--longest-sequence", type=int, help="stated for the scripts whose lengths vary")
    parser.add_argument("--only-experts", action="store_true", help="leave out the dense models")
    options = parser.parse_args()
    os.chdir(options.checkout)
    counts, gains, ignoring = Counter[str](), {}, 0
    paths = sorted(path for pattern in PATTERNS for path in Path().glob(pattern))
    with_experts = [path for path in paths if "--num-experts" in path.read_text()]
    for path in with_experts if options.only_experts else paths:
        try:
            result = planned(path, options.longest_sequence)
        except NothingFitsError as error:
            outcome, remark = "too_large, as is every other layout", str(error)
        except InputError as error:
            outcome = "another architecture" if "an architecture that" in str(error) else "refused"
            remark = str(error)
        else:
            own = result.baseline
            outcome = own.candidate.predicted.verdict if own else "called illegal"
            gains |= {path: own.speedup} if own and own.speedup else {}
            ignoring += bool(result.not_modelled)
            remark = "; ".join(result.notes)
            if own:
                peak_gib = own.candidate.predicted.peak_allocated_gib
                remark = f"{peak_gib:.1f} GiB, gain {own.speedup or 0:.2f}, {' '.join(result.not_modelled)}"
        counts[outcome] += 1
        print(f"{path.name}: {outcome}: {remark[-400:]}", flush=True)
    print(f"{counts.total()} scripts: {dict(counts.most_common())}")
    print(f"{ignoring} have a flag that is not modelled")
    for name, group in (("claimed gain", paths), ("with experts", with_experts)):
        claimed = [gains[path] for path in group if path in gains]
        print(f"{name}: median {statistics.median(claimed):.2f}, largest {max(claimed):.2f}")


if __name__ == "__main__":
    main()
