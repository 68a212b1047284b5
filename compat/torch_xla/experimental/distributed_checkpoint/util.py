"""Gives an optimizer the state that a checkpoint can be loaded into."""

import torch

from quickmatch import _C
from torch_xla.distributed import spmd


@torch.no_grad()
def prime_optimizer(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Takes a step with zero gradients, and leaves the parameters and gradients as they were."""
    groups = optimizer.param_groups
    parameters = [each for group in groups for each in group["params"] if each.requires_grad]
    before = [(each.clone(), each.grad) for each in parameters]
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    for parameter, (value, gradient) in zip(parameters, before, strict=True):
        parameter.copy_(value).grad = gradient
    _C.sync()
    for parameter in parameters:
        for state in optimizer.state[parameter].values():
            if (
                isinstance(state, torch.Tensor)
                and state.device.type == "xla"
                and state.shape == parameter.shape
            ):
                spmd.shard_as(parameter, state)
    return optimizer
