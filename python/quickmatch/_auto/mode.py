"""The mode that sees each of a program's calls to PyTorch.

Most have nothing but device tensors, and the extension passes those straight on.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode
from torch.overrides import _get_current_function_mode_stack as _stack

from quickmatch import _C
from quickmatch._auto import mixing
from quickmatch._auto.placement import DEVICE, HANDLERS, HOST, adopt, place_for

# Those of PyTorch's modules whose Python functions hand themselves to a mode most often.
_BUSY_MODULES = ("torch._tensor", "torch.functional", "torch.nn.functional")


def _places(values: Any) -> set[str]:
    """Where the tensors among these are, once any parameters have been moved to the device."""
    found = set()
    for value in values:
        if isinstance(value, list | tuple):
            found |= _places(value)
        elif isinstance(value, Tensor):
            if type(value) is Parameter and value.is_cpu:
                adopt(value)
            found.add(
                "device" if value.device.type == "xla" else "host" if value.is_cpu else "other"
            )
    return found


def _slow_path(function: Callable[..., Any], args: Any, kwargs: dict[str, Any] | None) -> Any:
    kwargs = dict(kwargs or {})
    if handler := HANDLERS.get(function):
        return handler(function, args, kwargs)
    if kwargs.get("device") is not None:
        kwargs["device"] = place_for(kwargs["device"])
    if _places((*args, *kwargs.values())) >= {"host", "device"}:
        return mixing.call_mixed(function, args, kwargs)
    return function(*args, **kwargs)


def _in_eager(function: Callable[..., Any], args: Any, kwargs: dict[str, Any] | None) -> Any:
    kwargs = dict(kwargs or {})
    if kwargs.get("device") is not None:
        kwargs["device"] = HOST
    return mixing.call_on(
        DEVICE if mixing.takes_lengths(function) else HOST, function, args, kwargs
    )


class _Mode(TorchFunctionMode):
    pass


MODE: Any = _Mode()


def start() -> None:
    MODE.__torch_function__, handle = _C.mode_functions(
        MODE,
        HANDLERS,
        _slow_path,
        lambda error: _in_eager if mixing.is_refusal(error) else None,
        torch.overrides.handle_torch_function,
    )
    for name in _BUSY_MODULES:
        vars(sys.modules[name])["handle_torch_function"] = handle
    MODE.__enter__()


def is_on() -> bool:
    return MODE in _stack()


def is_alone() -> bool:
    """Whether this is the only mode, and the main thread the only one that has used it."""
    return _stack() == [MODE] and not _C.mode_has_other_threads()


def stop() -> None:
    torch.overrides._pop_mode()


def restart() -> None:
    """The mode goes under any others, which their `with` blocks will take off."""
    if not is_on():
        others = [torch.overrides._pop_mode() for _ in _stack()]
        for each in (MODE, *reversed(others)):
            torch.overrides._push_mode(each)


def ensured() -> contextlib.AbstractContextManager[Any]:
    """Turns the mode on where PyTorch has turned it off, or on a new thread."""
    return contextlib.nullcontext() if is_on() else MODE


@contextlib.contextmanager
def paused() -> Iterator[None]:
    is_innermost = torch.overrides._get_current_function_mode() is MODE
    with torch.overrides._pop_mode_temporarily() if is_innermost else contextlib.nullcontext():
        yield
