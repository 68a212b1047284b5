"""Times every OpInfo operator beside eager, and lists the losers: `python -m bench.sweep`.

OpInfo's samples are tiny, so each is enlarged until it takes eager two milliseconds or has a
million elements. Every operator runs in a process of its own, with limits on its time and memory.
One that has a loser runs in two more processes, and each of its cases takes the middle figure.
"""

import argparse
import fnmatch
import json
import math
import multiprocessing
import resource
import signal
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import OpInfo
from torch.utils._pytree import tree_leaves, tree_map_only

import quickmatch
from bench.engines import keep_freed_memory

SIZES = (1 << 11, 1 << 14, 1 << 17, 1 << 20)  # elements
ENOUGH_SECONDS = 0.002
SAMPLES = 2  # of each operator, for each dtype and layout
MAX_TURNS = 20  # glibc gives both sides fresh pages for about the first seven
SECONDS_PER_OPERATOR = 40
MEMORY_LIMIT = 12 << 30
VARIANTS = [
    (torch.float32, "contiguous"),
    (torch.float32, "transposed"),
    (torch.float32, "strided"),
    (torch.bfloat16, "contiguous"),
    (torch.float64, "contiguous"),
    (torch.int64, "contiguous"),
]
LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "strided": lambda x: torch.stack([x, x], -1)[..., 0],
}
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class Timing:
    operator: str
    case: str
    eager_ms: float
    xla_ms: float

    @property
    def gain(self) -> float:
        return self.eager_ms / self.xla_ms


def tensors_of(arguments: object) -> list[Tensor]:
    return [each for each in tree_leaves(arguments) if isinstance(each, Tensor)]


def redrawn(x: Tensor, factor: int) -> Tensor:
    """Longer along every axis, with new values from the same range. Indices reach further too."""
    shape = [size * factor if size > 1 else size for size in x.shape]
    if x.dim() == 0 or x.numel() == 0:
        return x
    if x.dtype == torch.bool:
        return torch.rand(shape) < 0.5
    if x.is_floating_point():
        finite = x.nan_to_num(0, 1, -1).double()
        return (finite.min() + torch.rand(shape) * (finite.max() - finite.min())).to(x.dtype)
    return torch.randint(int(x.min()), max(0, int(x.max())) * factor + 1, shape).to(x.dtype)


def batched(x: Tensor, factor: int) -> Tensor:
    """Repeated along its first axis, which keeps a matrix's structure and an image's size."""
    return torch.cat([x] * factor) if x.dim() > 0 else x


def enlargements(arguments: Arguments, elements: int) -> Iterator[Arguments]:
    shapes = [x.shape for x in tensors_of(arguments)]
    try:
        largest = torch.broadcast_shapes(*shapes)
    except RuntimeError:
        largest = max(shapes, key=torch.Size.numel)
    growth = elements / largest.numel()
    factor = max(1, round(growth ** (1 / sum(size > 1 for size in largest))))
    yield tree_map_only(Tensor, lambda x: redrawn(x, factor), arguments)
    first, *rest = arguments[0]
    if isinstance(first, Tensor):
        yield tree_map_only(Tensor, lambda x: batched(x, math.ceil(growth)), arguments)
        yield (batched(first, math.ceil(growth)), *rest), arguments[1]


def seconds_of(op: OpInfo, arguments: Arguments) -> float:
    start = time.perf_counter()
    result = op(*arguments[0], **arguments[1])
    quickmatch.sync()
    seconds = time.perf_counter() - start
    del result
    return seconds


def enlarged(op: OpInfo, arguments: Arguments) -> Arguments | None:
    """The sample in the first way that eager accepts, at the least size that is worth timing."""
    found = None
    for elements in SIZES:
        for candidate in enlargements(arguments, elements):
            try:
                seconds = seconds_of(op, candidate)
                if seconds > ENOUGH_SECONDS:  # the first call may have set something up
                    seconds = seconds_of(op, candidate)
            except (RuntimeError, ValueError, IndexError, AssertionError, MemoryError):
                continue
            found = candidate
            break
        if found is None or seconds > ENOUGH_SECONDS:
            break
    return found


def samples_of(op: OpInfo, dtype: torch.dtype) -> list[Arguments]:
    """A few samples, evenly spread over those that have something to enlarge."""
    every = [((s.input, *s.args), s.kwargs) for s in op.sample_inputs("cpu", dtype)]
    usable = [
        each
        for each in every
        if (tensors := tensors_of(each))
        and all(x.numel() > 0 and x.layout == torch.strided for x in tensors)
        and any(x.numel() > 1 for x in tensors)
    ]
    return usable[:: -max(1, math.ceil(len(usable) / SAMPLES))]


