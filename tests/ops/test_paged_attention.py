"""Paged attention and the cache's write, against attention over each sequence by itself."""

import math

import pytest
import torch
import transformers

import quickmatch
from examples import paged_decoding
from quickmatch.ops import paged_attention, write_to_cache
from quickmatch.paged_cache import ATTENTION, PagedCache
from support import count

DEVICES = ["cpu", "xla"]


def problem(lengths, tokens=1, heads=4, kv_heads=2, dim=24, block_size=16, dtype=torch.float32):
    """The arguments, and the result in float64. Unused slots hold NaN, unused entries -1."""
    counts = [-(-length // block_size) for length in lengths]
    free = torch.randperm(sum(counts) + 3).tolist()
    caches = torch.full((2, len(free), block_size, kv_heads, dim), math.nan, dtype=dtype)
    tables = torch.full((len(lengths), max(counts) + 1), -1)
    query = torch.randn(len(lengths), tokens, heads, dim).to(dtype)
    expected = torch.zeros(query.shape, dtype=torch.float64)
    for index, length in enumerate(lengths):
        tables[index, : counts[index]] = torch.tensor([free.pop() for _ in range(counts[index])])
        places = torch.arange(length)
        own = torch.randn(2, length, kv_heads, dim).to(dtype)
        caches[:, tables[index, places // block_size], places % block_size] = own
        keys, values = own.double().repeat_interleave(heads // kv_heads, 2)
        for token in range(tokens if length else 0):
            seen = length - tokens + token + 1
            scores = torch.einsum("hd,khd->hk", query[index, token].double(), keys[:seen])
            weights = (scores / math.sqrt(dim)).softmax(-1)
            expected[index, token] = torch.einsum("hk,khd->hd", weights, values[:seen])
    return [query, *caches, tables, torch.tensor(lengths)], expected


CASES = {
    "grouped": {"lengths": [1, 16, 17, 0, 100]},
    "one head each": {"lengths": [40, 3], "heads": 3, "kv_heads": 3, "dim": 7},
    "one key head": {"lengths": [33], "heads": 12, "kv_heads": 1},
    "blocks of one": {"lengths": [9, 30], "block_size": 1},
    "odd blocks": {"lengths": [1300, 5, 700], "block_size": 7},
    "huge blocks": {"lengths": [2100, 600], "block_size": 1024},
    "long and wide": {"lengths": [1500, 90], "heads": 16, "kv_heads": 4, "dim": 128},
    "short chunk": {"lengths": [3, 50, 0], "tokens": 3},
    "long chunk": {"lengths": [40, 75, 0], "tokens": 40},
    "bfloat16": {"lengths": [600, 31], "dim": 64, "dtype": torch.bfloat16},
    "float16": {"lengths": [70, 31], "tokens": 20, "dtype": torch.float16},
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_each_sequence_sees_its_own_tokens(device, case):
    arguments, expected = problem(**CASES[case])
    with quickmatch.mode("strict"):
        actual = paged_attention(*(each.to(device) for each in arguments))
    torch.testing.assert_close(actual.cpu(), expected.to(arguments[0].dtype))


@pytest.mark.parametrize("device", DEVICES)
def test_a_query_without_tokens_a_scale_and_narrow_types(device):
    (query, keys, values, tables, lengths), expected = problem([20, 45], dtype=torch.bfloat16)
    arguments = (query[:, 0].float() * 2, keys, values, tables.int(), lengths.int())
    actual = paged_attention(*(each.to(device) for each in arguments), scale=0.5 / math.sqrt(24))
    torch.testing.assert_close(actual.cpu(), expected[:, 0].float())


def test_lengths_and_tables_are_data():
    arguments, _ = problem([64, 64])
    on_device = [each.to("xla") for each in arguments[:3]]
    for step, lengths in enumerate([[64, 1], [5, 33], [0, 64]]):
        indices = (arguments[3].roll(step, 0), torch.tensor(lengths))
        compiled = count("UncachedCompile")
        actual = paged_attention(*on_device, *(each.to("xla") for each in indices)).cpu()
        torch.testing.assert_close(actual, paged_attention(*arguments[:3], *indices))
        assert step == 0 or count("UncachedCompile") == compiled


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("argument", "place", "value", "complaint"),
    [
        (3, (1, 1), 99, "sequence 1's block 99 is out of range"),
        (3, (0, 0), -1, "sequence 0's block -1 is out of range"),
        (4, 1, 49, "sequence 1 has the length 49"),
        (4, 0, -3, "sequence 0 has the length -3"),
        (4, 0, 1, "sequence 0 has the length 1"),
    ],
)
def test_a_bad_block_or_length_raises(device, argument, place, value, complaint):
    arguments, _ = problem([10, 20], tokens=2)
    arguments[argument][place] = value
    with pytest.raises(IndexError, match=complaint):
        paged_attention(*(each.to(device) for each in arguments)).cpu()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("argument", range(5))
def test_a_misfit_raises_at_the_call(device, argument):
    arguments = [each.to(device) for each in problem([10, 20])[0]]
    arguments[argument] = arguments[argument][..., None].expand(*arguments[argument].shape, 2)
    with pytest.raises(ValueError, match="expected"):
        paged_attention(*arguments)


def test_there_is_no_gradient():
    query, *rest = (each.to("xla") for each in problem([10])[0])
    with pytest.raises(RuntimeError, match="paged_attention is not implemented"):
        paged_attention(query.requires_grad_(), *rest).sum().backward()


@pytest.mark.parametrize("device", DEVICES)
def test_a_write_fills_its_slots_and_a_bad_one_fills_none(device):
    caches = [torch.zeros(8, 4, 2, 3, dtype=torch.bfloat16, device=device) for _ in range(2)]
    quickmatch.sync()
    updates, slots = torch.randn(2, 2, 1, 2, 3), torch.tensor([[30], [5]])
    write_to_cache(*updates.to(device), *caches, slots.to(device))
    with pytest.raises(IndexError, match="slot 32 is out of range"):
        write_to_cache(*-updates.to(device), *caches, (slots + 2).to(device))
        quickmatch.sync()
    for cache, update in zip(caches, updates, strict=True):
        expected = torch.zeros(32, 2, 3).index_put((slots,), update)
        assert torch.equal(cache.cpu().flatten(0, 1), expected.bfloat16())


def small_llama(**options):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 200}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, **options).eval()


def test_a_paged_llama_decodes_as_generate_does():
    prompts = [[5, 9, 7], list(range(10, 40))]
    eager = small_llama()
    expected = [
        eager.generate(torch.tensor([each]), max_new_tokens=20, eos_token_id=None)[0, -20:].tolist()
        for each in prompts
    ]
    with quickmatch.mode("strict"):
        model = small_llama(attn_implementation=ATTENTION).to("xla")
        assert paged_decoding.decode(model, prompts, 20) == expected


def test_a_full_cache_refuses_a_step_and_takes_it_after_a_release():
    cache = PagedCache(blocks=3, block_size=4)
    cache.extend(["a", "b"], torch.zeros(2, 4))
    with pytest.raises(torch.OutOfMemoryError, match="1 free blocks, and this step needs 2"):
        cache.extend(["a", "b"], torch.zeros(2, 1))
    cache.release("a")
    assert cache.extend(["b"], torch.zeros(1, 5))["position_ids"].tolist() == [[4, 5, 6, 7, 8]]
