"""Gradients that are summed over the microbatches of one step."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from quickmatch import _C
from torch_xla import _unsupported

__getattr__ = _unsupported.missing_names(__name__)


def gradient_accumulation(
    train_step: Callable[..., Any],
    iterable_tensors: Sequence[torch.Tensor],
    model: torch.nn.Module,
    *carried_tensors: torch.Tensor,
) -> Any:
    """Adds the mean loss's gradients to the model's, and returns that loss and the carried tensors.

    The graph is cut between microbatches, which then share one executable and their memory.
    """
    lengths = {len(each) for each in iterable_tensors}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(
            f"iterable_tensors needs tensors of one length that is not 0, but has {sorted(lengths)}"
        )
    losses, carried = [], list(carried_tensors)
    for batch in zip(*iterable_tensors, strict=True):
        _C.add_optimization_barrier()
        result = train_step(*batch, *carried)
        loss, *rest = [result] if isinstance(result, torch.Tensor) else result
        (loss / min(lengths)).backward()
        losses.append(loss.detach())
        carried = [each.detach() for each in rest]
    _C.add_optimization_barrier()
    mean = torch.stack(losses).mean()
    return (mean, *carried) if carried else mean
