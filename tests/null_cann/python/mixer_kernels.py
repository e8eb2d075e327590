"""Stands in for MindSpeed's Triton kernels of the delta rule, and for newer torch_npu's of sparse attention.

Each returns what the real one does. The sparse kernel is taken to keep its inputs and its results.
"""

import functools

import torch

_like = torch.empty_like


def input_guard(function):
    @functools.wraps(function)
    def guarded(*args):
        return function(*(each.contiguous() if torch.is_tensor(each) else each for each in args))

    return guarded


def autocast_custom_fwd(function):
    return function


autocast_custom_bwd = autocast_custom_fwd


def l2norm_fwd(x):
    return _like(x), x.new_empty(x.shape[:-1], dtype=torch.float32)


def l2norm_bwd(y, rstd, dy):
    return _like(y)


def chunk_local_cumsum(g, **_):
    return _like(g)


def chunk_scaled_dot_kkt_fwd(k, chunk_size, output_dtype, **_):
    return k.new_empty(*k.shape[:3], chunk_size, dtype=output_dtype)


def solve_tril(output_dtype, **inputs):
    return _like(inputs["A"], dtype=output_dtype)


def recompute_w_u_fwd(k, v, **_):
    return _like(k), _like(v)


def _states(k, v, chunk_size):
    batch, length, heads, width = k.shape
    return k.new_empty(batch, -(-length // chunk_size), heads, width, v.shape[-1])


def chunk_gated_delta_rule_fwd_h(k, u, chunk_size, **_):
    return _states(k, u, chunk_size), _like(u), None


def chunk_fwd_o(v, **_):
    return _like(v)


def chunk_bwd_dv_local(do, **_):
    return _like(do)


def chunk_gated_delta_rule_bwd_dhu(k, dv, chunk_size, **_):
    return _states(k, dv, chunk_size), None, _like(dv)


def chunk_bwd_dqkwg(q, k, w, g, **_):
    return tuple(map(_like, (q, k, w, g)))


def prepare_wy_repr_bwd(k, v, beta, g, **_):
    return tuple(map(_like, (k, v, beta, g)))


def npu_lightning_indexer(query, key, weights, sparse_count, **_):
    shape = (*query.shape[:2], 1, sparse_count)
    return query.new_zeros(shape, dtype=torch.int32), query.new_empty(shape)


def npu_sparse_lightning_indexer_grad_kl_loss(query, key, query_index, key_index, weights, *_, **__):
    return *map(_like, (query_index, key_index, weights)), query.new_zeros(1, dtype=torch.float32)


class _SparseAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, indices, *inputs):
        batch, length, heads, _ = inputs[0].shape
        statistics = [inputs[0].new_empty(batch, 1, length, heads, dtype=torch.float32) for _ in range(2)]
        output = inputs[0].new_empty(inputs[0].shape)
        ctx.save_for_backward(*inputs, indices, output, *statistics)
        return output, *statistics

    @staticmethod
    def backward(ctx, *_):
        return None, *map(_like, ctx.saved_tensors[:5])


def npu_sparse_flash_attention(query, key, value, sparse_indices, query_rope, key_rope, **_):
    return _SparseAttention.apply(sparse_indices, query, key, value, query_rope, key_rope)
