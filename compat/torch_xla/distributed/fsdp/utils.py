"""What the wrappers of sharded modules share."""

import functools
from typing import Any

from torch import nn

from torch_xla import _unsupported
from torch_xla.utils.checkpoint import checkpoint

__getattr__ = _unsupported.missing_names(__name__)


class Wrapper(nn.Module):
    """A module around `module`, whose attributes it has too."""

    module: nn.Module

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "module":
                raise
        return getattr(self.module, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def checkpoint_module(module: nn.Module) -> nn.Module:
    """Makes the module compute its activations again in the backward pass, and returns it."""
    module.forward = functools.partial(checkpoint, module.forward)
    return module
