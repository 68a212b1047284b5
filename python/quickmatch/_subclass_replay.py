"""Runs a tensor subclass's `F.linear` once for each kind of call, and then replays it as one call.

A quantized weight's own Python takes longer than its kernels. Since what is replayed is what that
Python recorded, the result is the library's.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from quickmatch import _C

MAX_KINDS = 256  # of shapes and dtypes, for each subclass

Handler = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Tensor]


def _is_observed(arguments: tuple[Any, ...]) -> bool:
    """Whether something other than the device must see the operations one by one."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._get_tracing_state() is not None
        or (
            torch.is_grad_enabled()
            and any(each is not None and each.requires_grad for each in arguments)
        )
    )


def _is_plain(tensor: Any) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_xla


def replaying(handler: Handler) -> Handler:
    """Wraps a `__torch_function__` handler for `F.linear`, which must have no side effects."""

    # For each kind of tensors, the weights' attributes that were seen and what they recorded.
    @functools.lru_cache(MAX_KINDS)
    def known(kind: Any) -> list[tuple[Any, _C.CapturedFunction | None]]:
        return []

    def linear(func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        if torch.compiler.is_compiling() or kwargs or not _is_plain(args[0]) or _is_observed(args):
            return handler(func, types, args, kwargs)
        x, weight, *rest = args
        if type(weight) is not types[0] or not hasattr(weight, "__tensor_flatten__"):
            return handler(func, types, args, kwargs)
        names, attributes = weight.__tensor_flatten__()
        tensors = [x, *(getattr(weight, name) for name in names)]
        tensors += [bias for bias in rest if bias is not None]
        if not all(map(_is_plain, tensors)):
            return handler(func, types, args, kwargs)

        def on_placeholders(inputs: list[Tensor]) -> list[Tensor]:
            parts = dict(zip(names, inputs[1:], strict=False))
            twin = weight.__tensor_unflatten__(parts, attributes, weight.shape, weight.stride())
            return [handler(func, types, (inputs[0], twin, *inputs[1 + len(names) :]), {})]

        cast = torch.is_autocast_enabled("xla") and torch.get_autocast_dtype("xla")
        kind: Any = (_C.CapturedFunction.key(tensors), type(weight), cast, *names)
        recordings = known(kind)
        for seen, recording in recordings:  # noqa: B007
            if seen == attributes:
                break
        else:
            try:
                recording = _C.CapturedFunction(tensors, on_placeholders)
            except Exception:  # it needs a value, or has an error that the handler will raise
                recording = None
            recordings.append((copy.deepcopy(attributes), recording))
        if recording is None:
            return handler(func, types, args, kwargs)
        return recording.replay(tensors)[0]

    return linear
