"""Functions and modules that are traced once for each set of shapes."""

from collections.abc import Callable
from typing import Any

import torch

from quickmatch import _loops
from torch_xla import _unsupported

__getattr__ = _unsupported.missing_names(__name__)


def assume_pure(fn: Callable[..., Any], *, add_rng_seed_argument: bool = False) -> Any:
    """A function that draws random numbers is traced at each call, so it needs no seed."""
    replaying = _loops.pure(fn)
    if not add_rng_seed_argument:
        return replaying
    return lambda *args, rng_seed=None, **kwargs: replaying(*args, **kwargs)


class PureModule(torch.nn.Module):
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self._module = module
        self._call = _loops.pure(
            lambda module, is_training, *rest: torch.func.functional_call(module, *rest)
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        state = {**dict(self._module.named_parameters()), **dict(self._module.named_buffers())}
        return self._call(self._module, self._module.training, state, args, kwargs)
