"""Chats with a small language model on the xla device, and streams its replies.

The default model, HuggingFaceTB/SmolLM2-135M-Instruct, is downloaded on first use (270 MB).
"""

import argparse
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import quickmatch  # noqa: F401

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def quantize(model: Any, scheme: str) -> None:
    import torchao.quantization as ao

    if scheme == "int8":
        ao.quantize_(model, ao.Int8WeightOnlyConfig())
    else:
        int4 = torch.int4  # type: ignore[attr-defined]
        ao.quantize_(model, ao.Int8DynamicActivationIntxWeightConfig(int4, ao.PerGroup(32)))


def typed_questions() -> Iterator[str]:
    while True:
        try:
            question = input("> ").strip()
        except (EOFError, KeyboardInterrupt):
            print()
            return
        if question:
            yield question


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="*", help="by default, type them; Ctrl-D ends the chat")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--tokens", type=int, default=256, help="at most, in each reply")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    if tokenizer.chat_template is None:
        parser.error(f"{options.model} has no chat template: name an instruction-tuned model")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    if options.quantize:
        quantize(model, options.quantize)
    model.to("xla")

    messages: list[dict[str, str]] = []
    tokens, seconds = 0, 0.0
    for question in options.questions or typed_questions():
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        ).to("xla")
        streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        start = time.perf_counter()
        text = model.generate(**prompt, max_new_tokens=options.tokens, streamer=streamer)
        reply = text[0, prompt["input_ids"].shape[1] :].tolist()
        seconds += time.perf_counter() - start
        tokens += len(reply)
        answer = tokenizer.decode(reply, skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer})
    if tokens:
        print(f"{tokens} tokens, {tokens / seconds:.1f} a second", file=sys.stderr)


if __name__ == "__main__":
    main()
