"""Whole models whose shapes keep changing, beside eager: `python -m bench.shapes [PART...]`."""

import argparse
import importlib
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers as hf

from bench.engines import keep_freed_memory
from bench.remote import SETTLING_SECONDS, Remote

DECODERS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SMALL: dict[str, Any] = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
}
ARCHITECTURES: dict[str, Callable[[], Any]] = {
    "Mixtral, 2 of 8 experts": partial(
        hf.AutoModelForCausalLM.from_config, hf.MixtralConfig(**SMALL, intermediate_size=1024)
    ),
    "Mistral, a window of 64": partial(
        hf.AutoModelForCausalLM.from_config,
        hf.MistralConfig(**SMALL, intermediate_size=2048, sliding_window=64),
    ),
    "flan-t5-base": partial(hf.AutoModelForSeq2SeqLM.from_pretrained, "google/flan-t5-base"),
}
TEXT = (
    "The river rises in the hills to the north, and for its first miles it is hardly more than a "
    "ditch between fields. Below the old mill it gathers three streams, and by the time that it "
    "reaches the town it is wide enough for barges, which once carried grain down to the sea. "
)
# Batch size and options of `generate`.
STYLES: dict[str, tuple[int, dict[str, Any]]] = {
    "greedy": (1, {}),
    "sampling": (1, {"do_sample": True, "top_p": 0.9}),
    "4 beams": (1, {"num_beams": 4}),
    "padded batch of 4": (4, {}),
}


class Side:
    """A model on one device. On the CPU it is tuned as in the other benchmarks."""

    def __init__(self, device: str, load: Callable[[], Any]) -> None:
        if device == "cpu":
            keep_freed_memory()
        else:
            importlib.import_module("quickmatch")
        hf.utils.logging.disable_progress_bar()
        torch.manual_seed(0)
        self.device = device
        self.model = load().to(device)
        self.optimizer: torch.optim.Optimizer | None = None

    def wait(self) -> None:
        """Returns once the model has loaded."""

    def generate(self, prompt: list[int], tokens: int, style: str) -> tuple[float, list[list[int]]]:
        batch, options = STYLES[style]
        ids = torch.tensor([prompt] * batch)
        mask = torch.arange(len(prompt)) >= torch.arange(batch)[:, None]
        start = time.perf_counter()
        result = self.model.generate(
            ids.to(self.device),
            attention_mask=mask.long().to(self.device),
            max_new_tokens=tokens,
            eos_token_id=None,
            pad_token_id=0,
            **{"do_sample": False, **options},
        ).tolist()
        return time.perf_counter() - start, result

    def serve(self, seed: int) -> tuple[float, list[list[int]]]:
        generator = torch.Generator().manual_seed(seed)
        lengths = torch.randint(8, 129, (16,), generator=generator).tolist()
        prompts = [torch.randint(1000, (n,), generator=generator).tolist() for n in lengths]
        # By default, eager would spend seconds filling a cache of most of the machine's memory.
        batching = hf.ContinuousBatchingConfig(num_blocks=48 if self.device == "cpu" else None)
        settings = hf.GenerationConfig(max_new_tokens=64, eos_token_id=-1)
        start = time.perf_counter()
        outputs = self.model.generate_batch(prompts, settings, batching, progress_bar=False)
        return time.perf_counter() - start, [each.generated_tokens for each in outputs.values()]

    def run_batches(self, seeds: range, trains: bool) -> tuple[float, float]:
        """The seconds for one batch of 8 for each seed, and the mean of their losses."""
        if trains and not self.optimizer:
            fused = self.device == "cpu" or None
            self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=fused)
        batches = [padded_batch(seed) for seed in seeds]
        start, total = time.perf_counter(), 0.0
        for batch in batches:
            with torch.set_grad_enabled(trains):
                loss = self.model(**{k: v.to(self.device) for k, v in batch.items()}).loss
            if self.optimizer:
                loss.backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
            total += loss.item()
        return time.perf_counter() - start, total / len(seeds)


