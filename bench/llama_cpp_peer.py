"""llama.cpp on a Llama of random weights, through the C interface that llama-cpp-python builds."""

import ctypes
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy
import torch

from bench.engines import Eager

FILE_TYPES = {
    "int8": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0,
    "int4": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0,
}
CONTEXT = 1024


@llama_cpp.llama_log_callback
def _ignore(*_: object) -> None:
    pass


def write_gguf(model: Any, precision: str, path: Path) -> None:
    """Saves a bfloat16 model of transformers, with all its matrices quantized to `precision`."""
    llama_cpp.llama_log_set(_ignore, None)
    config, plain = model.config, path.with_suffix(".bfloat16")
    writer = gguf.GGUFWriter(plain, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(CONTEXT)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        own = names.get_name(name, try_suffixes=[".weight"])
        if weight.dim() == 1:
            writer.add_tensor(own, weight.float().numpy())
        else:
            bits = weight.view(torch.uint16).numpy()
            writer.add_tensor(own, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    if precision not in FILE_TYPES:
        plain.rename(path)
        return
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.pure = FILE_TYPES[precision], True
    if llama_cpp.llama_model_quantize(bytes(plain), bytes(path), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp could not quantize {plain}")
    plain.unlink()


class LlamaCpp:
    def __init__(self, path: Path) -> None:
        self.imports = Eager.peak_bytes()
        llama_cpp.llama_log_set(_ignore, None)
        loading = llama_cpp.llama_model_default_params()
        loading.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE  # a mapped file would count twice
        model = llama_cpp.llama_model_load_from_file(bytes(path), loading)
        running = llama_cpp.llama_context_default_params()
        running.n_ctx = CONTEXT
        running.n_threads = running.n_threads_batch = torch.get_num_threads()
        self.context = llama_cpp.llama_init_from_model(model, running)
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def added_bytes(self) -> int:
        return Eager.peak_bytes() - self.imports

    def _tokens(self, tokens: list[int]) -> Iterator[int]:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), True)
        while True:
            array = (llama_cpp.llama_token * len(tokens))(*tokens)
            if llama_cpp.llama_decode(
                self.context, llama_cpp.llama_batch_get_one(array, len(array))
            ):
                raise RuntimeError("llama.cpp could not decode")
            logits = llama_cpp.llama_get_logits_ith(self.context, -1)
            tokens = [int(numpy.ctypeslib.as_array(logits, [self.vocabulary]).argmax())]
            yield tokens[0]

    def token_times(self, prompt: list[int], count: int) -> list[float]:
        times = [time.perf_counter()]
        times += [
            time.perf_counter() for _ in zip(range(count), self._tokens(prompt), strict=False)
        ]
        return times
