"""Reports each graph that the device runs to listeners, such as explain() and PT_XLA_DEBUG."""

import dataclasses
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from quickmatch import _C, _sites
from quickmatch._sites import Site


class Operand(NamedTuple):
    type: str  # f32[2,3], with its strides unless it is contiguous
    storage: int  # -1 if it is empty
    offset: int  # in bytes
    is_argument: bool
    is_read: bool
    is_written: bool


class Call(NamedTuple):
    name: str
    site: Site
    signature: int  # equal for calls that compile to the same code
    arguments: int  # equal for calls that differ only in the values of their scalars
    fallback_reason: str | None  # why the call is a fallback, or None if it is compiled
    operands: list[Operand]


class Storage(NamedTuple):
    bytes: int
    had_value: bool
    is_written: bool
    is_kept: bool  # it is written, and still referenced
    is_donated: bool


class Kernel(NamedTuple):
    calls: list[int]  # the calls whose results the kernel computes, not counting inlined ones
    producers: list[int]  # the kernels whose results it uses


@dataclasses.dataclass(frozen=True)
class Graph:
    key: int
    calls: list[Call]
    storages: list[Storage]
    kernels: list[Kernel]  # empty if the backend does not report its kernels
    text: str  # the IR, if a listener has set `wants_text`


class Run(NamedTuple):
    """One run of a graph. The times are time.monotonic()'s."""

    graph: Graph
    site: Site
    cause: str
    was_compiled: bool
    has_failed: bool
    begin: float
    ready: float  # when the graph had been compiled, or found in the cache
    end: float
    kernel_times: Sequence[float]  # the begin and the end of each kernel, interleaved
    # If a listener has set `wants_task_times`: how many threads each kernel has, the first of them,
    # whether it follows the last kernel with no barrier, and its tasks' seconds.
    task_times: Sequence[tuple[int, int, bool, list[float]]]


class Listener:
    """Its methods are called on the thread that ran the graph, and must not use the device."""

    wants_text = False
    wants_task_times = False  # the tasks then run one at a time

    def ran(self, run: Run) -> None:
        pass

    def ran_at_once(self, operation: str, reason: str, site: Site) -> None:
        """Reports a fallback that ran immediately, outside of any graph."""


class _Dispatcher:
    """Takes the calls of src/bridge/python/observer_bindings.cpp, and forwards them."""

    set_eval_frame = staticmethod(torch._C._dynamo.eval_frame.set_eval_frame)

    def __init__(self, listeners: tuple[Listener, ...]) -> None:
        self.listeners = listeners

    def site(self) -> int:
        return _sites.number_of(_sites.of_operation())

    def describe(
        self, key: int, calls: list[Any], storages: list[Any], kernels: list[Any], text: str
    ) -> Graph:
        described = [
            Call(name, _sites.numbered(site), signature, values, why, list(map(Operand._make, all)))
            for name, site, signature, values, why, all in calls
        ]
        return Graph(
            key,
            described,
            list(map(Storage._make, storages)),
            list(map(Kernel._make, kernels)),
            text,
        )

    def ran(self, graph: Graph, cause: str, operation: str, *rest: Any) -> None:
        run = Run(graph, _sites.here(), f"{operation} {cause}".strip(), *rest)
        for listener in self.listeners:
            listener.ran(run)

    def ran_at_once(self, operation: str, reason: str) -> None:
        for listener in self.listeners:
            listener.ran_at_once(operation, reason, _sites.here())


_listeners: list[Listener] = []
_lock = threading.Lock()


def _connect() -> None:
    dispatcher = _Dispatcher(tuple(_listeners)) if _listeners else None
    _C.set_observer(
        dispatcher,
        any(listener.wants_text for listener in _listeners),
        any(listener.wants_task_times for listener in _listeners),
    )


def add(listener: Listener) -> None:
    with _lock:
        _listeners.append(listener)
        _connect()


def remove(listener: Listener) -> None:
    with _lock:
        _listeners.remove(listener)
        _connect()
