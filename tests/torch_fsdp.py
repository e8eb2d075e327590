"""A plain PyTorch GPT under PyTorch's own FSDP, as one rank of a fake process group on the CPU."""

import gc

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

POLICIES = {
    "PURE": MixedPrecision(torch.bfloat16, torch.bfloat16),
    "DEFAULT": MixedPrecision(torch.bfloat16, torch.float32),
}


class Layer(nn.Module):
    def __init__(self, model, recompute):
        super().__init__()
        width, self.heads, self.recompute = model.hidden_size, model.num_attention_heads, recompute
        self.norm, self.qkv, self.out = (
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )
        inner = model.ffn_hidden_size
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width)
        )

    def body(self, x):
        parts = (
            each.unflatten(2, (self.heads, -1)).transpose(1, 2) for each in self.qkv(self.norm(x)).chunk(3, 2)
        )
        x = x + self.out(F.scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)

    def forward(self, x):
        return checkpoint(self.body, x, use_reentrant=False) if self.recompute else self.body(x)


class Gpt(nn.Module):
    def __init__(self, model, recompute):
        super().__init__()
        width, vocab = model.hidden_size, model.vocab_size
        self.words, self.places = nn.Embedding(vocab, width), nn.Embedding(model.learned_positions, width)
        self.layers = nn.Sequential(*(Layer(model, recompute) for _ in range(model.num_layers)))
        self.norm, self.output = nn.LayerNorm(width), nn.Linear(width, vocab, bias=False)
        if model.tied_embeddings:
            self.output.weight = self.words.weight

    def forward(self, tokens):
        x = self.norm(self.layers(self.words(tokens) + self.places.weight))
        return F.cross_entropy(self.output(x).flatten(0, 1).float(), tokens.flatten())


def _fsdp1(model, strategy, policy):
    model = FullyShardedDataParallel(
        model,
        sharding_strategy=ShardingStrategy[strategy],
        auto_wrap_policy=ModuleWrapPolicy({Layer}),
        mixed_precision=POLICIES[policy],
        device_id=torch.device("cpu"),
        use_orig_params=True,
    )
    return model, torch.optim.AdamW(model.parameters(), fused=True).step


def _fsdp2(model, ranks, strategy):
    """With Megatron's units, and its bf16 weights beside an fp32 copy."""
    mesh, model = init_device_mesh("cpu", (ranks,)), model.bfloat16()
    for unit in (model.words, *model.layers, model.output, model):
        fully_shard(unit, mesh=mesh, reshard_after_forward=strategy == "torch2" and unit is not model)
    main = torch.zeros(sum(each.to_local().numel() for each in model.parameters()))
    optimizer = torch.optim.AdamW([main], fused=True)

    def update():
        model.zero_grad()
        main.grad = torch.zeros_like(main)
        optimizer.step()
        optimizer.zero_grad()

    return model, update


def peak_bytes(work, layout, strategy, policy):
    """Of the second step, by the allocator. FSDP resizes storages, which only the profiler sees."""
    tokens = torch.zeros(layout.micro_batch_size, work.seq_length, dtype=torch.long)
    # What an earlier model frees would count against this one.
    gc.collect()
    # oneDNN's bf16 products take an fp32 scratch copy of their output, which an accelerator's do not.
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        torch.profiler.profile(profile_memory=True) as profile,
    ):
        model = Gpt(work.model, layout.recompute == "full")
        model, update = (
            _fsdp2(model, layout.dp, strategy) if "torch2" in strategy else _fsdp1(model, strategy, policy)
        )
        for _ in range(2):
            with torch.profiler.record_function("step"):
                for _ in range(work.global_batch_size // (layout.dp * layout.micro_batch_size)):
                    model(tokens).backward()
                update()
                model.zero_grad()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    live = peak = 0
    for event in events:
        live += event.nbytes() if event.name() == "[memory]" else 0
        peak = live if event.name() == "step" else max(peak, live)
    return peak
