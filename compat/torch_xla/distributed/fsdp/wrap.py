"""Policies that choose which submodules are sharded as units of their own.

A policy is asked first whether to `recurse` into a module, and then whether to wrap it, given how
many of its parameters no submodule has taken.
"""

from collections.abc import Callable, Collection
from typing import Any

from torch import nn

from torch_xla import _unsupported

__getattr__ = _unsupported.missing_names(__name__)


def always_wrap_policy(*args: Any, **kwargs: Any) -> bool:
    return True


def lambda_auto_wrap_policy(
    module: nn.Module, recurse: bool, unwrapped_params: int, lambda_fn: Callable[[nn.Module], bool]
) -> bool:
    return recurse or lambda_fn(module)


def transformer_auto_wrap_policy(
    module: nn.Module, recurse: bool, unwrapped_params: int, transformer_layer_cls: Collection[type]
) -> bool:
    return recurse or isinstance(module, tuple(transformer_layer_cls))


def size_based_auto_wrap_policy(
    module: nn.Module,
    recurse: bool,
    unwrapped_params: int,
    min_num_params: float = 1e8,
    force_leaf_modules: Collection[type] | None = None,
    exclude_wrap_modules: Collection[type] | None = None,
) -> bool:
    leaves = (nn.MultiheadAttention,) if force_leaf_modules is None else force_leaf_modules
    spared = leaves if recurse else exclude_wrap_modules or ()
    return unwrapped_params >= min_num_params and not isinstance(module, tuple(spared))


def wrap_children(
    module: nn.Module, policy: Callable[..., bool], wrap: Callable[[nn.Module], nn.Module]
) -> int:
    """Replaces the submodules that `policy` chooses. Returns how many parameters they have."""

    def size(part: nn.Module) -> int:
        return sum(each.numel() for each in part.parameters())

    if not policy(module=module, recurse=True, unwrapped_params=size(module)):
        return 0
    total = 0
    for name, child in module.named_children():
        taken = wrap_children(child, policy, wrap)
        has_forward = type(child).forward is not nn.Module.forward  # a ModuleList has none
        if has_forward and policy(
            module=child, recurse=False, unwrapped_params=size(child) - taken
        ):
            taken = size(child)
            setattr(module, name, wrap(child))
        total += taken
    return total
