"""Patches of PyTorch's timers, which would time only the recording of a statement."""

import timeit
from collections.abc import Callable
from typing import Any

from quickmatch import _C, xla
from quickmatch._after_import import after_import
from quickmatch._patches.table import row, wraps


def _timer_for(owner: Any) -> timeit.Timer:
    """One that finishes each statement, if that uses the device, and otherwise the owner's own."""
    task, digests = owner._task_spec, []
    names = {**owner._timer.inner.__globals__, "_finish_on_the_device": xla.synchronize}
    lines = (f"{each}\n_finish_on_the_device()" for each in (task.stmt, task.setup))
    timer = timeit.Timer(*lines, globals=names)  # type: ignore[misc,arg-type]
    timer.timer = lambda: digests.append(_C.take_digest()) or 0  # type: ignore[attr-defined,func-returns-value]
    timer.timeit(1)
    timer.timer = owner._timer.timer  # type: ignore[attr-defined]
    return timer if digests[-1] else owner._timer


@row(
    "torch.utils.benchmark.Timer",
    "It drops each result and waits for no device but a GPU, so nothing would be computed.",
)
def time_the_computation() -> None:
    def patch(module: Any) -> None:
        @wraps(module.Timer, "_timeit")
        def _(original: Callable[..., float], self: Any, number: int) -> float:
            if not _C.device_was_used() or not isinstance(self._timer, timeit.Timer):
                return original(self, number)
            _C.sync()
            outer = _C.compute_unread_results(True)
            try:
                if not hasattr(self._timer, "is_chosen"):
                    self._timer = _timer_for(self)
                    self._timer.is_chosen = True
                return original(self, number)
            finally:
                _C.compute_unread_results(outer)

    after_import("torch.utils.benchmark.utils.timer", patch)
