"""The order of work within a layer of experts, from the frameworks' own functions with recording stand-ins.

A record is a list of `Step`. Computation runs in order on one stream, and traffic in order on another.
"""

from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import MagicMock

from tests.schedules.recorded import loaded

_MOE = "core/transformer/moe/moe_feature"


class Step(NamedTuple):
    name: str
    """With F, B or W: the forward pass, the inputs' gradients, or the weights'."""
    is_traffic: bool
    after: tuple[int, ...]
    """The earlier steps that it waits for, beside the last one on its stream."""


def played_s(steps, seconds):
    ends, free = [], {False: 0, True: 0}
    for name, is_traffic, after in steps:
        free[is_traffic] = max([free[is_traffic], *(ends[n] for n in after)]) + seconds[name]
        ends.append(free[is_traffic])
    return max(ends)


def beside_traffic(steps):
    """Each piece of traffic, with the computation between its start and the first wait for it."""
    found = []
    for place, step in enumerate(steps):
        if step.is_traffic:
            end = next(n for n, later in enumerate(steps) if place in later.after and not later.is_traffic)
            found.append((step.name, [each.name for each in steps[place:end] if not each.is_traffic]))
    return found


def of_megatrons_pairs(layers, delayed):
    """Each piece waits for the piece before it in its own pass. Delayed weight gradients are in no pass."""
    from megatron.core.models.common.model_chunk_schedule_plan import TransformerLayerSchedulePlan

    steps, latest, layer = [], {}, MagicMock()
    layer.config.ep_overlap_early_attn_memory_release = False

    def piece(name, letter):
        def run(*_):
            if letter != "W" or delayed:
                steps.append(
                    Step(f"{name} {letter}", name in ("dispatch", "combine"), latest.get(letter, ()))
                )
                latest[letter] = (len(steps) - 1,)
            if letter == "B" and not delayed and name in ("attention", "experts"):
                steps.append(Step(f"{name} W", False, ()))
                latest[letter] = (len(steps) - 1,)

        return run

    names = {"attn": "attention", "moe_dispatch": "dispatch", "mlp": "experts", "moe_combine": "combine"}
    for node, name in names.items():
        passes = {"forward": piece(name, "F"), "backward": piece(name, "B"), "backward_dw": piece(name, "W")}
        setattr(layer, node, SimpleNamespace(**passes))
    for _ in range(layers):
        TransformerLayerSchedulePlan.run(layer, layer)
    return steps


class _Host:
    """As MindSpeed launches work: traffic follows all computation so far, and is waited for by a handle."""

    def __init__(self):
        self.steps, self._awaited = [], []

    def compute(self, name):
        self.steps.append(Step(name, False, tuple(self._awaited)))
        self._awaited = []

    def start(self, name):
        computed = [n for n, step in enumerate(self.steps) if not step.is_traffic]
        place = len(self.steps)
        self.steps.append(Step(name, True, tuple(computed[-1:])))
        return SimpleNamespace(wait=lambda: self._awaited.append(place))

    def does(self, name, result):
        return lambda *_, **__: self.compute(name) or result

    def collective(self, kind):
        """Mocks are named after what they come from. Only the tokens and their gradients are recorded."""

        def start(payload, *_, **__):
            is_of_routing = "routing" in repr(payload)
            return payload, payload.sent, MagicMock() if is_of_routing else self.start(kind)

        return start


def _forward_func(function, inputs):
    inputs = inputs if isinstance(inputs, tuple) else (inputs,)
    return function(*inputs), *inputs


def _mocks(*names):
    return tuple(MagicMock(name=name) for name in names)


def of_mindspeeds_pairs(mindspeed, layers):
    host, layer, graph, waiting = _Host(), MagicMock(), MagicMock(), []
    layer.mlp.shared_experts, dispatcher, graph.layer = None, layer.mlp.token_dispatcher, layer
    layer.mlp.experts.side_effect = host.does("experts F", (_mocks(*"abcd"), None))
    dispatcher.num_local_experts = 1
    for name, outputs in (("token_permute1", 3), ("token_permute2", 2), ("token_unpermute2", 2)):
        getattr(dispatcher, name).return_value = _mocks(*"abc"[:outputs])

    def sends(name):
        return lambda *_, **__: (MagicMock(), host.start(name))

    def sends_with_routing(name):
        return lambda *_, **__: (sends(name)(), _mocks("weights", "handle"))

    dispatcher.async_dispatch_comm = sends_with_routing("dispatch F")
    dispatcher.backward_async_dispatch_comm = sends_with_routing("dispatch B")
    dispatcher.async_combine_comm, dispatcher.backward_async_combine_comm = map(
        sends, ("combine F", "combine B")
    )

    def backward(own, *_, **__):
        if name := {id(graph.attn_graph): "attention", id(graph.grouped_mlp_graph): "experts"}.get(id(own)):
            host.compute(f"{name} B")
            waiting.append(f"{name} W")

    def pop(**_):
        while waiting:
            host.compute(waiting.pop(0))

    graph.recompute_needed_tensors = [None] * 4
    run = loaded(
        mindspeed / _MOE / "fb_overlap/overlap_funcs/fwdbwd.py",
        get_full_args=lambda: SimpleNamespace(moe_zero_memory="disable"),
        parallel_state=SimpleNamespace(get_tensor_model_parallel_world_size=lambda: 1),
        attention_forward=host.does("attention F", MagicMock()),
        router_forward=lambda *_: _mocks("weights", "map"),
        run_graph_backward=backward,
        WeightGradStore=MagicMock(pop=pop),
        is_p2p_comm_needed=lambda _: False,
    )["transformer_layer_forward_moe_backward_moe_overlaping"]
    handle = None
    for _ in range(layers):
        handle = run(layer, MagicMock(), None, MagicMock(), graph, handle, graph)[3][1]
    return host.steps


