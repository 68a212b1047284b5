"""One process has all the shards, so tensors are saved whole, and load under any sharding."""

from typing import Any

from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, DefaultSavePlanner

from quickmatch import _C


class SPMDSavePlanner(DefaultSavePlanner):
    pass


class SPMDLoadPlanner(DefaultLoadPlanner):
    def commit_tensor(self, read_item: Any, tensor: Tensor) -> None:
        _C.sync()  # each tensor goes to its shards before the next is read