def padded_batch(seed: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    longest = int(torch.randint(8, 129, (), generator=generator))
    lengths = torch.randint(longest // 2, longest + 1, (8, 1), generator=generator)
    mask = (torch.arange(int(lengths.max())) < lengths).long()
    ids = torch.randint(1000, 30000, mask.shape, generator=generator) * mask
    return {"input_ids": ids, "attention_mask": mask, "labels": ids[:, 0] % 2}


@contextmanager
def sides(load: Callable[[], Any]) -> Iterator[Callable[..., list[Any]]]:
    """Yields a function that calls a method on eager's `Side`, and then on Quickmatch's."""
    with (
        tempfile.TemporaryDirectory() as cache,
        Remote(partial(Side, "cpu", load), cache) as eager,
        Remote(partial(Side, "xla", load), cache) as own,
    ):

        def both(method: str, *arguments: object) -> list[Any]:
            answers = []
            for side in (eager, own):
                time.sleep(SETTLING_SECONDS)
                answers.append(side.ask(method, *arguments))
            return answers

        both("wait")
        yield both


def row(name: str, eager: float, own: float, note: str = "") -> None:
    print(f"{name:44}{eager:9.2f}{own:12.2f}{own / eager:8.2f}  {note}", flush=True)


def report_generation() -> None:
    for name in DECODERS:
        text = hf.AutoTokenizer.from_pretrained(name)(TEXT * 4).input_ids
        print(name)
        with sides(partial(hf.AutoModelForCausalLM.from_pretrained, name, dtype="float32")) as both:
            for style in STYLES:
                tokens = 128 if style == "greedy" else 48
                (eager, _), (own, _) = both("generate", text[:8], tokens, style)
                if style == "greedy":
                    row("  first call, seconds", eager, own)
                (eager, expected), (own, got) = both("generate", text[: tokens + 12], tokens, style)
                if style != "sampling" and got != expected:
                    raise SystemExit(f"Quickmatch's tokens differ from eager's with {style}")
                row(f"  {style}, steps a second", tokens / eager, tokens / own)


def report_architectures() -> None:
    print("Other architectures, greedy")
    for name, load in ARCHITECTURES.items():
        with sides(load) as both:
            both("generate", list(range(100, 140)), 48, "greedy")
            (eager, expected), (own, got) = both("generate", list(range(200, 248)), 64, "greedy")
        if got != expected:
            raise SystemExit(f"Quickmatch's tokens differ from eager's with {name}")
        row(f"  {name}, steps a second", 64 / eager, 64 / own)


def report_batching() -> None:
    print(f"{DECODERS[1]}, generate_batch of 16 prompts of 8 to 128 tokens")
    load = partial(hf.AutoModelForCausalLM.from_pretrained, DECODERS[1], dtype="float32")
    with sides(load) as both:
        both("serve", 0)
        (eager, expected), (own, got) = both("serve", 1)
    if got != expected:
        raise SystemExit("Quickmatch's tokens differ from eager's in continuous batching")
    row("  tokens a second", 16 * 64 / eager, 16 * 64 / own)


def report_lengths() -> None:
    print(f"{ENCODER}, 200 batches of 8 with 8 to 128 tokens, from a cold cache")
    load = partial(hf.AutoModelForSequenceClassification.from_pretrained, ENCODER)
    for name, trains in (("inference", False), ("fine-tuning", True)):
        with sides(load) as both:
            turns = [both("run_batches", range(n, n + 20), trains) for n in range(0, 200, 20)]
        (eager, expected), (own, got) = torch.tensor(turns).sum(0).tolist()
        if abs(got / expected - 1) > 5e-3:
            raise SystemExit(f"Quickmatch's losses differ from eager's in {name}")
        row(f"  {name}, seconds", eager, own)


PARTS = {
    "generation": report_generation,
    "architectures": report_architectures,
    "batching": report_batching,
    "lengths": report_lengths,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.shapes", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"by default all: {', '.join(PARTS)}")
    parts = parser.parse_args().parts or list(PARTS)
    if unknown := [part for part in parts if part not in PARTS]:
        parser.error(f"'{unknown[0]}' is not one of {', '.join(PARTS)}")
    print(f"{'':44}{'eager':>9}{'Quickmatch':>12}{'ratio':>8}")
    for part in parts:
        PARTS[part]()
