"""PyTorch/XLA's profiler, on torch.profiler. A trace has the device's graphs and kernels."""

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch

import torch_xla
from torch_xla import _unsupported

__getattr__ = _unsupported.missing_names(__name__)

_running: torch.profiler.profile | None = None


class Trace(torch.profiler.record_function):
    """A named range in the trace."""

    def __init__(self, name: str, **details: Any) -> None:
        super().__init__(name, ", ".join(f"{k}={v}" for k, v in details.items()) or None)


class StepTrace(Trace):
    """A named range around a training step, which ends with a sync."""

    def __exit__(self, exc_type: Any, exc_value: Any, traceback: Any) -> None:
        try:
            if exc_type is None:
                torch_xla.sync()
        finally:
            super().__exit__(exc_type, exc_value, traceback)


def trace_me(scope: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def traced(*args: Any, **kwargs: Any) -> Any:
            with Trace(scope):
                return function(*args, **kwargs)

        return traced

    return decorate


def start_trace(log_dir: str | os.PathLike[str]) -> None:
    """Starts profiling. `stop_trace` writes the trace to `log_dir`, for Perfetto or TensorBoard."""
    global _running
    if _running is not None:
        raise RuntimeError("a trace is already being taken")
    os.makedirs(log_dir, exist_ok=True)
    profile = torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU],
        on_trace_ready=torch.profiler.tensorboard_trace_handler(os.fspath(log_dir)),
    )
    profile.start()
    _running = profile


def stop_trace() -> None:
    global _running
    if _running is None:
        raise RuntimeError("no trace is being taken")
    profile, _running = _running, None
    profile.stop()


def _warn_of_no_server() -> None:
    advice = "use start_trace and stop_trace, or torch.profiler"
    warnings.warn(f"Quickmatch has no profiler server: {advice}", stacklevel=3)


def start_server(port: int, only_on_master: bool = True) -> None:
    _warn_of_no_server()


def trace_detached(*args: Any, **kwargs: Any) -> None:
    _warn_of_no_server()
