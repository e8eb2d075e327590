"""Holds the classes of flags against a framework's own parser.

    python -m experiments.flag_classes ADAPTOR PYTHONPATH

ADAPTOR and PYTHONPATH are those of framework_flags.py. Prints each flag that has no class, each that counts
as a feature although it is given its default value, and how many flags each class has.
"""

import argparse
import contextlib
import importlib
import json
import os
import subprocess
import sys
import typing
from collections import Counter
from unittest import mock


def print_defaults(adaptor: str) -> None:
    """In the framework's process: each flag with the words of its default value, as JSON."""
    import torch
    from torch.utils import cpp_extension

    from experiments.framework_flags import StandIns

    torch.npu, cpp_extension.load = mock.MagicMock(), mock.MagicMock()
    os.environ["ASCEND_HOME_PATH"] = os.devnull
    sys.meta_path.append(StandIns())
    sys.argv = ["pretrain_gpt.py"]
    typing.override = getattr(typing, "override", lambda method: method)
    with contextlib.redirect_stdout(sys.stderr):
        importlib.import_module(adaptor)
        from megatron.training import arguments

        stop = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=EOFError)
        with stop as parse, contextlib.suppress(EOFError):
            arguments.parse_args()
        parsers = [parse.call_args.args[0]]
        if adaptor.startswith("mindspeed."):
            # Older releases use the parser that this one still carries.
            from mindspeed.arguments import process_args

            parsers.insert(0, process_args(argparse.ArgumentParser(conflict_handler="resolve")))
    defaults = {}
    for action in (action for parser in parsers for action in parser._actions):
        values = action.default if isinstance(action.default, list) else [action.default]
        words = None if action.nargs == 0 else [str(getattr(value, "name", value)) for value in values]
        defaults |= {name.lstrip("-").replace("_", "-"): words for name in action.option_strings}
    print(f"\n{json.dumps(defaults)}")


def defaults_of(adaptor: str, pythonpath: str) -> dict[str, list[str] | None]:
    """None for a switch."""
    env = os.environ | {"PYTHONPATH": pythonpath, "ADAPTOR": adaptor, "TORCHDYNAMO_DISABLE": "1"}
    command = [sys.executable, "-B", "-W", "ignore", "-m", "experiments.flag_classes"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"the framework did not load:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def faults(defaults: dict[str, list[str] | None]) -> list[str]:
    from raysearch.errors import InputError
    from raysearch.frameworks.architectures import refuse_unreadable, why_black_box
    from raysearch.frameworks.flag_classes import class_of
    from raysearch.frameworks.not_modelled import ignored_in_script
    from raysearch.job.arguments import Arguments

    found = [f"--{flag} has no class" for flag in defaults if not class_of(flag)]
    args = Arguments(
        word for flag, words in defaults.items() if words is not None for word in (f"--{flag}", *words)
    )
    found += [f"a default counts as a feature: {each}" for each in ignored_in_script(args, "mindspeed")]
    try:
        refuse_unreadable("pretrain_gpt.py", args)
    except InputError as error:
        found.append(f"a default is refused: {error}")
    if reason := why_black_box("pretrain_gpt.py", args):
        found.append(f"a default makes a black box: {reason}")
    return found


def main() -> None:
    from raysearch.frameworks.flag_classes import class_of

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("adaptor")
    parser.add_argument("pythonpath")
    arguments = parser.parse_args()
    defaults = defaults_of(arguments.adaptor, arguments.pythonpath)
    found = faults(defaults)
    print(*found, f"{len(defaults)} flags: {dict(Counter(map(class_of, defaults)))}", sep="\n")
    sys.exit(bool(found))


if __name__ == "__main__":
    print_defaults(os.environ["ADAPTOR"]) if "ADAPTOR" in os.environ else main()