def to_device(x: Tensor) -> Tensor:
    storage = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).to("xla")
    return storage.as_strided(x.shape, x.stride(), x.storage_offset())


def describe(arguments: Arguments) -> str:
    text = tree_map_only(Tensor, lambda x: "x".join(map(str, x.shape)) or "scalar", arguments)
    return ", ".join([*map(str, text[0]), *(f"{key}={each}" for key, each in text[1].items())])


def timings_of(op: OpInfo, min_ms: float) -> Iterator[Timing]:
    for dtype, layout in VARIANTS:
        for sample in samples_of(op, dtype) if op.supports_dtype(dtype, "cpu") else []:
            if (found := enlarged(op, sample)) is None:
                continue
            on_host = tree_map_only(Tensor, LAYOUTS[layout], found)
            if 1e3 * seconds_of(op, on_host) < min_ms:
                continue
            moved = tree_map_only(Tensor, to_device, on_host)
            eager = ours = math.inf
            for turn in range(MAX_TURNS):  # a loser gets them all, in case it met noise
                eager = min(eager, 1e3 * seconds_of(op, on_host))
                ours = min(ours, 1e3 * seconds_of(op, moved))
                if turn > 0 and ours < 1.1 * eager:
                    break
            case = f"{str(dtype).removeprefix('torch.')} {layout} ({describe(found)})"
            yield Timing(op.full_name, case, eager, ours)


def report_to(pipe: Connection, op: OpInfo, min_ms: float) -> None:
    signal.alarm(SECONDS_PER_OPERATOR)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    try:
        for timing in timings_of(op, min_ms):
            pipe.send(timing)
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {str(error).splitlines()[0]}")


def in_own_process(op: OpInfo, min_ms: float) -> Iterator[Timing | str]:
    """Its timings, and then why it ended early, if it did."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=report_to, args=(sender, op, min_ms))
    process.start()
    sender.close()
    while True:
        try:
            yield receiver.recv()
        except EOFError:
            break
    process.join()
    if process.exitcode:
        yield f"ended by {signal.Signals(-process.exitcode).name}"


def confirmed(op: OpInfo, min_ms: float, below: float) -> list[Timing | str]:
    """A whole process can be slow on one side, by where its memory or its threads happen to be."""
    first = list(in_own_process(op, min_ms))
    if not any(isinstance(each, Timing) and each.gain < below for each in first):
        return first
    again = [each for _ in range(2) for each in in_own_process(op, min_ms)]

    def middle(timing: Timing) -> Timing:
        alike = [each for each in again if isinstance(each, Timing) and each.case == timing.case]
        return sorted([timing, *alike], key=lambda each: each.gain)[len(alike) // 2]

    return [middle(each) if isinstance(each, Timing) else each for each in first]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"], help="operators, as in `'*sort*'`")
    parser.add_argument("--min-ms", type=float, default=1, help="skip what eager does sooner")
    parser.add_argument("--below", type=float, default=0.8, help="list the cases under this gain")
    parser.add_argument("--json", type=Path, help="also write every timing to this file")
    options = parser.parse_args()
    keep_freed_memory()
    timings = []
    for op in op_db:
        if not any(fnmatch.fnmatch(op.full_name, each) for each in options.patterns):
            continue
        for each in confirmed(op, options.min_ms, options.below):
            if isinstance(each, str):
                print(f"   incomplete  {op.full_name}: {each}", flush=True)
            elif each.eager_ms >= options.min_ms:
                timings.append(each)
                if each.gain < options.below:
                    line = f"{each.gain:.2f}x {each.eager_ms:7.2f} ms {op.full_name} {each.case}"
                    print(line[:200], flush=True)
    if options.json:
        options.json.write_text(json.dumps([asdict(each) for each in timings], indent=1))
    losers = [each for each in timings if each.gain < options.below]
    print(
        f"{len(timings)} cases of {len({each.operator for each in timings})} operators:",
        f"{statistics.geometric_mean([each.gain for each in timings] or [1]):.2f}x eager;",
        f"{len(losers)} cases of {len({each.operator for each in losers})} under {options.below}x",
    )


if __name__ == "__main__":
    main()
