"""Times data-parallel training beside eager DistributedDataParallel on Gloo, in one run."""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from bench.engines import Eager, Quickmatch
from bench.measure import CHECKED_STEPS, Figures, is_right, relative_error
from bench.remote import PROCESSES, silence
from bench.workloads import WORKLOADS, Batch
from quickmatch import distributed, metrics
from quickmatch.distributed import process_group  # noqa: F401


class EagerReplica(Eager):
    label = "eager DDP"
    backend = "gloo"

    def prepare(self) -> Callable[..., Tensor]:
        dist.init_process_group(self.backend)
        return DistributedDataParallel(self.module, gradient_as_bucket_view=True)

    def run(self, batch: Batch) -> Tensor:
        shares = (x.chunk(distributed.world_size())[distributed.rank()] for x in batch)
        return super().run(tuple(shares))

    def turn(self) -> tuple[float, float]:
        """The seconds that one step takes, and how many of them go to Quickmatch's collectives."""
        metrics.clear()
        start = time.perf_counter()
        self.step()
        seconds, waited = time.perf_counter() - start, metrics.timings().get("CollectiveTime")
        return seconds, waited.nanoseconds / 1e9 if waited else 0


class WrappedReplica(EagerReplica, Quickmatch):
    label = "Quickmatch DDP"
    backend = "xla"


class AveragingReplica(WrappedReplica):
    label = "Quickmatch all-reduce"

    def prepare(self) -> Callable[..., Tensor]:
        return self.module

    def run(self, batch: Batch) -> Tensor:
        loss = super().run(batch)
        distributed.average_gradients(self.module.parameters())
        return loss


class ShardedReplica(WrappedReplica):
    label = "Quickmatch ZeRO-1"

    def prepare(self) -> Callable[..., Tensor]:
        assert isinstance(self.workload.optimizer, partial)
        trained = [p for p in self.module.parameters() if p.requires_grad]
        kind, settings = self.workload.optimizer.func, self.workload.optimizer.keywords
        self.optimizer = distributed.ZeroOptimizer(trained, kind, **settings)
        return self.module


REPLICAS = (EagerReplica, AveragingReplica, WrappedReplica, ShardedReplica)


def replica(kind: type[EagerReplica], workload: str) -> EagerReplica:
    return kind(WORKLOADS[workload])


def serve(index: int, make: Callable[[], Any], pipes: list[Connection]) -> None:
    silence()
    engine = make()
    for method, *arguments in iter(pipes[index].recv, None):
        pipes[index].send(getattr(engine, method)(*arguments))


class Team:
    """One engine's ranks, each in a process of its own."""

    def __init__(self, size: int, make: Callable[..., Any], *arguments: Any) -> None:
        self.pipes, theirs = zip(*(PROCESSES.Pipe() for _ in range(size)), strict=True)
        arguments = (partial(make, *arguments), theirs)
        ranks = distributed.launch(
            serve, arguments, processes=size, start_method="forkserver", join=False
        )
        assert ranks
        self.ranks = ranks

    def ask(self, *request: object) -> list[Any]:
        for pipe in self.pipes:
            pipe.send(request)
        for pipe in self.pipes:
            while not pipe.poll(0.5):
                self.ranks.join(0)  # raises if a rank has failed
        return [pipe.recv() for pipe in self.pipes]

    def close(self) -> None:
        for pipe, process in zip(self.pipes, self.ranks.processes, strict=True):
            if process.is_alive():
                pipe.send(None)
        self.ranks.join()


def loopback_bytes() -> int:
    return int(Path("/proc/net/dev").read_text().split("lo:")[1].split()[0])


def measure(workload: str, size: int, turns: int) -> dict[str, dict[str, Any]]:
    teams, losses = {}, {}
    samples: dict[str, list[tuple[float, float, float]]] = {kind.label: [] for kind in REPLICAS}
    with ExitStack() as stack:
        for kind in REPLICAS:
            teams[kind.label] = Team(size, replica, kind, workload)
            stack.callback(teams[kind.label].close)
        for label, team in teams.items():
            losses[label] = numpy.stack([a[1] for a in team.ask("first_steps", CHECKED_STEPS)])
        for _ in range(turns):
            for label, team in teams.items():
                before = loopback_bytes()
                seconds, waits = zip(*team.ask("turn"), strict=True)
                sent = (loopback_bytes() - before) / size
                # The rank that waited least was not waiting for another to catch up.
                samples[label].append((max(seconds), min(waits), sent))
        peaks = {label: max(team.ask("peak_bytes")) for label, team in teams.items()}

    results = {}
    for label, rows in samples.items():
        seconds, waits, sent_bytes = zip(*rows, strict=True)
        error = relative_error(losses[label], losses[EagerReplica.label])
        results[label] = {
            "step_seconds": statistics.median(seconds),
            "spread": (max(seconds) - min(seconds)) / statistics.median(seconds),
            "collective_seconds": statistics.median(waits),
            "sent_bytes": statistics.median(sent_bytes),
            "peak_bytes": peaks[label],
            "error": error,
            "is_right": is_right(Figures(0, error), WORKLOADS[workload]),
        }
    return results


def table(results: dict[str, dict[str, Any]]) -> str:
    baseline = results[EagerReplica.label]["step_seconds"]
    columns = ("Step ms", "Spread", "Speed-up", "In Gloo ms", "Sent MB", "MiB", "Error")
    lines = [" " * 22 + "".join(f"{name:>11}" for name in columns)]
    for label, own in results.items():
        cells = (
            f"{own['step_seconds'] * 1e3:.0f}",
            f"{own['spread']:.0%}",
            f"{baseline / own['step_seconds']:.2f}x",
            f"{own['collective_seconds'] * 1e3:.0f}" if own["collective_seconds"] else "",
            f"{own['sent_bytes'] / 1e6:.1f}",
            f"{own['peak_bytes'] >> 20}",
            f"{own['error']:.0e}",
        )
        lines.append(f"{label:22}" + "".join(f"{cell:>11}" for cell in cells))
    return "\n".join(lines)


def main(arguments: list[str] | None = None) -> None:
    trained = [name for name, each in WORKLOADS.items() if each.optimizer]
    trained.remove("recurrent-train")  # its batch does not split along its first dimension
    parser = argparse.ArgumentParser(prog="python -m bench.distributed", description=__doc__)
    parser.add_argument("workload", nargs="?", default="gpt2-train", choices=trained)
    parser.add_argument("--ranks", type=int, default=2, choices=(2, 4), help="of one thread each")
    parser.add_argument("--turns", type=int, default=11, help="timed steps for each engine")
    parser.add_argument("--output", type=Path, default=Path("build/bench"), help="for the JSON")
    options = parser.parse_args(arguments)
    if options.turns < 1:
        parser.error("--turns must be at least 1")

    os.environ["OMP_NUM_THREADS"] = "1"
    results = measure(options.workload, options.ranks, options.turns)
    print(f"{options.workload}, its batch split among {options.ranks} ranks of one thread\n")
    print(table(results))
    options.output.mkdir(parents=True, exist_ok=True)
    saved = {"workload": options.workload, "ranks": options.ranks, "engines": results}
    (options.output / "distributed.json").write_text(json.dumps(saved, indent=1) + "\n")
    if wrong := [label for label, own in results.items() if not own["is_right"]]:
        sys.exit(f"The losses differ from eager's with {', '.join(wrong)}")


if __name__ == "__main__":
    main()
