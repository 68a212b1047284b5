"""Keeps optimizers and torchvision from importing Dynamo, which takes a second, for nothing.

`torch.compile` has no effect on a program that is on the device, so Dynamo has no work to do.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.optim import Optimizer

from quickmatch._after_import import Execute, around_import

_UTILS = "torch._dynamo.utils"


def _with_grad_mode(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def call(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        with torch.set_grad_enabled(self.defaults["differentiable"]):
            return step(self, *args, **kwargs)

    return call


def _unwrap_methods(kind: Any) -> None:
    for name, method in list(vars(kind).items()):
        wrapper = getattr(getattr(method, "__code__", None), "co_qualname", "")
        if wrapper.startswith("_disable_dynamo."):
            setattr(kind, name, method.__wrapped__)
        elif wrapper.startswith("_use_grad_for_differentiable."):
            setattr(kind, name, _with_grad_mode(method.__wrapped__))
    for subclass in kind.__subclasses__():
        _unwrap_methods(subclass)


class _UtilsOnDemand(ModuleType):
    """Has the one function that torchvision imports, and gives way to the real module for more."""

    __path__: Any = None

    @staticmethod
    def is_compile_supported(*args: Any) -> Any:
        return importlib.import_module(_UTILS).is_compile_supported(*args)

    def __getattr__(self, name: str) -> Any:
        if sys.modules.get(_UTILS) is self:
            del sys.modules[_UTILS]
        return getattr(importlib.import_module(_UTILS), name)


def _import_without_dynamo(execute: Execute, module: ModuleType) -> None:
    stand_in = _UtilsOnDemand(_UTILS)
    sys.modules.setdefault(_UTILS, stand_in)
    try:
        execute(module)
    finally:
        if sys.modules.get(_UTILS) is stand_in:
            del sys.modules[_UTILS]


def install() -> None:
    around_import("torchvision.ops.roi_align", _import_without_dynamo)
    _unwrap_methods(Optimizer)
