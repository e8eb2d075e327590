"""The order of passes in a framework's own schedule function, with stand-ins for the model and the sends.

A word is `F` or `B` and the stage's chunk. `+` joins the passes of a pair. `b` leaves its weights' gradients
to a later `W`.
"""

import ast
import builtins
import contextlib
import functools
from collections import deque
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

_DUALPIPEV = "core/pipeline_parallel/dualpipev/dualpipev_schedules.py"
_FB = "core/transformer/moe/moe_feature/fb_overlap"


def words(order):
    letters = {"whole": "B", "inputs": "b", "weights": "W"}
    return "".join(
        f"{'+' if p.paired else ' '}{'F' if p.forward else letters[p.part]}{p.chunk}" for p in order
    )[1:]


def loaded(path, **stand_ins):
    """A file's functions, with a mock for all that it imports, so that no NPU is needed.

    Its classes lose their bases, which would be mocks too.
    """
    tree = ast.parse(Path(path).read_text())
    imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    names = {(each.asname or each.name): MagicMock() for node in imports for each in node.names}
    names |= {"contextlib": contextlib, "partial": functools.partial, "wraps": functools.wraps}
    names["nullcontext"] = contextlib.nullcontext
    tree.body = [node for node in tree.body if node not in imports]
    # Functions import too.
    names["__builtins__"] = vars(builtins) | {"__import__": lambda *_: MagicMock()}
    for node in tree.body:
        if isinstance(node, ast.ClassDef):
            node.bases = []
    exec(compile(tree, str(path), "exec"), names)
    names.update(stand_ins)
    return names


class _Recorder:
    """An output stands for its chunk, and so does the graph that comes with it."""

    def __init__(self, chunks, pairs):
        self.models, self.pairs, self.seen = [MagicMock() for _ in range(chunks)], pairs, []
        self.delays, self.waiting = False, deque()

    def forward(self, *args, extra_block_kwargs=None, **_):
        chunk = next(n for n, model in enumerate(self.models) if any(each is model for each in args))
        other, graph = (extra_block_kwargs or {}).get("bwd_block_graphs"), MagicMock(chunk=chunk)
        self.seen.append(f"F{chunk}+B{other.chunk}" if other else f"F{chunk}")
        output = MagicMock(chunk=chunk)
        return ((output, graph, MagicMock())[: 2 + bool(other)] if self.pairs else output), MagicMock()

    def backward(self, _input, output, _gradient, _type, _config, graph=None):
        # With pairs, a call without a graph is the loss's own backward pass.
        if graph or not self.pairs:
            is_delayed = self.delays and self.pairs
            self.seen.append(f"{'b' if is_delayed else 'B'}{(graph or output).chunk}")
            self.waiting += [f"W{graph.chunk}"] if is_delayed else []
        return MagicMock()

    def weight_store(self):
        def pop():
            self.seen += [self.waiting.popleft()] if self.waiting else []

        return MagicMock(
            start_decouple=lambda: setattr(self, "delays", True),
            end_decouple=lambda: setattr(self, "delays", False),
            pop=pop,
            pop_single=pop,
        )


def _ranks(pp, stage, vpp=None):
    ranks = MagicMock(chunk=0)
    ranks.get_pipeline_model_parallel_world_size.return_value = pp
    ranks.get_pipeline_model_parallel_rank.return_value = stage
    ranks.get_virtual_pipeline_model_parallel_world_size.return_value = vpp
    ranks.get_context_parallel_world_size.return_value = 1
    ranks.set_virtual_pipeline_model_parallel_rank = lambda chunk: setattr(ranks, "chunk", chunk)

    def is_end(own, chunk):
        return lambda ignore_virtual=False: (
            stage == own and (ignore_virtual or not vpp or ranks.chunk == chunk)
        )

    ranks.is_pipeline_first_stage, ranks.is_pipeline_last_stage = is_end(0, 0), is_end(pp - 1, (vpp or 1) - 1)
    return ranks


def _run(function, recorder, micro_batches):
    function(
        forward_step_func=MagicMock(),
        data_iterator=[None] * len(recorder.models),
        model=recorder.models,
        num_microbatches=micro_batches,
        seq_length=8,
        micro_batch_size=1,
    )
    return " ".join(recorder.seen)


def _config(pp):
    off = ("timers", "no_sync_func", "grad_sync_func", "param_sync_func", "pipeline_model_parallel_layout")
    off += ("num_microbatches_with_partial_activation_checkpoints", "finalize_model_grads_func")
    return MagicMock(
        **dict.fromkeys(off),
        **dict.fromkeys(("enable_mhc", "sequence_parallel", "batch_p2p_comm"), False),
        microbatch_group_size_per_vp_stage=pp,
    )


def of_dualpipev(mindspeed, pp, micro_batches, stage, pairs, detached):
    recorder = _Recorder(2, pairs)
    args = SimpleNamespace(moe_fb_overlap=pairs, dualpipev_dw_detach=detached, overlap_grad_reduce=False)
    names = loaded(
        mindspeed / _DUALPIPEV,
        parallel_state=_ranks(pp, stage),
        get_args=lambda: args,
        get_model_config=lambda _: _config(pp),
        set_shared_embedding_from_dual_chunk=MagicMock(),
        _communicate=lambda **_: (MagicMock(), MagicMock(), {}),
        WeightGradStore=recorder.weight_store(),
        **dict.fromkeys(("forward_step_with_model_graph", "forward_step_no_model_graph"), recorder.forward),
        **dict.fromkeys(("backward_step_with_model_graph", "backward_step"), recorder.backward),
    )
    return _run(names["forward_backward_pipelining_with_cutinhalf"], recorder, micro_batches)


def of_fb_overlap(mindspeed, pp, vpp, micro_batches, stage):
    recorder, sends, args = _Recorder(vpp, True), MagicMock(), MagicMock(enable_mhc=False)
    for name in ("send_forward_recv_forward", "send_backward_recv_backward"):
        getattr(sends, name).side_effect = lambda *_, overlap_p2p_comm=False, **__: (
            (MagicMock(), {}) if overlap_p2p_comm else MagicMock()
        )
    sends.send_forward_backward_recv_forward_backward.return_value = MagicMock(), MagicMock()
    names = loaded(
        mindspeed / _FB / ("vpp_schedules.py" if pp > 1 else "no_pipelining_schedules.py"),
        parallel_state=_ranks(pp, stage, vpp),
        p2p_communication=sends,
        P2PCommParams=lambda **sides: SimpleNamespace(**sides),
        torch=MagicMock(nn=SimpleNamespace(Module=MagicMock)),
        **dict.fromkeys(("get_args", "get_full_args"), lambda: args),
        get_model_config=lambda _: _config(pp),
        forward_step=recorder.forward,
        backward_step=recorder.backward,
    )
    name = "forward_backward_pipelining_with_interleaving" if pp > 1 else "forward_backward_no_pipelining"
    return _run(names[name], recorder, micro_batches)
