"""What MindSpeed needs of CANN beyond its libraries. Nothing here acts until torch is imported."""

import importlib.util
import os
import sys
from unittest import mock


class AfterImport:
    """Calls an action once its module has loaded."""

    def __init__(self, actions):
        self.actions = actions

    def find_spec(self, name, path=None, target=None):
        if not (action := self.actions.pop(name, None)):
            return None
        spec = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def exec_module(module):
            execute(module)
            action(module)

        spec.loader.exec_module = exec_module
        return spec


class Absent:
    """Packages of CANN that MindSpeed imports and does not use in training."""

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in ("acl", "torchair"):
            return importlib.util.spec_from_loader(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(__spec__=spec, __path__=[])

    def exec_module(self, module):
        pass


def add_mixer_kernels():
    import mixer_kernels
    import torch_npu

    files = "utils l2norm chunk_delta_h chunk_o chunk_scaled_dot_kkt wy_fast solve_tril cumsum"
    sys.modules.update({f"mindspeed.ops.triton.{name}": mixer_kernels for name in files.split()})
    for name in (name for name in vars(mixer_kernels) if name.startswith("npu_")):
        setattr(torch_npu, name, getattr(mixer_kernels, name))


def build_no_extension(builder):
    import mindspeed_operators

    builder.load = lambda *_, **__: mindspeed_operators
    add_mixer_kernels()
    sys.modules.pop("torchair", None)
    sys.meta_path.insert(0, Absent())


def meet_nobody(c10d):
    """Rank 0 leads each of its HCCL groups, so it needs nothing from the store. Gloo would wait for peers."""
    new_group = c10d._new_process_group_helper

    def rendezvous(*_, **__):
        from torch.distributed import HashStore

        yield HashStore(), 0, int(os.environ["WORLD_SIZE"])

    def without_gloo(size, rank, members, backend, *args, **kwargs):
        import torch.testing._internal.distributed.fake_pg  # noqa: F401 - registers the backend

        return new_group(size, rank, members, "fake" if backend == "gloo" else backend, *args, **kwargs)

    c10d.rendezvous, c10d._new_process_group_helper = rendezvous, without_gloo


def log_no_timers(timers):
    """They would take the slowest of ranks that are not there."""
    timers.Timers.log = lambda *_, **__: None


actions = {"mindspeed.op_builder.builder": build_no_extension}
if os.environ.get("NULL_CANN_ALONE"):
    actions |= {"torch.distributed.distributed_c10d": meet_nobody, "megatron.core.timers": log_no_timers}
sys.meta_path.insert(0, AfterImport(actions))
