"""`scan` as a plain loop. The iterations share their machine code, so it compiles quickly."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from torch_xla import _unsupported

__getattr__ = _unsupported.missing_names(__name__)


def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    partition_fn: Any = None,
    is_fn_pure: bool = False,
) -> tuple[Any, Any]:
    """Calls `carry, y = fn(carry, x)` along the first dimension of `xs`, and stacks each `y`."""
    leaves, structure = tree_flatten(xs)
    lengths = {len(leaf) for leaf in leaves}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(f"xs needs tensors of one length that is not 0, but has {sorted(lengths)}")
    carry, ys = init, []
    for slices in zip(*(leaf.unbind() for leaf in leaves), strict=True):
        carry, y = fn(carry, tree_unflatten(slices, structure))
        ys.append(y)
    return carry, tree_map(lambda *each: None if each[0] is None else torch.stack(each), *ys)
