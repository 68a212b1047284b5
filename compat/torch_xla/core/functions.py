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

__all__ = ["SyncBatchNorm", "all_gather", "all_reduce", "distributed_mm"]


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


def distributed_mm(w: Tensor, x: Tensor, split: int = 1) -> Tensor:
    """`W @ x`, where each rank has its own `x`, and `w` is its share of the columns of `W`.

    The columns of `x` are taken in `split` parts, which bounds the memory for gathering them.
    """
    rank, size, width = distributed.rank(), distributed.world_size(), w.size(1)
    if x.size(0) != size * width or x.size(1) % split:
        raise ValueError(f"x needs {size * width} rows, and columns that divide into {split}")
    results = []
    for part in x.chunk(split, 1):
        rows = all_gather(part, 1).narrow(0, rank * width, width)
        results.append(all_reduce("sum", w @ rows).chunk(size, 1)[rank])
    return torch.cat(results, 1)
