"""Hybrid context parallelism, 2D tensor parallelism, and chunks with their own layers and recompute."""

_LLAMA = (
    "--hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 --num-query-groups 8 "
    "--vocab-size 31999 --seq-length 8192"
)
_SP = {"sequence_parallel": True, "zero_stage": 1}
_RING = {"cp": 4, "cp_method": "ring", "zero_stage": 1}
_CHUNKS = {"tp": 2, **_SP, "pp": 2, "vpp": 2, "micro_batch_size": 2}

MODELS = {
    "rings": (
        f"{_LLAMA} --num-layers 4",
        [
            {"tp": 2, **_SP, **_RING, "ulysses_degree_in_cp": 2, "micro_batch_size": 4},
            {**_RING, "cp": 8, "ulysses_degree_in_cp": 4, "micro_batch_size": 4},
            {"tp": 2, **_SP, **_RING, "cp_window_size": 2, "micro_batch_size": 4},
        ],
    ),
    "2d": (
        f"{_LLAMA} --num-layers 4 --tp-2d --tp-x 2 --tp-y 2",
        [
            {"tp": 4, "zero_stage": 1, "micro_batch_size": 2},
            {"tp": 4, "cp": 2, "cp_method": "ulysses", "zero_stage": 1, "micro_batch_size": 8},
        ],
    ),
    "chunks": (
        f"{_LLAMA} --num-layers 8",
        [
            {**_CHUNKS, "recompute": "full", "recomputed_layers": (1, 1, 0, 0)},
            {**_CHUNKS, "language_layers": (3, 2, 1, 2)},
            {**_CHUNKS, "vpp": 1, "recompute": "full", "recomputed_layers": (1, 3)},
        ],
    ),
    "repeated keys and values": (
        f"{_LLAMA} --num-layers 4 --num-query-groups 2",
        [{**_RING, "cp_method": "ulysses", "micro_batch_size": 4}],
    ),
    "2d, 4 x 2": (f"{_LLAMA} --num-layers 4 --tp-2d --tp-x 4 --tp-y 2", [{"tp": 8, "micro_batch_size": 8}]),
}
