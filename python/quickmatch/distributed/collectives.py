"""Collectives that return a new tensor. Each is a node of the graph, and is differentiable.

The gradients are those of the sum of all ranks' losses, so `backward` issues collectives too.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from quickmatch.distributed.group import Group

Map = Callable[[Tensor], Tensor]


class _Linear(torch.autograd.Function):
    """A linear map of all ranks' tensors, given with its adjoint."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, apply: Map, adjoint: Map) -> Tensor:
        context.maps = adjoint, apply
        return apply(tensor).detach()  # autograd forbids writing to a view that is made here

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Linear.apply(gradient, *context.maps), None, None


def _dim(tensor: Tensor, dim: int) -> int:
    if not -tensor.dim() <= dim < tensor.dim():
        raise IndexError(f"a tensor of shape {list(tensor.shape)} has no dimension {dim}")
    return dim % tensor.dim()


def _split(tensor: Tensor, dim: int, group: Group) -> Tensor:
    """Splits `dim` into one part for each rank, and stacks the parts along a new dimension 0."""
    dim = _dim(tensor, dim)
    if tensor.size(dim) % group.size:
        raise ValueError(
            f"dimension {dim} of a tensor of shape {list(tensor.shape)} "
            f"does not divide among {group.size} ranks"
        )
    return tensor.unflatten(dim, (group.size, tensor.size(dim) // group.size)).movedim(dim, 0)


def _joined(parts: Tensor, dim: int) -> Tensor:
    return parts.movedim(0, dim).flatten(dim, dim + 1).contiguous()


def _gather(tensor: Tensor, dim: int, group: Group) -> Tensor:
    dim = _dim(tensor, dim)
    flat = group.all_gather(tensor, [tensor.numel()] * group.size, str(list(tensor.shape)))
    return _joined(flat.view(group.size, *tensor.shape), dim)


def _scatter(tensor: Tensor, op: str, dim: int, group: Group) -> Tensor:
    parts = _split(tensor, dim, group)
    counts = [parts.numel() // group.size] * group.size
    flat = group.reduce_scatter(parts, op, counts, f"{list(tensor.shape)} along {dim}")
    return flat.view(parts.shape[1:]).to(tensor.dtype)


def _transpose(tensor: Tensor, split_dim: int, concat_dim: int, group: Group) -> Tensor:
    parts, concat_dim = _split(tensor, split_dim, group), _dim(tensor, concat_dim)
    counts = [parts.numel() // group.size] * group.size
    flat = group.all_to_all(parts, counts, counts, f"{list(tensor.shape)} along {split_dim}")
    return _joined(flat.view(parts.shape), concat_dim)


def _permute(tensor: Tensor, pairs: list[tuple[int, int]], group: Group) -> Tensor:
    own = group.ranks[group.index]
    sends = [tensor.numel() * ((own, other) in pairs) for other in group.ranks]
    receives = [tensor.numel() * ((other, own) in pairs) for other in group.ranks]
    flat = group.all_to_all(tensor, sends, receives, str(list(tensor.shape)), "permute")
    return flat.view(tensor.shape) if any(receives) else torch.zeros_like(tensor)


def _needs_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _reduce_locally(parts: Tensor, op: str) -> Tensor:
    """Reduces all ranks' gathered operands here, so that autograd can differentiate the result."""
    if op == "mul":
        return functools.reduce(
            torch.mul, parts.unbind()
        )  # the gradient of `prod` breaks the graph
    return parts.amin(0) if op == "min" else parts.amax(0)


def all_reduce(tensor: Tensor, op: str = "sum", group: Group | None = None) -> Tensor:
    """Combines all ranks' tensors. `op` is sum, mul, min, max, and, or or xor."""
    ranks = group or Group()
    if op in ("mul", "min", "max") and _needs_gradient(tensor):
        return _reduce_locally(all_gather(tensor[None], 0, ranks), op)

    def reduce(value: Tensor) -> Tensor:
        return ranks.all_reduce(value, op)

    return _Linear.apply(tensor, reduce, reduce)


def all_gather(tensor: Tensor, dim: int = 0, group: Group | None = None) -> Tensor:
    """Concatenates all ranks' tensors along `dim`. 0-dim tensors give a vector."""
    ranks = group or Group()
    return _Linear.apply(
        torch.atleast_1d(tensor),
        lambda value: _gather(value, dim, ranks),
        lambda gradient: _scatter(gradient, "sum", dim, ranks),
    )


def reduce_scatter(
    tensor: Tensor, op: str = "sum", dim: int = 0, group: Group | None = None
) -> Tensor:
    """Combines all ranks' tensors, and keeps this rank's equal share of `dim`."""
    ranks = group or Group()
    if op in ("mul", "min", "max") and _needs_gradient(tensor):
        return _reduce_locally(all_to_all(_split(tensor, dim, ranks), 0, 0, ranks), op)
    return _Linear.apply(
        tensor,
        lambda value: _scatter(value, op, dim, ranks),
        lambda gradient: _gather(gradient, dim, ranks),
    )


def all_to_all(
    tensor: Tensor, split_dim: int = 0, concat_dim: int = 0, group: Group | None = None
) -> Tensor:
    """Sends each rank its equal share of `split_dim`, and concatenates the shares that arrive."""
    ranks = group or Group()
    return _Linear.apply(
        tensor,
        lambda value: _transpose(value, split_dim, concat_dim, ranks),
        lambda gradient: _transpose(gradient, concat_dim, split_dim, ranks),
    )


def permute(tensor: Tensor, pairs: Iterable[Iterable[int]], group: Group | None = None) -> Tensor:
    """Sends along each (source, target) pair of ranks. A rank that is no target gets zeros."""
    ranks = group or Group()
    forth = [(source, target) for source, target in pairs]
    back = [(target, source) for source, target in forth]
    for ends in (forth, back):
        if len({ranks.index_of(end) for end, _ in ends}) != len(ends):
            raise ValueError(f"a rank may send once and receive once, but the pairs are {forth}")
    return _Linear.apply(
        tensor,
        lambda value: _permute(value, forth, ranks),
        lambda gradient: _permute(gradient, back, ranks),
    )


def broadcast(tensor: Tensor, root: int = 0, group: Group | None = None) -> Tensor:
    """Returns the tensor of the rank `root`, on every rank."""
    ranks = group or Group()

    def adjoint(gradient: Tensor) -> Tensor:
        total = ranks.all_reduce(gradient, "sum")
        return total if ranks.index == ranks.index_of(root) else torch.zeros_like(total)

    return _Linear.apply(tensor, lambda value: ranks.broadcast(value, root), adjoint)


def all_gather_bytes(payload: bytes, group: Group | None = None) -> list[bytes]:
    """Returns every rank's payload. This runs the pending operations, and waits for all ranks."""
    ranks = group or Group()
    if ranks.size == 1:
        return [bytes(payload)]
    length = torch.tensor([len(payload)], device="cpu")
    lengths = ranks.all_gather(length, [1] * ranks.size, "a barrier").tolist()
    joined = bytearray(sum(lengths))
    if joined:
        own = torch.frombuffer(bytearray(payload) + b"\0", dtype=torch.uint8)[:-1]
        gathered = ranks.all_gather(own, lengths, "a barrier's payload")
        torch.frombuffer(joined, dtype=torch.uint8).copy_(gathered)
    payloads, start = [], 0
    for count in lengths:
        payloads.append(bytes(joined[start : start + count]))
        start += count
    return payloads


def barrier(group: Group | None = None) -> None:
    """Runs the pending operations, and waits for all ranks."""
    all_gather_bytes(b"", group)
