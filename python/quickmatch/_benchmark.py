"""quickmatch.benchmark(): a timer that also works on lazy and asynchronous devices."""

import dataclasses
import math
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from quickmatch import _C, metrics
from quickmatch._units import duration

MIN_RUNS = 5
MAX_RUNS = 100_000
UNKNOWN_CACHE_BYTES = 64 << 20


@dataclasses.dataclass(frozen=True)
class Measurement:
    """The result of `benchmark`. All times are in seconds."""

    median: float
    spread: float  # the interquartile range
    compilation: float  # the extra time of the first call, and of any other call that compiled
    samples: tuple[float, ...] = dataclasses.field(repr=False)

    def __str__(self) -> str:
        return (
            f"{duration(self.median)} a call (spread {duration(self.spread)}, "
            f"{len(self.samples)} runs), and {duration(self.compilation)} to compile"
        )


class _Sample(NamedTuple):
    seconds: float
    has_compiled: bool
    own_compilation: float  # the part of `seconds` that Quickmatch spent compiling


def _compilations() -> tuple[int, int]:
    dynamo = sys.modules.get("torch._dynamo.utils")
    traced = dynamo.counters["stats"]["unique_graphs"] if dynamo else 0
    return metrics.counters().get("UncachedCompile", 0), traced


def _seconds_compiling() -> float:
    timing = metrics.timings().get("CompileTime")
    return timing.nanoseconds / 1e9 if timing else 0.0


def cache_bytes(device: torch.device) -> int:
    """The size of the last-level cache. A device that reports no properties gets the host's."""
    describe = getattr(torch.get_device_module(device), "get_device_properties", None)
    if describe is None:
        return max(_C.last_level_cache_bytes(), UNKNOWN_CACHE_BYTES)
    properties = describe(device)
    sizes = (getattr(properties, name) for name in dir(properties) if name.endswith("cache_size"))
    return max(sizes, default=0) or UNKNOWN_CACHE_BYTES


class _Timer:
    def __init__(self, function: Callable[[], Any], device: torch.device | None) -> None:
        self.function = function
        self.devices = [device] if device else []
        self.flushed: torch.Tensor | None = None
        self.compiling = 0.0

    def synchronize(self) -> None:
        for device in self.devices:
            torch.get_device_module(device).synchronize(device)

    def first_call(self) -> float:
        self.synchronize()
        start = time.perf_counter()
        result = self.function()
        found = [each.device for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        self.devices = list(dict.fromkeys(self.devices + found))
        if not self.devices:
            raise ValueError("the function returns no tensor, so say which `device` it uses")
        self.synchronize()
        seconds = time.perf_counter() - start
        self.compiling = _seconds_compiling()
        return seconds

    def start_flushing(self) -> None:
        size = 2 * cache_bytes(self.devices[0])
        self.flushed = torch.zeros(size // 4, dtype=torch.int32, device=self.devices[0])
        self.synchronize()
        self.flush()
        self.compiling = _seconds_compiling()

    def flush(self) -> None:
        if self.flushed is not None:
            self.flushed.add_(1)  # a plain fill may bypass the caches
            self.synchronize()

    def sample(self) -> _Sample:
        self.flush()
        before = _compilations()
        start = time.perf_counter()
        result = self.function()
        self.synchronize()  # a lazy device computes only what is still referenced
        seconds = time.perf_counter() - start
        del result
        if _compilations() == before:
            return _Sample(seconds, False, 0.0)
        earlier, self.compiling = self.compiling, _seconds_compiling()
        return _Sample(seconds, True, self.compiling - earlier)

    def samples(self, seconds: float, min_count: int) -> Iterator[_Sample]:
        """Samples for `seconds`, and until `min_count` calls have run without compiling.

        If calls keep compiling, it gives up after four times `min_count` calls.
        """
        deadline, clean = time.perf_counter() + seconds, 0
        for count in range(MAX_RUNS):
            if time.perf_counter() >= deadline and (clean >= min_count or count >= 4 * min_count):
                return
            sample = self.sample()
            clean += not sample.has_compiled
            yield sample


def benchmark(
    fn: Callable[[], Any],
    device: torch.device | str | None = None,
    *,
    seconds: float = 0.5,
    warmup: float = 0.05,
    flush_cache: bool = False,
) -> Measurement:
    """Times `fn()` until its work on `device` is done, again and again for about `seconds`.

    `fn` must return its results, because a lazy device skips results that nothing refers to. By
    default, `device` is the device of those results. With `flush_cache`, the device's memory caches
    are emptied before each call.
    """
    if not callable(fn):
        raise TypeError(f"expected a function to call, but got a {type(fn).__name__}")
    if not (0 <= seconds < math.inf and 0 <= warmup < math.inf):
        raise ValueError(f"`seconds` and `warmup` are times, but are {seconds} and {warmup}")
    timer = _Timer(fn, None if device is None else torch.device(device))
    first = timer.first_call()
    if flush_cache:
        timer.start_flushing()
    warming = list(timer.samples(warmup, 1))
    timed = list(timer.samples(seconds, MIN_RUNS))

    times = [each.seconds for each in timed if not each.has_compiled]
    if len(times) < 2:
        warnings.warn("the function compiles something new at each call", stacklevel=2)
        times = [each.seconds - each.own_compilation for each in timed]
    low, median, high = statistics.quantiles(times, n=4, method="inclusive")
    slow = [first, *(each.seconds for each in warming + timed if each.has_compiled)]
    compilation = sum(max(each - median, 0.0) for each in slow)
    return Measurement(median, high - low, compilation, tuple(times))


def for_inductor(_: Any, fn: Callable[[], Any], *, warmup: int, rep: int, **__: Any) -> float:
    """`benchmark` with the interface of Inductor's benchmarker, whose times are in milliseconds."""
    return 1e3 * benchmark(fn, "xla", seconds=rep / 1e3, warmup=warmup / 1e3).median
