"""Keeps optimizers from importing Dynamo, which takes a second, only to tell it to skip them.

`torch.compile` has no effect on a program that is on the device, so there is nothing to tell.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer


def _with_grad_mode(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def call(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        with torch.set_grad_enabled(self.defaults["differentiable"]):
            return step(self, *args, **kwargs)

    return call


def _unwrap_methods(kind: type) -> None:
    for name, method in list(vars(kind).items()):
        wrapper = getattr(getattr(method, "__code__", None), "co_qualname", "")
        if wrapper.startswith("_disable_dynamo."):
            setattr(kind, name, method.__wrapped__)
        elif wrapper.startswith("_use_grad_for_differentiable."):
            setattr(kind, name, _with_grad_mode(method.__wrapped__))
    for subclass in kind.__subclasses__():
        _unwrap_methods(subclass)


def install() -> None:
    _unwrap_methods(Optimizer)
