"""A digest of the training code and its libraries, taken without importing any of them."""

import hashlib
import re
import sys
from collections.abc import Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from raysearch.errors import RaysearchError

_LIBRARIES = re.compile(r"(?i)torch|megatron|mindspeed|transformer.engine|apex|flash.attn|deepspeed|nccl")
_PACKAGES = ("megatron", "mindspeed", "mindspeed_llm", "mindspeed_mm")


def identity(words: Sequence[str]) -> str:
    """`words` are Python's own arguments, and then any further modules that the training imports by name.

    The entry point's folder comes first on the path, as it does in training.
    """
    entry = Path(words[0])
    if words[0] != "-m" and not entry.is_file():
        raise RaysearchError(f"there is no {entry} in {Path.cwd()} on this node")
    sys.path[0] = str(Path.cwd() if words[0] == "-m" else entry.resolve().parent)
    files = sorted(Path(sys.path[0]).glob("*.py"))
    own = [module.partition(".")[0] for module in words[1:]]
    for name in dict.fromkeys((*_PACKAGES, *filter(str.isidentifier, own))):
        spec = find_spec(name)
        if spec and name in own and not spec.submodule_search_locations:
            files += {Path(spec.origin or "")} - set(files)
        for folder in (spec and spec.submodule_search_locations) or ():
            files += sorted(Path(folder).rglob("*.py"))
    names = ((each.metadata["Name"] or "", each.version) for each in metadata.distributions())
    digest = hashlib.sha256(repr((sys.version, sorted(n for n in names if _LIBRARIES.search(n[0])))).encode())
    for file in filter(Path.is_file, files):
        digest.update(file.read_bytes())
    return digest.hexdigest()
