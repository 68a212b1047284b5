"""Trains a Llama of 110M weights with `fully_shard`, beside eager FSDP and DDP on Gloo."""

import argparse
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

import quickmatch
from bench.distributed import Team
from quickmatch import distributed

SEQUENCES, VOCABULARY = 6, 16000
TOLERANCE = 1e-3  # of the loss


def resident_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) << 10


def data_parallel(model: Any, device: str) -> Any:
    return DistributedDataParallel(model.to(device), gradient_as_bucket_view=True)


def sharded(model: Any, device: str) -> Any:
    mesh = dist.init_device_mesh(device, (distributed.world_size(),))
    for part in (*model.model.layers, model.model.embed_tokens, model.lm_head, model):
        fully_shard(part, mesh=mesh)
    return model


ENGINES: dict[str, tuple[str, Callable[[Any, str], Any] | None]] = {
    "eager, one process": ("cpu", None),
    "eager DDP": ("cpu", data_parallel),
    "eager FSDP": ("cpu", sharded),
    "Quickmatch DDP": ("xla", data_parallel),
    "Quickmatch FSDP": ("xla", sharded),
}


class Rank:
    def __init__(self, engine: str, length: int) -> None:
        self.device, wrap = ENGINES[engine]
        self.is_alone, self.length = wrap is None, length
        dist.init_process_group("gloo" if self.device == "cpu" else "xla")
        self.idle_bytes = resident_bytes("VmRSS")
        torch.manual_seed(0)
        sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12}
        config = LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=12, use_cache=False, **sizes)
        if self.is_alone and distributed.rank() > 0:
            return
        model = LlamaForCausalLM(config)
        self.model = wrap(model, self.device) if wrap else model
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)

    def step(self) -> tuple[float, float, int]:
        """The loss, the seconds, and the most memory that the process has added."""
        if self.is_alone and distributed.rank() > 0:
            return numpy.nan, 0, 0
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(VOCABULARY, (SEQUENCES, self.length), generator=generator)
        if not self.is_alone:
            tokens = tokens.chunk(distributed.world_size())[distributed.rank()].to(self.device)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        start = time.perf_counter()
        loss = self.model(tokens, labels=tokens).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        quickmatch.sync()
        seconds = time.perf_counter() - start
        return loss.item(), seconds, resident_bytes("VmHWM") - self.idle_bytes


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sharding", description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, choices=(2, 3), help="of one thread each")
    parser.add_argument("--length", type=int, default=128, help=f"of the {SEQUENCES} sequences")
    parser.add_argument("--turns", type=int, default=4, help="timed steps for each engine")
    parser.add_argument("--engines", nargs="+", default=list(ENGINES), choices=ENGINES)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    steps: dict[str, list[Any]] = {name: [] for name in options.engines}
    with ExitStack() as stack:
        teams = {
            name: stack.enter_context(closing(Team(options.ranks, Rank, name, options.length)))
            for name in steps
        }
        for _ in range(2 + options.turns):  # the first two compile
            for name, team in teams.items():
                losses, seconds, peaks = zip(*team.ask("step"), strict=True)
                steps[name].append((numpy.nanmean(losses), max(seconds), max(peaks)))

    print(f"{'':20}{'Step s':>8}{'MiB':>8}{'Loss error':>12}")
    expected, errors = [each[0] for each in next(iter(steps.values()))], []
    for name, rows in steps.items():
        losses, seconds, peaks = zip(*rows, strict=True)
        errors.append(numpy.abs(numpy.subtract(losses, expected)).max())
        median = statistics.median(seconds[2:])
        print(f"{name:20}{median:8.2f}{max(peaks[2:]) >> 20:8}{errors[-1]:12.0e}")
    if not numpy.max(errors) < TOLERANCE:
        sys.exit("The losses differ")


if __name__ == "__main__":
    main()
