"""Finds the ends of a program's steps, and spares its optimizers the mode's cost."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from quickmatch import _C
from quickmatch._auto import mode
from quickmatch._auto.placement import state
from quickmatch._patches.table import wraps

MIN_STEP_CALLS = 48  # fewer do not repay a graph of their own
after_each_step: list[Callable[[], None]] = []


def _needs_no_mode(optimizer: Any) -> bool:
    """Whether a step runs only PyTorch's own code, on nothing but the device's tensors."""
    hooks = (
        *(optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks),
        *(_global_optimizer_pre_hooks, _global_optimizer_post_hooks),
    )
    is_stock = type(optimizer).__module__.startswith("torch.optim.") and not any(hooks)
    return is_stock and not _C.has_host_arrays((optimizer.param_groups, optimizer.state))


def _with_sync(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def call(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if state.has_bailed_out and not mode.is_on():
            return step(self, *args, **kwargs)
        if args or kwargs or not _needs_no_mode(self):
            result = step(self, *args, **kwargs)
        else:
            with mode.paused():
                result = step(self)
        _C.sync()
        state.unused_layer = 0
        for notice in after_each_step:
            notice()
        return result

    return call


def _sync_after_optimizers() -> None:
    kinds: list[Any] = [Optimizer]
    add_hooks = kinds[0].profile_hook_step
    kinds[0].profile_hook_step = staticmethod(lambda step: _with_sync(add_hooks(step)))
    for kind in kinds:  # a notebook may have used some already
        kinds += kind.__subclasses__()
        if getattr(vars(kind).get("step"), "hooked", False):
            kind.step = _with_sync(kind.step)

    @wraps(Optimizer, "zero_grad")
    def _(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if state.has_bailed_out:
            return original(*args, **kwargs)
        with mode.paused():
            return original(*args, **kwargs)


class _Calls(threading.local):
    is_in_model = False


def _sync_between_inferences() -> None:
    call_module, calls = nn.Module.__call__, _Calls()

    @functools.wraps(call_module)
    def call(*args: Any, **kwargs: Any) -> Any:
        if state.unused_layer and state.unused_layer == id(args[0]):
            state.unused_layer = 0
        if state.has_bailed_out or calls.is_in_model or torch.is_grad_enabled():
            return call_module(*args, **kwargs)
        if _C.pending_call_count() >= MIN_STEP_CALLS:
            _C.sync()
        calls.is_in_model = True
        try:
            return call_module(*args, **kwargs)
        finally:
            calls.is_in_model = False

    nn.Module.__call__ = call  # type: ignore[method-assign]


def install() -> None:
    _sync_after_optimizers()
    _sync_between_inferences()
