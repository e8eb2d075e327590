"""Counts parameters with the real classes of transformers, beside raysearch's counts of the same configs.

    python -m experiments.family_counts [CONFIG.json ...]

Without arguments it takes the tests' small configs. It needs transformers 5.20, and holds no weights.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from raysearch.inputs.model_config import read_model
from raysearch.workload.description import parameter_count
from tests.small_configs import IN_TRANSFORMERS


def in_transformers(fields, has_vision):
    if not has_vision:
        fields = fields.get("text_config", fields)
    # Some families' default ids lie beyond a small vocabulary.
    fields = fields | {"pad_token_id": None, "quantization_config": None}
    # It is saved in a form that only from_pretrained reads.
    fields.pop("time_step_limit", None)
    family = fields.pop("model_type").replace("kimi_k2", "deepseek_v3")
    config = transformers.AutoConfig.for_model(family, **fields)
    auto = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        built = auto.from_config(config)
    count = built.num_parameters()
    if family == "longcat_flash":
        # Its class allocates fc1 for the experts that compute nothing, and no checkpoint has those.
        count -= (
            config.num_layers
            * config.zero_expert_num
            * 2
            * config.expert_ffn_hidden_size
            * config.hidden_size
        )
    return count


def compare(name, fields):
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(fields))
        model = read_model(folder).model
    ours, theirs = parameter_count(model), in_transformers(fields, bool(model.vision))
    if model.experts and model.experts.router_bias:
        # They are buffers there.
        theirs += model.experts.count * model.expert_layers
    print(f"{name:60} {theirs:20_} {'' if ours == theirs else f'raysearch: {ours - theirs:+_}'}", flush=True)
    return ours == theirs


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    configs = {path: json.loads(Path(path).read_text()) for path in sys.argv[1:]}
    configs = configs or {name: case.config for name, case in IN_TRANSFORMERS.items()}
    agreed = sum(compare(name, fields) for name, fields in configs.items())
    print(f"{agreed} of {len(configs)} agree with transformers {transformers.__version__}")
    sys.exit(agreed < len(configs))
