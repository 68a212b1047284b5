"""Observes which operators the device compiles, and which fall back to PyTorch's CPU kernel."""

import contextlib
import math
import re
from collections.abc import Iterator

from quickmatch import _events


def short_name(operator: str) -> str:
    return operator.removeprefix("aten::")


def elements_of(operand: _events.Operand) -> int:
    sizes = re.search(r"\[(.*?)\]", operand.type)[1]
    return math.prod(map(int, re.findall(r"\d+", sizes)))


def live_calls(graph: _events.Graph) -> Iterator[_events.Call]:
    """The calls that a result of the graph depends on. The compiler drops the others."""
    live = {index for index, storage in enumerate(graph.storages) if storage.is_kept}
    for call in reversed(graph.calls):
        if any(operand.is_written and operand.storage in live for operand in call.operands):
            live |= {operand.storage for operand in call.operands if operand.is_read}
            yield call


class DispatchLog(_events.Listener):
    def __init__(self) -> None:
        # Only calls on more than one element count as compiled. Smaller ones prove too little.
        self.compiled: set[str] = set()
        self.fallbacks: set[tuple[str, str]] = set()  # as (operator, reason)

    def ran(self, run: _events.Run) -> None:
        for call in run.graph.calls:
            if call.fallback_reason is not None:
                self.fallbacks.add((short_name(call.name), call.fallback_reason))
        for call in live_calls(run.graph):
            if call.fallback_reason is None and max(map(elements_of, call.operands)) > 1:
                self.compiled.add(short_name(call.name))

    def ran_at_once(self, operation: str, reason: str, site: _events.Site) -> None:
        self.fallbacks.add((short_name(operation), reason))


@contextlib.contextmanager
def dispatch_log() -> Iterator[DispatchLog]:
    log = DispatchLog()
    _events.add(log)
    try:
        yield log
    finally:
        _events.remove(log)
