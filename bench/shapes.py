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

from bench.engines import Eager, keep_freed_memory
from bench.peak import measure_peak
from bench.remote import SETTLING_SECONDS, Remote

DECODERS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
BILLION = {  # the sizes of TinyLlama 1.1B
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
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

    peak_bytes = staticmethod(Eager.peak_bytes)

    def weight_bytes(self) -> int:
        """The bytes read for each token: all weights but the embedding, which gives one row."""
        unread = self.model.get_input_embeddings().weight
        return sum(each.nbytes for each in self.model.parameters() if each is not unread)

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


def load_billion(device: str) -> Any:
    """A Llama, filled one tensor at a time so that peak memory holds one copy of the weights."""
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**BILLION)).bfloat16()
    noise = (torch.randn(1 << 20) * 0.02).bfloat16()
    state: dict[str, torch.Tensor] = {}
    for name, blank in model.state_dict().items():
        values = noise.roll(len(state)).repeat(blank.numel() // len(noise) + 1)[: blank.numel()]
        state[name] = (values.view(blank.shape) + (blank.dim() == 1)).to(device)
    model.load_state_dict(state, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    return model.eval()


@contextmanager
def sides(*loads: Callable[[], Any]) -> Iterator[Callable[..., list[Any]]]:
    """Yields a function that calls a method on eager's `Side`, and then on Quickmatch's."""
    with (
        tempfile.TemporaryDirectory() as cache,
        Remote(partial(Side, "cpu", loads[0]), cache) as eager,
        Remote(partial(Side, "xla", loads[-1]), cache) as own,
    ):

        def both(method: str, *arguments: object) -> list[Any]:
            answers = []
            for side in (eager, own):
                time.sleep(SETTLING_SECONDS)
                answers.append(side.ask(method, *arguments))
            return answers

        both("peak_bytes")  # waits for both to load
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


def report_billion() -> None:
    bandwidth = measure_peak("bytes")
    print(f"Llama of 1.1 billion in bfloat16; memory reads at {bandwidth / 1e9:.1f} GB/s")
    with sides(partial(load_billion, "cpu"), partial(load_billion, "xla")) as both:
        both("generate", list(range(100, 108)), 4, "greedy")
        # The difference of two runs leaves out the prompt.
        short, long = (both("generate", list(range(100, 116)), n, "greedy") for n in (1, 33))
        eager, own = (32 / (b[0] - a[0]) for a, b in zip(short, long, strict=True))
        share = own * both("weight_bytes")[0] / bandwidth
        row("  tokens a second", eager, own, f"{share:.0%} of the bandwidth")
        row("  peak GiB", *(peak / 2**30 for peak in both("peak_bytes")))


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


PARTS = {"generation": report_generation, "billion": report_billion, "lengths": report_lengths}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.shapes", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"by default all: {', '.join(PARTS)}")
    parts = parser.parse_args().parts or list(PARTS)
    if unknown := [part for part in parts if part not in PARTS]:
        parser.error(f"'{unknown[0]}' is not one of {', '.join(PARTS)}")
    print(f"{'':44}{'eager':>9}{'Quickmatch':>12}{'ratio':>8}")
    for part in parts:
        PARTS[part]()
