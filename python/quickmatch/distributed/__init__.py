"""Distributed training: one process (a rank) for each device, with collectives over Gloo.

Everything here also works in a single process. Importing it opens no connection.
"""

from quickmatch.distributed.batch_norm import SyncBatchNorm
from quickmatch.distributed.buckets import all_reduce_, average_gradients, broadcast_
from quickmatch.distributed.checkpoint import (
    consolidate_checkpoint,
    load_checkpoint,
    save_checkpoint,
)
from quickmatch.distributed.collectives import (
    all_gather,
    all_gather_bytes,
    all_reduce,
    all_to_all,
    barrier,
    broadcast,
    permute,
    reduce_scatter,
)
from quickmatch.distributed.group import Group
from quickmatch.distributed.job import host_index, local_rank, local_world_size, rank, world_size
from quickmatch.distributed.launcher import launch
from quickmatch.distributed.zero import ZeroOptimizer
from quickmatch.distributed.zero_state import consolidate

__all__ = [
    "Group",
    "SyncBatchNorm",
    "ZeroOptimizer",
    "all_gather",
    "all_gather_bytes",
    "all_reduce",
    "all_reduce_",
    "all_to_all",
    "average_gradients",
    "barrier",
    "broadcast",
    "broadcast_",
    "consolidate",
    "consolidate_checkpoint",
    "host_index",
    "launch",
    "load_checkpoint",
    "local_rank",
    "local_world_size",
    "permute",
    "rank",
    "reduce_scatter",
    "save_checkpoint",
    "world_size",
]
