"""Models how well the plans would use many cores: `python -m bench.many_cores`.

A step is planned for that many threads, and its tasks are timed one at a time on this machine. The
model then shares them out as the runtime does, and adds a barrier after each wave of kernels that
is shared. It knows nothing of memory bandwidth, or of caches that the threads would share.
"""

import argparse
import collections
import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from transformers import DynamicCache

import quickmatch
from bench.engines import ENGINES
from bench.workloads import WORKLOADS, random_llama
from quickmatch import _events
from quickmatch._explain import fusion

TIMED_STEPS = 5
PROMPT_TOKENS = 256
LINE_TRANSFER_SECONDS = 100e-9  # of a cache line, between two cores of one socket
GENERATION = "1.1B-token"
DEFAULTS = ["bert-infer", "resnet50-infer", "llama-train", GENERATION]


class Kernel(NamedTuple):
    title: str
    threads: int
    first_thread: int
    joins_previous: bool
    tasks: list[float]


class TaskTimer(_events.Listener):
    wants_task_times = True

    def __init__(self) -> None:
        self.kernels: list[Kernel] = []

    def ran(self, run: _events.Run) -> None:
        spans = zip(run.kernel_times[::2], run.kernel_times[1::2], strict=True)
        for calls, (threads, first, joins, tasks), (begin, end) in zip(
            fusion.fused_calls(run.graph), run.task_times, spans, strict=True
        ):
            title = fusion.title(run.graph, calls)
            self.kernels.append(Kernel(title, threads, first, joins, tasks or [end - begin]))


def barrier_seconds(threads: int) -> float:
    """One transfer each to take a task, to count it and to learn of the end, and more as the
    threads contend for those lines."""
    return LINE_TRANSFER_SECONDS * (3 + 2 * math.log2(threads)) if threads > 1 else 0.0


def waves_of(kernels: list[Kernel]) -> list[list[Kernel]]:
    starts = [index for index, kernel in enumerate(kernels) if not kernel.joins_previous]
    return [kernels[a:b] for a, b in itertools.pairwise([*starts, len(kernels)])]


def width_of(wave: list[Kernel], available: int) -> int:
    return min(available, max(kernel.first_thread + kernel.threads for kernel in wave))


def makespan(wave: list[Kernel], threads: int) -> float:
    """Each thread takes its share from the front, and then its neighbours' from the back."""
    shares: list[collections.deque[float]] = [collections.deque() for _ in range(threads)]
    for kernel in wave:
        starts = [len(kernel.tasks) * n // kernel.threads for n in range(kernel.threads + 1)]
        for thread, (a, b) in enumerate(itertools.pairwise(starts), kernel.first_thread):
            shares[thread % threads] += kernel.tasks[a:b]
    count = sum(map(len, shares))
    clocks = [(0.0, thread) for thread in range(threads)]
    for _ in range(count):
        now, thread = clocks[0]
        share = next(filter(None, shares[thread:] + shares[:thread]))
        task = share.popleft() if share is shares[thread] else share.pop()
        heapq.heapreplace(clocks, (now + task, thread))
    return max(clocks)[0]


def generate_tokens() -> Callable[[], object]:
    model = random_llama("1.1B").to("xla")

    def tokens() -> Iterator[None]:
        ids, cache = torch.arange(PROMPT_TOKENS)[None], DynamicCache(config=model.config)
        while True:
            ids = model(ids.to("xla"), cache=cache, logits_to_keep=1).logits.argmax(-1).cpu()
            yield

    return tokens().__next__


def time_kernels(step: Callable[[], object]) -> list[Kernel]:
    """The kernels of one step, each task with the least time that it took."""
    steps = []
    for _ in range(3 + TIMED_STEPS):
        timer = TaskTimer()
        _events.add(timer)
        step()
        quickmatch.sync()
        _events.remove(timer)
        steps.append(timer.kernels)
    kernels = []
    for *earlier, last in zip(*steps[-TIMED_STEPS:], strict=True):
        alike = [each.tasks for each in earlier if len(each.tasks) == len(last.tasks)]
        kernels.append(last._replace(tasks=list(map(min, zip(last.tasks, *alike, strict=True)))))
    return kernels


def report(name: str, threads: int, kernels: list[Kernel], worst: int) -> None:
    busy = sum(sum(kernel.tasks) for kernel in kernels) / threads
    waves, barriers = waves_of(kernels), 0.0
    idle: collections.Counter[tuple[str, int, int]] = collections.Counter()
    for wave in waves:
        width, tasks = width_of(wave, threads), [task for each in wave for task in each.tasks]
        barriers += barrier_seconds(width)
        key = max(wave, key=lambda kernel: sum(kernel.tasks)).title[:70], width, len(tasks)
        idle[key] += makespan(wave, width) - sum(tasks) / threads  # type: ignore[assignment]
    whole = busy + barriers + idle.total()
    print(
        f"{name:16}{threads:8}{len(kernels):8}{len(waves):6}{1e3 * busy * threads:9.1f}"
        f"{1e3 * whole:9.2f}{barriers / whole:10.1%}{idle.total() / whole:7.1%}",
        flush=True,
    )
    for (title, used, count), seconds in idle.most_common(worst):
        print(f"    {seconds / whole:5.1%} idle: {count} tasks on {used} threads, {title}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=DEFAULTS)
    parser.add_argument("--threads", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--worst", type=int, default=0, help="list this many kinds of wave")
    options = parser.parse_args()
    print("modelled         threads kernels waves  work ms  step ms  barriers   idle")
    for name in options.workloads:
        step = (
            generate_tokens() if name == GENERATION else ENGINES["quickmatch"](WORKLOADS[name]).step
        )
        own_threads = torch.get_num_threads()
        for threads in options.threads:
            torch.set_num_threads(threads)
            report(name, threads, time_kernels(step), options.worst)
        torch.set_num_threads(own_threads)


if __name__ == "__main__":
    main()
