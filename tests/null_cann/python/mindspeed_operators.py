"""Stands in for MindSpeed's compiled operators. Each allocates and keeps what the real one does."""

import gc

import torch


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, cos, sin):
        ctx.save_for_backward(cos, sin)
        return torch.ops.npu.npu_rotary_mul(x, cos, sin)

    @staticmethod
    def backward(ctx, grad):
        return torch.ops.npu.npu_rotary_mul(grad, *ctx.saved_tensors), None, None


def npu_rotary_position_embedding(x, cos, sin, mode=0):
    return _Rotate.apply(x, cos, sin)


def npu_matmul_add_fp32(grad_output, x, main_grad):
    """In place."""


def npu_groupmatmul_add_fp32(x, grad_output, group_list, main_grad):
    """In place."""


def npu_apply_fused_adamw_v2(*tensors_and_settings):
    """In place."""


def npu_gmm(xs, weights, biases, group_list, group_type, group_list_type):
    # Type 2 splits the inner dimension, and so gives each group's weight gradient.
    groups = (len(group_list),) if group_type == 2 else ()
    return [xs[0].new_empty(*groups, len(xs[0]), weights[0].shape[-1])]


def npu_gmm_backward(grads, xs, weights, group_list, group_list_type):
    return [torch.empty_like(xs[0])], [weights[0].new_empty(weights[0].shape)], []


def npu_gmm_backward_fusion(grads, weights, group_list, group_list_type):
    return [grads[0].new_empty(len(grads[0]), weights[0].shape[-2])], [], []


def npu_ring_attention_update(output, softmax_max, softmax_sum, *_):
    return tuple(map(torch.empty_like, (output, softmax_max, softmax_sum)))


def reuse_data_ptr(target, source, offset):
    """The real one swaps the pointer under a storage. Here each tensor that views it is moved."""
    old, views = target.untyped_storage(), [target]
    if torch._C._storage_Use_Count(old._cdata) > 2:
        tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
        views = [each for each in tensors if each.untyped_storage() is old and each.dtype == target.dtype]
    new = source.detach().view(-1).view(target.dtype)[offset:]
    for view in views:
        view.data = new.as_strided(view.shape, view.stride(), new.storage_offset() + view.storage_offset())
