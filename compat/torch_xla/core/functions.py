"""Differentiable collectives, with PyTorch/XLA's gradients.

Those gradients assume that all ranks compute the same loss, so `backward` exchanges nothing.
`quickmatch.distributed` has the gradients of the sum of the ranks' losses.
"""

from typing import Any

import torch
from torch import Tensor

from quickmatch import distributed
from quickmatch.distributed import SyncBatchNorm
from torch_xla.core import _replicas

__all__ = ["SyncBatchNorm", "all_gather", "all_reduce"]


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: Tensor, op: str, group: distributed.Group) -> Tensor:
        result = distributed.all_reduce(own, op, group)
        context.op = op
        if op != "sum":
            context.save_for_backward(own, result)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if context.op == "sum":
            return gradient, None, None
        own, result = context.saved_tensors
        slope = torch.where(own == 0, 0, result / own) if context.op == "mul" else own == result
        return gradient * slope, None, None


def all_reduce(
    reduce_type: str, value: Tensor, scale: float = 1.0, groups: _replicas.Groups = None
) -> Tensor:
    reduced = _AllReduce.apply(value, reduce_type, _replicas.own_group(groups))
    return distributed.buckets.scaled(reduced, scale)


def all_gather(value: Tensor, dim: int = 0) -> Tensor:
    own = torch.atleast_1d(value)
    start = distributed.rank() * own.size(dim)
    gathered = distributed.all_gather(own.detach(), dim)
    return gathered.slice_scatter(own, dim, start, start + own.size(dim))
