"""Holds raysearch against each framework's own parser and validation, in both directions.

    python -m experiments.framework_flags ADAPTOR PYTHONPATH [--random COUNT] [SCRIPT...]

ADAPTOR is the module that the entry point imports first: megatron.training, mindspeed.megatron_adaptor or
mindspeed_llm. PYTHONPATH lists the checkouts. The scripts are read and never run, and the random ones are
drawn by tests/random_scripts.py. Each script's own layout is judged by both sides. Then some of the layouts
that the search offers are written for best.sh and for a trial, validated, and read back. The devices'
libraries are stand-ins.
"""

import argparse
import contextlib
import importlib
import importlib.abc
import importlib.machinery
import io
import json
import os
import random
import re
import subprocess
import sys
import traceback
import typing
from pathlib import Path
from unittest import mock

DIALECTS = {
    "megatron.training": "megatron",
    "mindspeed.megatron_adaptor": "mindspeed",
    "mindspeed_llm": "llm",
}
ABSENT = (
    "torch_npu torchair acl apex amp_C triton einops regex transformers peft datasets sentencepiece tiktoken "
)
ABSENT += "safetensors numba pandas bitsandbytes nltk six wrapt jsonargparse accelerate torchvision"


class StandIn(mock.MagicMock):
    """What is named like a class can be subclassed."""

    def __getattr__(self, name):
        if re.fullmatch("[A-Z][a-z]+[A-Z]\\w+", name):
            return type(name, (), {"__init__": lambda *_, **__: None})
        return (lambda *_: "Ascend910B3") if name == "get_device_name" else super().__getattr__(name)


class StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in ABSENT.split():
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return StandIn(__path__=[], __spec__=spec, __version__="3.0.0", __name__=spec.name, __file__=__file__)

    def exec_module(self, module):
        pass


def validate(adaptor: str) -> None:
    """In the framework's process: a verdict for each line of input."""
    import torch
    from torch.utils import cpp_extension

    torch.npu, cpp_extension.load = mock.MagicMock(), mock.MagicMock()
    os.environ["ASCEND_HOME_PATH"] = os.devnull
    torch.cuda.get_device_properties = lambda *_: mock.Mock(major=9)
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    sys.meta_path.append(StandIns())
    # MindSpeed patches Megatron's own checks for the features that are named as it loads.
    sys.argv = ["pretrain_gpt.py", "--moe-permute-fusion", "--moe-token-dispatcher-type", "alltoall_seq"]
    typing.override = getattr(typing, "override", lambda method: method)
    with contextlib.redirect_stdout(sys.stderr):
        importlib.import_module(adaptor)
        from megatron.core import utils
        from megatron.training import arguments, global_vars
    for module in list(sys.modules.values()):
        if getattr(module, "__name__", "") != utils.__name__ and "is_te_min_version" in getattr(
            module, "__dict__", {}
        ):
            module.is_te_min_version = lambda *_, **__: True
    # The precision-aware optimizer looks for these arguments in Transformer Engine's Adam.
    engine = mock.Mock(
        FusedAdam=lambda master_weight_dtype, exp_avg_dtype, exp_avg_sq_dtype, use_decoupled_grad: 0
    )
    sys.modules.setdefault("transformer_engine.pytorch.optimizers", engine)
    moe = sys.modules["megatron.core.transformer.moe.moe_utils"]
    for (
        name
    ) in "permute permute_with_probs sort_chunks_by_index sort_chunks_by_index_with_probs unpermute".split():  # noqa: SIM905
        setattr(moe, f"fused_{name}", mock.Mock())
    if adaptor == "megatron.training":
        # Newer releases take most of a second to build their parser.
        parser = arguments.add_megatron_arguments(
            argparse.ArgumentParser("pretrain_gpt.py", allow_abbrev=False)
        )
        arguments.add_megatron_arguments = lambda _: parser
    # The checkouts have packages of their own that are named `tests`.
    from megatron_checks import check_in_the_core

    for line in sys.stdin:
        devices, words, variables = json.loads(line)
        sys.argv, said = ["pretrain_gpt.py", *words], io.StringIO()
        try:
            with (
                mock.patch.dict(os.environ, {**variables, "WORLD_SIZE": str(devices), "RANK": "1"}),
                contextlib.redirect_stdout(said),
                contextlib.redirect_stderr(said),
            ):
                global_vars.set_args(args := arguments.parse_args())
                arguments.validate_args(args, {})
                check_in_the_core(args, arguments.core_transformer_config_from_args)
            verdict = ""
        except SystemExit:
            verdict = said.getvalue().strip().rpartition("\n")[2]
        except Exception as error:  # noqa: BLE001 - whatever the framework raises is its verdict
            verdict = (
                f"{type(error).__name__}: {str(error) or traceback.extract_tb(error.__traceback__)[-1].line}"
            )
        print(json.dumps(verdict), flush=True)


def _as_it_runs_here(script: str, pythonpath: str, on_gpus: bool):
    """No checkpoint or Transformer Engine is here, and NVIDIA's GPT-3 has a ramp-up that Megatron refuses."""
    from raysearch.inputs.request import read_request
    from raysearch.job.arguments import Arguments

    request, _ = read_request(script, {"vocab_size": 32000, "env": [f"PYTHONPATH={pythonpath}"]})
    args = Arguments(request.launch.args)
    args = args.without("rampup-batch-size", "enable-hf2mg-convert", "enable-mg2hf-convert")
    args = args.updated({flag: "." for flag in args if args.get(flag) == "your" or "tokenizer-name" in flag})
    args = args.with_("no-rope-fusion") if on_gpus else args
    return request.model_copy(update={"launch": request.launch.replace(args=args.words)})


def main() -> None:
    from raysearch.errors import InputError
    from tests.random_scripts import Comparison, drawn

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("adaptor", choices=DIALECTS)
    parser.add_argument("pythonpath")
    parser.add_argument("scripts", nargs="*")
    parser.add_argument("--random", type=int, default=0, help="how many scripts to draw")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--layouts", type=int, default=20, help="for each script")
    parser.add_argument("--devices", type=int, help="in place of each script's own")
    arguments = parser.parse_intermixed_args()
    dialect, path = DIALECTS[arguments.adaptor], arguments.pythonpath
    env = os.environ | {
        "PYTHONPATH": f"{path}:{Path(__file__).parents[1] / 'tests'}",
        "ADAPTOR": arguments.adaptor,
        "TORCHDYNAMO_DISABLE": "1",
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    framework = subprocess.Popen([sys.executable, "-W", "ignore", __file__], env=env, **pipes)

    def refusal(devices, words, variables) -> str:
        print(json.dumps([devices, words, variables]), file=framework.stdin, flush=True)
        return json.loads(framework.stdout.readline() or sys.exit("the framework did not load"))

    comparison, generator = Comparison(dialect, refusal, arguments.layouts), random.Random(arguments.seed)
    for script in arguments.scripts:
        try:
            request = _as_it_runs_here(script, path, dialect == "megatron")
            comparison.add(request, Path(script).name, arguments.devices)
        except InputError:
            comparison.counts["scripts that are not read"] += 1
    for number in range(arguments.random):
        # Every other one does not show which release it is for.
        comparison.add_drawn(drawn(generator, dialect), path if number % 2 else None)
    framework.communicate()
    for (kind, why), example in sorted(comparison.examples.items()):
        print(f"{kind}: {why} ({example})")
    print(dict(sorted(comparison.counts.items())))


if __name__ == "__main__":
    validate(os.environ["ADAPTOR"]) if "ADAPTOR" in os.environ else main()
