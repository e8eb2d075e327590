"""MindSpeed-LLM's own stack on the null CANN. CONTRIBUTING.md says what its folder holds."""

import os
from pathlib import Path

from tests import null_cann

VARIABLE = "RAYSEARCH_MINDSPEED"
_SCRIPT = Path(__file__).parent / "fixtures" / "pretrain-mindspeed.sh"
EXPERTS = (
    "--spec mindspeed_llm.tasks.models.spec.qwen3_spec layer_spec --num-experts 8 --moe-router-topk 2 "
    "--moe-ffn-hidden-size 768 --moe-grouped-gemm --moe-permutation-async-comm "
    "--moe-token-dispatcher-type alltoall_seq --moe-layer-freq -1 --first-k-dense-replace -1"
)


class MindSpeed:
    def __init__(self, cann_folder):
        folder = Path(os.environ[VARIABLE]).resolve()
        self.checkout, self.python = folder / "MindSpeed-LLM", folder / "venv" / "bin" / "python"
        (torch_npu,) = folder.glob("venv/lib/python3.*/site-packages/torch_npu")
        self.setup = (
            f"source {null_cann.build(cann_folder, torch_npu)}; "
            f"export PYTHONPATH={folder}/MindSpeed:{folder}/Megatron-LM:$PYTHONPATH"
        )

    def script(self, more_flags=""):
        """The text of a launch script that starts in the checkout."""
        return f"cd {self.checkout}\n{script(more_flags)}"


def script(more_flags):
    text = _SCRIPT.read_text()
    if "--tp-2d" in more_flags:
        # It has a norm of its own, and refuses this one.
        text = text.replace("--use-fused-rmsnorm", "")
    return text.replace('MORE_ARGS=""', f'MORE_ARGS="{more_flags}"')
