"""A lab's script with a layer of its own, for two CPU devices."""

from pathlib import Path

from raysearch.inputs.jobs import job_to_plan
from raysearch.inputs.request import read_request
from raysearch.job.presets import PRESETS

FIXTURES = Path(__file__).parents[1] / "fixtures"
SPEC = "--spec own_layer layer_spec"
SCRIPT = """cd {folder}
torchrun --nproc_per_node {devices} pretrain.py --num-layers 8 --hidden-size 64 --num-attention-heads 4 \\
    --seq-length 64 --max-position-embeddings 64 --vocab-size 512 --transformer-impl local \\
    --micro-batch-size 1 --global-batch-size 8 --train-iters 3 {flags}
"""


def script_in(folder, flags=SPEC, devices=2, code=FIXTURES):
    (folder / "lab.sh").write_text(SCRIPT.format(folder=code, flags=flags, devices=devices))
    return folder / "lab.sh"


def job_in(folder, flags=SPEC, devices=2, **options):
    request, _ = read_request([str(script_in(folder, flags, devices))], options)
    return request, job_to_plan(request, PRESETS["cpu"].replace(devices_per_node=devices), devices)
