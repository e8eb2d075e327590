"""Carries `worker` to the interpreter in which the ranks run, which need not have raysearch."""

from pathlib import Path

import raysearch
from raysearch.cluster.command import NODES_PYTHON, Command
from raysearch.job.arguments import Arguments
from raysearch.job.launch import Launch

MODULE = "raysearch.worker"
# Once `raysearch` is imported, its modules come from this copy whatever else is on the path.
_START = (
    "import os, runpy, sys; sys.path.insert(0, os.environ['RAYSEARCH_SCRATCH'] + '/code'); "
    "import raysearch; del sys.path[0]; runpy.run_module(sys.argv.pop(1), run_name='__main__')"
)


def warm_ranks(python: str = NODES_PYTHON, setup: str | None = None, launch: Launch | None = None) -> Command:
    """Ranks that stay alive and take tasks.

    With a script they get its variables and its directory, and find the modules that its entry point would:
    so the Megatron that it trains with.
    """
    package = Path(raysearch.__file__).parent
    paths = [package / "__init__.py", package / "errors.py", *sorted((package / "worker").rglob("*.py"))]
    files = {f"code/{path.relative_to(package.parent)}": path.read_bytes() for path in paths}
    program = (*launch.entry, *Arguments(launch.args).values("spec")[:1]) if launch else ()
    argv = (python, "-u", "-c", _START, MODULE, *program)
    variables, directory = (launch.variables, str(launch.directory)) if launch else ({}, None)
    return Command(argv, variables, directory, files, setup, inherits_store=True)
