"""The end of a training step: `sync`, the step closures that run after it, and `compile`."""

import collections
import concurrent.futures
import contextlib
import functools
import os
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from quickmatch import _C
from torch_xla import _settings


class _Closures(threading.local):
    """The step closures of one thread. Like pending operations, they are not shared."""

    def __init__(self) -> None:
        self.waiting: list[tuple[Callable[[], Any], bool]] = []
        self.started: collections.deque[concurrent.futures.Future[Any]] = collections.deque()
        self.worker: concurrent.futures.ThreadPoolExecutor | None = None

    def start(self, closure: Callable[[], Any]) -> None:
        self.worker = self.worker or concurrent.futures.ThreadPoolExecutor(1, "step-closures")
        self.started.append(self.worker.submit(closure))

    def collect(self, max_unfinished: int) -> None:
        """Waits until few enough asynchronous closures are unfinished, and re-raises errors."""
        while self.started and (self.started[0].done() or len(self.started) > max_unfinished):
            self.started.popleft().result()


MAX_UNFINISHED_CLOSURES = 100

_closures = _Closures()
os.register_at_fork(after_in_child=lambda: _closures.__init__())  # type: ignore[misc]


def add_step_closure(
    closure: Callable[..., Any], args: Iterable[Any] = (), run_async: bool = False
) -> None:
    """Calls `closure(*args)` after the next sync, when reading a tensor breaks no graph."""
    _closures.waiting.append((functools.partial(closure, *args), run_async))


def sync(wait: bool = False, reset_scope: bool = True) -> None:
    """Runs the recorded operations, then the step closures. `wait` also waits for them to end."""
    if not _settings.is_final:
        _settings.apply(final=True)
    if not (_closures.waiting or _closures.started):
        _C.sync(wait)
        return
    closures, _closures.waiting = _closures.waiting, []
    _C.sync(wait)
    for closure, run_async in closures:
        if run_async:
            _closures.start(closure)
        else:
            closure()
    _closures.collect(0 if wait else MAX_UNFINISHED_CLOSURES)


_graphs_of_blocks: dict[Hashable, set[int]] = {}
_graphs_of_functions: Any = WeakIdKeyDictionary()  # by the function, or a method's object


@contextlib.contextmanager
def _one_step(full_graph: bool, name: str, limit: int | None, seen: set[int]) -> Iterator[None]:
    if _C.flush_policy() == _C.FlushPolicy.REFUSED:  # nested inside a `full_graph=True` block
        yield
        return
    sync()
    if limit is not None:
        _C.take_digest()
    outer = _C.set_thread_flush_policy(
        _C.FlushPolicy.REFUSED if full_graph else _C.FlushPolicy.AS_NEEDED
    )
    try:
        yield
    finally:
        _C.set_thread_flush_policy(outer)
    digest = None if limit is None else _C.take_digest()
    sync()
    if limit is not None and digest is not None and digest not in seen:
        if len(seen) >= limit:
            raise RuntimeError(
                f"{name} has recorded more different graphs than max_different_graphs={limit}. "
                "quickmatch.explain() shows how they differ."
            )
        seen.add(digest)


def compile(
    f: Callable[..., Any] | None = None,
    full_graph: bool = False,
    name: str | None = None,
    max_different_graphs: int | None = None,
) -> Any:
    """A wrapper, decorator or context manager that syncs before and after.

    With `full_graph`, a graph break inside raises an error. Recording more than
    `max_different_graphs` different sequences of operations also raises, after the step has run.
    """
    if f is not None and not callable(f):
        raise TypeError(f"expected a function to compile, but got a {type(f).__name__}")
    if max_different_graphs is not None and max_different_graphs < 1:
        raise ValueError(f"max_different_graphs is {max_different_graphs}, but must be at least 1")
    seen: set[int] = set()
    if f is None and max_different_graphs is not None:
        # A `with` statement calls this function again at each step.
        caller = sys._getframe(1)
        seen = _graphs_of_blocks.setdefault(name or (caller.f_code, caller.f_lasti), seen)
    elif max_different_graphs is not None:
        by_method = _graphs_of_functions.setdefault(getattr(f, "__self__", f), {})
        seen = by_method.setdefault(getattr(f, "__func__", None), seen)
    label = name or str(getattr(f, "__name__", "the compiled block"))
    step = _one_step(full_graph, label, max_different_graphs, seen)
    return step if f is None else step(f)


def step() -> Any:
    warnings.warn("torch_xla.step is now torch_xla.compile", DeprecationWarning, stacklevel=2)
    return compile()