class _Context(SimpleNamespace):
    def save_for_backward(self, *tensors):
        self.saved_tensors = tensors


def _layer_with_overlap(mindspeed, host, kind, layer_class, experts_class, dispatcher_class):
    """The layer's and the routed experts' functions and the dispatcher, joined as MindSpeed joins them."""
    shelf, config = {}, MagicMock(moe_zero_memory="disable", gemm_gradient_accumulation_fusion=False)
    config.tensor_model_parallel_size, config.expert_model_parallel_size = 1, 2
    weights = dict(zip(("fc1", "fc2"), _mocks("first", "second"), strict=True))

    def product(letter):
        def run(context, *_):
            host.compute(f"{next(names) if letter == 'F' else context.name} {letter}")
            context.name = getattr(context, "name", host.steps[-1].name[:3])
            return _mocks("tokens")

        return run

    names = iter(weights)
    products = SimpleNamespace(op_forward=product("F"), op_dx=product("B"), op_dw=product("W"))
    ranks = MagicMock()
    ranks.get_tensor_model_parallel_world_size = ranks.get_expert_tensor_parallel_world_size = lambda: 1
    stand_ins = {
        **{f"async_{name}": host.collective(name) for name in ("all_gather", "reduce_scatter", "all_to_all")},
        "async_alltoall_with_backward": lambda _, tokens, *__: host.collective("all_to_all")(tokens)[1:],
        "forward_func": _forward_func,
        "parallel_state": ranks,
        "torch": MagicMock(Tensor=bytes),
        "get_full_args": SimpleNamespace,
        "get_gmm_op_cls": lambda: products,
        "GmmContext": SimpleNamespace,
        "permute": lambda *_, **__: _mocks("tokens", "routing weights", "routing order"),
        "backward_func": lambda graph, gradient: graph.backward(gradient),
        **dict.fromkeys(("should_recompute_activation", "only_recompute_activation"), lambda *_: False),
    }
    for put, take in (
        ("set_gemm_backward_need_tensors", "get_gemm_backward_need_tensors"),
        ("set_all2all_experts_output", "get_all2all_experts_output"),
        ("set_rs_global_hidden_states_grad_with_handle", "get_rs_global_hidden_states_grad_with_handle"),
    ):
        stand_ins[put] = lambda value, key=put: shelf.update({key: value})
        stand_ins[take] = lambda key=put: shelf[key]

    def own(file, name):
        return loaded(mindspeed / _MOE / "overlap" / f"{file}.py", **stand_ins)[name]

    routed, context = own(f"grouped_mlp_with_comp_and_comm_overlap_{kind}", experts_class), _Context()

    def experts(tokens, counts, routing_weights, *layer_context):
        others = (*[routing_weights] * len(layer_context), counts, 1, config)
        arguments = (*weights.values(), MagicMock(), *others)
        output, bias = routed.forward(context, tokens, *weights.values(), arguments, *layer_context)
        output.backward = lambda gradient: routed.backward(context, gradient)
        return output, bias

    class Dispatcher(own("token_dispatcher", dispatcher_class)):
        def __init__(self):
            self.config, self.tp_size, self.num_local_experts = config, 1, 1

        def __getattr__(self, name):
            return getattr(others, name)

    others, layer = MagicMock(), MagicMock(experts=experts, config=config)
    layer.token_dispatcher = Dispatcher()
    layer.router.return_value = _mocks("routing weights", "routing map")
    return own(f"moe_layer_overlap_{kind}", layer_class), layer


def _both_passes(host, function, layer):
    context = _Context()
    function.forward(context, MagicMock(name="tokens"), layer.config, layer)
    host.compute("next")
    forward, host.steps = host.steps, []
    function.backward(context, MagicMock(name="tokens"))
    host.compute("next")
    return forward, host.steps


def of_allgather_overlap(mindspeed):
    """The forward and the backward pass."""
    host = _Host()
    classes = "MoELayerOverlapAllGather", "GroupedMlpWithCompAndCommOverlapAllGather"
    function, layer = _layer_with_overlap(
        mindspeed, host, "allgather", *classes, "MoEAllGatherOverLapDispatcher"
    )
    layer.shared_experts = host.does("shared F", MagicMock(backward=host.does("shared B", None)))
    # It only weighs and sums the experts' outputs.
    layer.token_dispatcher.token_unpermutation = lambda output, bias, _: (output, bias)
    return _both_passes(host, function, layer)


def of_alltoall_overlap(mindspeed):
    """The forward and the backward pass. The latter lacks its start, which MindSpeed leaves to autograd."""
    host = _Host()
    classes = "MoELayerOverlapAllToAll", "GroupedMlpWithCompAndCommOverlapAll2All"
    function, layer = _layer_with_overlap(
        mindspeed, host, "all2all", *classes, "MoEAlltoAllOverLapDispatcher"
    )
    dispatcher, (weights, routes) = layer.token_dispatcher, layer.router.return_value
    weights.detach.return_value = weights
    weights.dim = routes.dim = lambda: 2
    routes.dtype = MagicMock(__eq__=lambda *_: True)
    dispatcher.preprocess = dispatcher.pre_forward_comm = dispatcher.post_forward_comm = MagicMock()
    dispatcher.linear_fc1_forward_and_act = host.does("shared fc1 F", MagicMock())
    dispatcher.linear_fc2_forward = host.does("shared fc2 F", None)
    return _both_passes(host, function, layer)
