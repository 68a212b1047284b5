"""Loops whose conditions are computed on the device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from quickmatch import _loops
from torch_xla import _unsupported

__getattr__ = _unsupported.missing_names(__name__)


def while_loop(
    cond_fn: Callable[..., Any],
    body_fn: Callable[..., Any],
    carried_inputs: Sequence[Any],
    additional_inputs: Sequence[Any] | None = None,
) -> tuple[Any, ...]:
    """Both functions take the carried inputs and then the additional ones."""
    rest = additional_inputs or ()
    return _loops.while_loop(
        lambda *carry: cond_fn(*carry, *rest), lambda *carry: body_fn(*carry, *rest), carried_inputs
    )


def fori_loop(
    lower: torch.Tensor | int,
    upper: torch.Tensor | int,
    body_fun: Callable[..., Any],
    *input_value: torch.Tensor,
) -> tuple[Any, ...]:
    """Applies `body_fun` `upper - lower` times. Returns the count that is left, and the values."""

    def step(left: torch.Tensor, *values: torch.Tensor) -> tuple[Any, ...]:
        new = body_fun(*values)
        return left - 1, *(new if isinstance(new, tuple | list) else [new])

    count = torch.as_tensor(upper - lower, device="xla")
    return _loops.while_loop(lambda left, *_: left > 0, step, (count, *input_value))
