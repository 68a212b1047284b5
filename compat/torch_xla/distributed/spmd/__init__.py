"""SPMD in one process. On a plugin with several devices, XLA's compiler partitions each graph.

On the CPU backend one device has all the cores, so shardings are only remembered.
"""

from torch_xla import _unsupported
from torch_xla.distributed.spmd.api import xla_distribute_module, xla_distribute_tensor
from torch_xla.distributed.spmd.mesh import (
    HybridMesh,
    Mesh,
    get_1d_mesh,
    get_global_mesh,
    set_global_mesh,
)
from torch_xla.distributed.spmd.xla_sharded_tensor import ShardingType, XLAShard, XLAShardedTensor
from torch_xla.distributed.spmd.xla_sharding import (
    ShardingSpec,
    apply_backward_optimization_barrier,
    clear_sharding,
    mark_sharding,
    mark_sharding_with_gradients,
    shard_as,
    wrap_if_sharded,
)

__all__ = [
    "HybridMesh",
    "Mesh",
    "ShardingSpec",
    "ShardingType",
    "XLAShard",
    "XLAShardedTensor",
    "apply_backward_optimization_barrier",
    "clear_sharding",
    "get_1d_mesh",
    "get_global_mesh",
    "mark_sharding",
    "mark_sharding_with_gradients",
    "set_global_mesh",
    "shard_as",
    "wrap_if_sharded",
    "xla_distribute_module",
    "xla_distribute_tensor",
]
__getattr__ = _unsupported.missing_names(__name__)
