"""Models how well the plans would use many cores: `python -m bench.many_cores`.

A step is planned for that many threads, and its tasks are timed one at a time on this machine. The
model then shares them out as the runtime does, and adds a barrier after each kernel that is shared.
It knows nothing of memory bandwidth, or of caches that the threads would share.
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
    tasks: list[float]


class TaskTimer(_events.Listener):
    wants_task_times = True

    def __init__(self) -> None:
        self.kernels: list[Kernel] = []

    def ran(self, run: _events.Run) -> None:
        spans = zip(run.kernel_times[::2], run.kernel_times[1::2], strict=True)
        for calls, (threads, tasks), (begin, end) in zip(
            fusion.fused_calls(run.graph), run.task_times, spans, strict=True
        ):
            title = fusion.title(run.graph, calls)
            self.kernels.append(Kernel(title, threads, tasks or [end - begin]))


def barrier_seconds(threads: int) -> float:
    """One transfer each to take a task, to count it and to learn of the end, and more as the
    threads contend for those lines."""
    return LINE_TRANSFER_SECONDS * (3 + 2 * math.log2(threads)) if threads > 1 else 0.0


def makespan(kernel: Kernel) -> float:
    """Each thread takes its share from the front, and then its neighbours' from the back."""
    count, threads = len(kernel.tasks), kernel.threads
    starts = [count * thread // threads for thread in range(threads + 1)]
    shares = [collections.deque(kernel.tasks[a:b]) for a, b in itertools.pairwise(starts)]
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
    barriers = sum(barrier_seconds(kernel.threads) for kernel in kernels)
    idle: collections.Counter[tuple[str, int, int]] = collections.Counter()
    for kernel in kernels:
        key = kernel.title[:70], kernel.threads, len(kernel.tasks)
        idle[key] += makespan(kernel) - sum(kernel.tasks) / threads  # type: ignore[assignment]
    whole = busy + barriers + idle.total()
    print(
        f"{name:16}{threads:8}{len(kernels):8}{1e3 * busy * threads:9.1f}{1e3 * whole:9.2f}"
        f"{barriers / whole:10.1%}{idle.total() / whole:7.1%}",
        flush=True,
    )
    for (title, used, tasks), seconds in idle.most_common(worst):
        print(f"    {seconds / whole:5.1%} idle: {tasks} tasks on {used} threads, {title}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=DEFAULTS)
    parser.add_argument("--threads", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--worst", type=int, default=0, help="list this many kinds of kernel")
    options = parser.parse_args()
    print("modelled         threads kernels  work ms  step ms  barriers   idle")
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
