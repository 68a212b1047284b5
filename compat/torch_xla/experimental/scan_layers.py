"""`scan_layers`: a stack of layers that are compiled once.

Stacking the layers' weights for a loop would copy them in each step. So the graph is cut between
the layers instead, forwards and backwards, and pieces that are alike share one executable.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from quickmatch import _C
from torch_xla import _unsupported

__getattr__ = _unsupported.missing_names(__name__)


def cut_at(values: Any) -> None:
    """Cuts the graph here, and in the backward pass where these values get their gradients."""
    _C.add_optimization_barrier()
    for value in tree_leaves(values):
        if isinstance(value, torch.Tensor) and value.grad_fn is not None:
            value.register_hook(lambda _: _C.add_optimization_barrier())


def scan_layers(
    layers: Iterable[torch.nn.Module],
    input_data: Any,
    partition_fn: Any = None,
    is_layer_pure: bool = False,
) -> Any:
    """Passes `input_data` through each layer. A tuple is a layer's positional arguments."""
    cut = (lambda values: None) if torch.compiler.is_compiling() else cut_at
    for layer in layers:
        cut(input_data)
        input_data = layer(*input_data) if type(input_data) is tuple else layer(input_data)
    cut(input_data)
    return input_data
