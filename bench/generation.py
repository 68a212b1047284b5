"""Greedy text generation beside llama.cpp, with random weights: `python -m bench.generation`."""

import argparse
import ctypes
import importlib
import statistics
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import torchao.quantization as ao

from bench.engines import Eager
from bench.llama_cpp_peer import LlamaCpp, write_gguf
from bench.remote import SETTLING_SECONDS, Remote
from bench.workloads import SIZES, random_llama

PROMPT_TOKENS, NEW_TOKENS, TURNS = 256, 64, 3
PRECISIONS = {  # llama.cpp quantizes the activations too
    "bfloat16": None,
    "int8": ao.Int8DynamicActivationInt8WeightConfig(),
    "int4": ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)),  # type: ignore[attr-defined]
}
ENGINES = ["llama.cpp", "stock", "compiled"]
MAX_ERROR_OVER_EAGERS = 1.5


class OnDevice:
    def __init__(self, size: str, precision: str, is_compiled: bool) -> None:
        importlib.import_module("quickmatch")
        self.imports = Eager.peak_bytes()
        ids = torch.arange(100, 104)[None]
        exact = random_llama(size).float()(ids).logits
        self.model = random_llama(size)
        if PRECISIONS[precision]:
            ao.quantize_(self.model, PRECISIONS[precision])
        # Rounding activations magnifies small differences, so float32 judges eager and us alike.
        eagers = self.model(ids).logits
        ours = self.model.to("xla")(ids.to("xla")).logits.cpu()
        self.error = float(exact.dist(ours) / exact.dist(eagers))
        if not self.error <= MAX_ERROR_OVER_EAGERS:
            raise AssertionError(f"the logits have {self.error:.2f} times eager's error")
        if is_compiled:
            self.model.forward = torch.compile(self.model.forward, backend="quickmatch")
            self.model.generation_config.cache_implementation = "static"
        # llama.cpp is given a finished file, so making the model does not count.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")

    def added_bytes(self) -> int:
        return Eager.peak_bytes() - self.imports

    def relative_error(self) -> float:
        return self.error

    def token_times(self, prompt: list[int], count: int) -> list[float]:
        times: list[float] = []
        clock = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
        ids = torch.tensor([prompt]).to("xla")
        mask = torch.ones_like(ids)
        self.model.generate(ids, attention_mask=mask, max_new_tokens=count, streamer=clock)
        return times


def report(size: str, precision: str, engines: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        path = Path(folder, "model.gguf")
        write_gguf(random_llama(size), precision, path)
        remotes = {}
        for name in engines:
            own = partial(OnDevice, size, precision, name == "compiled")
            build = partial(LlamaCpp, path) if name == "llama.cpp" else own
            remotes[name] = stack.enter_context(Remote(build, folder))
            remotes[name].ask("token_times", [1] * PROMPT_TOKENS, NEW_TOKENS)
        rates: dict[str, list[tuple[float, float]]] = {name: [] for name in engines}
        for _ in range(TURNS):
            prompt = torch.randint(30000, (PROMPT_TOKENS,)).tolist()
            for name, remote in remotes.items():
                time.sleep(SETTLING_SECONDS)
                start, first, *_, last = remote.ask("token_times", prompt, NEW_TOKENS)
                rates[name].append(
                    (PROMPT_TOKENS / (first - start), (NEW_TOKENS - 1) / (last - first))
                )
        for name, remote in remotes.items():
            prompt_rate, rate = map(statistics.median, zip(*rates[name], strict=True))
            mib = remote.ask("added_bytes") / 2**20
            error = "" if name == "llama.cpp" else f"{remote.ask('relative_error'):.2f}"
            print(
                f"{size:6}{precision:10}{name:11}{prompt_rate:8.0f}{rate:10.1f}{mib:8.0f}{error:>8}",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.generation", description=__doc__)
    for option, choices in (("sizes", SIZES), ("precisions", PRECISIONS), ("engines", ENGINES)):
        parser.add_argument(f"--{option}", nargs="+", choices=choices, default=list(choices))
    options = parser.parse_args()
    print(f"{'Tokens a second':27}{'prompt':>8}{'generate':>10}{'MiB':>8}{'error':>8}")
    for size in options.sizes:
        for precision in options.precisions:
            report(size, precision, options.engines)
