"""Checkpoints of sharded tensors, in the format of torch.distributed.checkpoint."""

from torch_xla import _unsupported
from torch_xla.experimental.distributed_checkpoint.manager import CheckpointManager
from torch_xla.experimental.distributed_checkpoint.planners import SPMDLoadPlanner, SPMDSavePlanner
from torch_xla.experimental.distributed_checkpoint.util import prime_optimizer

__all__ = ["CheckpointManager", "SPMDLoadPlanner", "SPMDSavePlanner", "prime_optimizer"]
__getattr__ = _unsupported.missing_names(__name__)
