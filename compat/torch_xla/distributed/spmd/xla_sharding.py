"""Annotations that say how tensors are sharded."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_structure

from quickmatch import _C
from torch_xla import _unsupported
from torch_xla.distributed.spmd.mesh import HybridMesh as HybridMesh
from torch_xla.distributed.spmd.mesh import Mesh, PartitionSpec, require_mesh
from torch_xla.distributed.spmd.mesh import get_global_mesh as get_global_mesh
from torch_xla.distributed.spmd.xla_sharded_tensor import set_sharding, sharding_of

__getattr__ = _unsupported.missing_names(__name__)


def mark_sharding(t: Tensor, mesh: Mesh, partition_spec: PartitionSpec, **hints: Any) -> Tensor:
    """Shards the tensor in place, and returns it. It keeps the sharding when it is updated."""
    if len(partition_spec) != t.dim():
        raise ValueError(f"{partition_spec} needs an entry for each of {t.dim()} dimensions")
    if not torch.compiler.is_compiling():  # there the partitioner decides
        set_sharding(t, require_mesh(mesh).sharding(partition_spec))
    return t


class MarkShardingFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> Tensor:
        context.layout = mesh, partition_spec
        return mark_sharding(tensor.clone(), *context.layout)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return mark_sharding(gradient.clone(), *context.layout), None, None


def mark_sharding_with_gradients(t: Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> Tensor:
    """Returns a sharded copy, whose gradient is sharded alike."""
    return MarkShardingFunction.apply(t, mesh, partition_spec)


def clear_sharding(t: Tensor) -> Tensor:
    set_sharding(t, None)
    return t


def wrap_if_sharded(x: Any) -> Any:
    """A sharded tensor already has the members of XLAShardedTensor."""
    return x


def shard_as(a: Any, b: Any) -> tuple[Any, Any]:
    """In each pair of leaves, the one that has a sharding gives it to the other, `a`'s first."""
    if tree_structure(a) != tree_structure(b):
        raise ValueError("a and b must have the same structure")
    for first, second in zip(tree_leaves(a), tree_leaves(b), strict=True):
        if first is not None and (sharding := sharding_of(first) or sharding_of(second)):
            set_sharding(first, sharding)
            set_sharding(second, sharding)
    return a, b


def apply_backward_optimization_barrier(m: torch.nn.Module) -> None:
    """Keeps the module's backward pass from being fused with those of the modules before it."""
    m.register_full_backward_hook(lambda *_: _C.add_optimization_barrier())


@dataclasses.dataclass
class ShardingSpec:
    """One process loads the whole batch, so `minibatch` has no effect."""

    mesh: Mesh
    partition_spec: PartitionSpec
    minibatch: bool = False

    def __post_init__(self) -> None:
        require_mesh(self.mesh).sharding(self.partition_spec)

    def can_apply(self, t: Tensor) -> bool:
        return t.dim() == len(self.partition_spec)

    def apply(self, t: Tensor) -> None:
        mark_sharding(t, self.mesh, self.partition_spec)
