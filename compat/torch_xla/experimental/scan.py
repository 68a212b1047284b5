"""`scan`: a loop whose body is recorded and compiled once."""

from collections.abc import Callable
from typing import Any

from quickmatch import _loops
from torch_xla import _unsupported

__getattr__ = _unsupported.missing_names(__name__)


def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    partition_fn: Any = None,
    is_fn_pure: bool = False,
) -> tuple[Any, Any]:
    """Calls `carry, y = fn(carry, x)` along the first dimension of `xs`, and stacks each `y`.

    The backward pass keeps only each step's carry, whatever `partition_fn` is.
    """
    return _loops.scan(fn, init, xs)
