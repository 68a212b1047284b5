"""Collects the data that explain() reports."""

import collections
import dataclasses
import itertools
import threading
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from quickmatch import _C
from quickmatch._events import Graph, Listener, Run
from quickmatch._explain import fusion, ledger
from quickmatch._explain.differences import Difference, History
from quickmatch._sites import Site

MAX_ON_TIMELINE = 2000
MAX_GRAPHS = 64  # for older graphs, only the kernel times are kept


@dataclasses.dataclass
class Flush:
    """All the flushes that one source line made for one cause."""

    site: Site
    cause: str
    count: int = 0
    operations: int = 0  # summed over the flushed graphs
    seconds: float = 0.0  # spent running those graphs


@dataclasses.dataclass
class Compilation:
    graph: int  # its number, from 1
    cut: Site
    difference: Difference | None  # from the most similar graph that ran earlier in the block
    seconds: float


@dataclasses.dataclass
class Fallback:
    site: Site
    operation: str
    reason: str
    count: int = 0


@dataclasses.dataclass
class KernelTime:
    site: Site
    operations: str
    is_library_call: bool
    count: int = 0
    seconds: float = 0.0


KernelTotals = dict[tuple[Site, str], KernelTime]


class Span(NamedTuple):
    """A run on the timeline, in seconds from the block's start."""

    graph: int
    cut: Flush
    was_compiled: bool
    begin: float
    ready: float
    end: float


@dataclasses.dataclass
class GraphTotals:
    number: int
    graph: Graph
    cut: Flush
    kernel_seconds: list[float]
    library_calls: list[Fallback]
    runs: int = 0
    seconds: float = 0.0
    last_run: Run | None = None

    @property
    def kernels(self) -> list[KernelTime]:
        """The graph's kernels, in the order in which they run."""
        kernels = []
        for kernel, fused, seconds in zip(
            self.graph.kernels, fusion.fused_calls(self.graph), self.kernel_seconds, strict=True
        ):
            call = fusion.main_call(self.graph, kernel.calls)
            is_library_call = call is not None and call.fallback_reason is not None
            site, title = call.site if call else Site(), fusion.title(self.graph, fused)
            kernels.append(KernelTime(site, title, is_library_call, self.runs, seconds))
        return kernels


class Collector(Listener):
    """Adds up the flushes, compilations, fallbacks and kernel times that the device reports."""

    def __init__(self) -> None:
        self.compilations: list[Compilation] = []
        self.timeline: collections.deque[Span] = collections.deque(maxlen=MAX_ON_TIMELINE)
        self._opening = _C.open_ledger()
        self._closing: ledger.Rows | None = None
        self._start = time.monotonic()
        self._end: float | None = None
        self._flushes: dict[tuple[Site, str], Flush] = {}
        self._fallbacks: dict[tuple[Site, str, str], Fallback] = {}
        self._graphs: dict[int, GraphTotals] = {}
        self._numbers = itertools.count(1)
        self._of_older_graphs: KernelTotals = {}
        self._history = History()
        self._lock = threading.Lock()

    @property
    def seconds(self) -> float:
        return (self._end or time.monotonic()) - self._start

    @property
    def cuts(self) -> list[Flush]:
        return list(self._flushes.values())

    @property
    def library_calls(self) -> list[Fallback]:
        return sorted(self._fallbacks.values(), key=lambda call: -call.count)

    @property
    def graphs(self) -> list[GraphTotals]:
        return list(self._graphs.values())

    @property
    def kernels(self) -> list[KernelTime]:
        """Kernel times, the slowest first. Kernels with the same operations and line are merged."""
        merged: KernelTotals = {}
        _add_kernels(merged, self._of_older_graphs.values())
        for graph in self.graphs:
            _add_kernels(merged, graph.kernels)
        return sorted(merged.values(), key=lambda kernel: -kernel.seconds)

    @property
    def lines(self) -> ledger.Times:
        """The seconds that each source line spent in each activity, the slowest line first."""
        latest = _C.read_ledger() if self._closing is None else self._closing
        times = ledger.between(self._opening, latest)
        for kernel in self.kernels:
            kind = ledger.Activity.FALLBACKS if kernel.is_library_call else ledger.Activity.KERNELS
            times[kernel.site][kind] += kernel.seconds
        return dict(sorted(times.items(), key=lambda line: -sum(line[1].values())))

    @property
    def times(self) -> dict[ledger.Activity, float]:
        lines = self.lines.values()
        return {activity: sum(each[activity] for each in lines) for activity in ledger.Activity}

    def close(self) -> None:
        self._closing = _C.close_ledger()
        self._end = time.monotonic()

    def ran(self, run: Run) -> None:
        cause = f"{run.cause}, and the graph failed" if run.has_failed else run.cause
        with self._lock:
            cut = self._flushes.setdefault((run.site, cause), Flush(run.site, cause))
            cut.count += 1
            cut.operations += len(run.graph.calls)
            cut.seconds += run.end - run.ready
            totals = self._totals(run.graph, cut)
            totals.runs += 1
            totals.seconds += run.end - run.ready
            totals.last_run = run
            _add_times(totals.kernel_seconds, run.kernel_times)
            for call in totals.library_calls:
                call.count += 1
            difference = self._history.add(run)
            if run.was_compiled:
                seconds = run.ready - run.begin
                self.compilations.append(Compilation(totals.number, run.site, difference, seconds))
            times = (each - self._start for each in (run.begin, run.ready, run.end))
            self.timeline.append(Span(totals.number, cut, run.was_compiled, *times))

    def ran_at_once(self, operation: str, reason: str, site: Site) -> None:
        with self._lock:
            self._fallback(site, operation, reason).count += 1

    def _fallback(self, site: Site, operation: str, reason: str) -> Fallback:
        key = (site, operation, reason)
        return self._fallbacks.setdefault(key, Fallback(*key))

    def _totals(self, graph: Graph, cut: Flush) -> GraphTotals:
        totals = self._graphs.pop(graph.key, None)  # reinserted below, as the most recent
        if totals is None:
            library_calls = [
                self._fallback(call.site, call.name, call.fallback_reason)
                for call in graph.calls
                if call.fallback_reason is not None
            ]
            seconds = [0.0] * len(graph.kernels)
            totals = GraphTotals(next(self._numbers), graph, cut, seconds, library_calls)
        if len(self._graphs) >= MAX_GRAPHS:
            _add_kernels(self._of_older_graphs, self._graphs.pop(next(iter(self._graphs))).kernels)
        self._graphs[graph.key] = totals
        return totals


def _add_kernels(totals: KernelTotals, kernels: Iterable[KernelTime]) -> None:
    for kernel in kernels:
        blank = dataclasses.replace(kernel, count=0, seconds=0.0)
        total = totals.setdefault((kernel.site, kernel.operations), blank)
        total.count += kernel.count
        total.seconds += kernel.seconds


def _add_times(totals: list[float], times: Sequence[float]) -> None:
    for index, (begin, end) in enumerate(zip(times[::2], times[1::2], strict=True)):
        totals[index] += end - begin
