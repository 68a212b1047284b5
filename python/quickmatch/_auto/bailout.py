"""Hands a program back to eager if its graphs are too small to repay recording and running them.

Its tensors move to the host and the mode is taken off, so it runs as under plain Python. The
verdict follows counts and shapes, never a clock, so a seeded run stays repeatable.
"""

import linecache
import sys
import traceback
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from quickmatch import _C, _sites, backends
from quickmatch._auto import evacuation, mode, steps
from quickmatch._auto.placement import state

MIN_CALLS = 10_000  # that a verdict rests on
MIN_CYCLES_PER_CALL = 8000  # of kernels, as the compiler estimates them; fewer gain nothing


def _totals() -> tuple[int, int]:
    return _C.mode_calls(), _C.counter("KernelCycles")


def _may_name_a_device() -> bool:
    """Whether the program's text asks for this device, or for CUDA without checking for it."""
    files = (getattr(each, "__dict__", {}).get("__file__") for each in list(sys.modules.values()))
    own = (file for file in files if isinstance(file, str) and _sites.is_users(file))
    text = "".join([*sys.argv[1:], *(line for file in own for line in linecache.getlines(file))])
    return "xla" in text or "quickmatch" in text or ("cuda" in text and "is_available" not in text)


def _is_in_pytorch(frame: FrameType | None) -> bool:
    """Its decorators, such as `no_grad`, do not count."""
    modules = (each.f_globals.get("__name__", "") for each, _ in traceback.walk_stack(frame))
    return any(name.startswith("torch.") and name != "torch.utils._contextlib" for name in modules)


def _restart() -> None:
    mode.restart()
    if not state.has_bailed_out:
        _C.after_each_allocation(None)


class _Judge:
    def __init__(self) -> None:
        self.largest_parameter = 0
        self.open_trial()

    def open_trial(self) -> None:
        self.start, self.calls_needed = _totals(), MIN_CALLS
        # A failed attempt searches the whole heap, so a verdict allows one at each kind of place.
        self.attempts: set[str] = set()

    def review(self) -> None:
        """Called on the main thread, between two bytecodes, after every thousand calls or so."""
        calls, cycles = (now - then for now, then in zip(_totals(), self.start, strict=True))
        if cycles < 0 or state.unused_layer:  # the metrics were cleared, or the work is to come
            self.open_trial()
        elif calls >= self.calls_needed:
            self.calls_needed = 2 * calls
            is_small = cycles < MIN_CYCLES_PER_CALL * calls
            self.attempts = {"after a step", "between calls"} if is_small else set()
        if self.attempts and not _is_in_pytorch(sys._getframe()):
            self.attempt("between calls")

    def attempt(self, place: str) -> None:
        if place not in self.attempts or not state.takes_cpu_tensors() or not mode.is_alone():
            return
        self.attempts.remove(place)
        if state.needs_device or backends.device_type() != "CPU" or _may_name_a_device():
            return
        with mode.paused():
            state.has_bailed_out = evacuation.move_all_to_host()
        if state.has_bailed_out:
            mode.stop()
            # The program may have kept the device of one of its tensors, to make others there.
            _C.after_each_allocation(_restart)

    def notice_parameter(self, module: Any, name: str, parameter: Tensor | None) -> None:
        """A model that is larger than any so far gets a trial of its own."""
        if type(parameter) is not nn.Parameter or parameter.numel() <= self.largest_parameter:
            return
        self.largest_parameter = parameter.numel()
        state.unused_layer = id(module)
        self.open_trial()
        if state.has_bailed_out:
            state.has_bailed_out = False
            _restart()


def install() -> None:
    judge = _Judge()
    _C.review_now_and_then(judge.review)
    steps.after_each_step.append(lambda: judge.attempt("after a step"))
    torch.nn.modules.module.register_module_parameter_registration_hook(judge.notice_parameter)
