"""Attention for the continuous batching of Hugging Face's transformers. This imports transformers.

Without flash attention, transformers packs all requests into one sequence under a dense mask, whose
shape is new at every step. Here a decoding step reads the paged cache in place, with shapes that
rarely change, and each prompt attends to its own keys alone.
"""

import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from quickmatch import _C, ops

ATTENTION = "quickmatch_batched"
MEMORY_SHARE = 0.25  # of what the process may use, for the cache, unless the user sets its size
KEY_MULTIPLE = 64  # padded lengths are rounded up to this

_sdpa = AttentionInterface()["sdpa"]


class _Sequence(NamedTuple):
    queries: range
    keys: range


@dataclasses.dataclass
class _Run:
    """A prompt, or neighbouring sequences with one query each."""

    queries: slice
    keys: slice | Tensor  # for the latter, their positions as [sequences, padded length]
    mask: Tensor | None


def _sequences(query_ends: Tensor, key_ends: Tensor) -> list[_Sequence]:
    queries, keys = (
        itertools.starmap(range, itertools.pairwise(ends.tolist()))
        for ends in (query_ends, key_ends)
    )
    return [each for each in map(_Sequence, queries, keys) if each.queries]  # the rest is padding


def _runs(sequences: list[_Sequence], window: int | None, device: torch.device) -> Iterator[_Run]:
    for is_decoding, group in itertools.groupby(sequences, lambda each: len(each.queries) == 1):
        members = list(group)
        if is_decoding:
            starts, ends = torch.tensor([[each.keys.start, each.keys.stop] for each in members]).T
            width = math.ceil(int((ends - starts).max()) / KEY_MULTIPLE) * KEY_MULTIPLE
            positions = starts[:, None] + torch.arange(width)
            yield _Run(
                slice(members[0].queries.start, members[-1].queries.stop),
                positions.minimum(ends[:, None] - 1).to(device),
                (positions < ends[:, None])[:, None, None].to(device),
            )
            continue
        for queries, keys in members:
            mask = None
            if len(queries) < len(keys) or len(keys) > (window or math.inf):
                positions = torch.arange(len(keys), device=device)
                distances = positions[-len(queries) :, None] - positions
                mask = (distances >= 0) & (distances < (window or len(keys)))
            yield _Run(slice(queries.start, queries.stop), slice(keys.start, keys.stop), mask)


def _paging(sequences: list[_Sequence], tables: Tensor, page: int) -> list[Tensor]:
    """The slots of the new tokens, the block tables as far as they are in use, and the lengths."""
    lengths = torch.tensor([len(each.keys) for each in sequences])
    used = tables.cpu()[: len(sequences), : math.ceil(int(lengths.max()) / page)].long()
    slots = used[torch.arange(len(sequences)), (lengths - 1) // page] * page + (lengths - 1) % page
    return [each.to(tables.device) for each in (slots, used, lengths)]


def _once_per_step(key_ends: Tensor, make: Callable[[], Any]) -> Any:
    """The layers of one kind share that tensor, which is new at each step."""
    if not hasattr(key_ends, "_quickmatch_plan"):
        key_ends._quickmatch_plan = make()  # type: ignore[attr-defined]
    return key_ends._quickmatch_plan  # type: ignore[attr-defined]


def _attend_to_run(run: _Run, query: Tensor, key: Tensor, value: Tensor, scale: Any) -> Tensor:
    """Takes and gives [tokens, heads, depth]."""
    batch_dim = 1 if isinstance(run.keys, Tensor) else 0
    query = query[run.queries].unsqueeze(batch_dim)
    key, value = (x[run.keys] if batch_dim else x[None, run.keys] for x in (key, value))
    output = torch.nn.functional.scaled_dot_product_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        run.mask,
        is_causal=run.mask is None,
        scale=scale,
        enable_gqa=True,
    )
    return output.transpose(1, 2).squeeze(batch_dim)


@torch.compiler.disable
def _attention(
    layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any
) -> tuple[Tensor, None]:
    if "write_index" not in options:  # the model was called directly
        return _sdpa(layer, query, key, value, *args, **options)
    for option in ("softcap", "position_bias"):
        if options.get(option) is not None:
            raise NotImplementedError(f"continuous batching cannot apply the model's {option}")
    ends, scale = (options["cu_seq_lens_q"], options["cu_seq_lens_k"]), options.get("scaling")
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    if (tables := options.get("block_table")) is None:
        window = options.get("sliding_window")
        runs = _once_per_step(ends[1], lambda: list(_runs(_sequences(*ends), window, key.device)))
        output = torch.cat([_attend_to_run(run, query, key, value, scale) for run in runs])
    else:
        caches = options["k_cache"], options["v_cache"]
        slots, tables, lengths = _once_per_step(
            ends[1], lambda: _paging(_sequences(*ends), tables, caches[0].shape[1])
        )
        for cache, new in zip(caches, (key, value), strict=True):
            cache.flatten(0, 1).index_copy_(0, slots, new[: len(slots)])
        output = ops.paged_attention(query[: len(slots)], *caches, tables, lengths, scale)
    if padding := len(query) - len(output):
        output = torch.nn.functional.pad(output, (0, 0, 0, 0, 0, padding))
    return output[None], None


def size_cache(manager: Any, requested: Any, hints: Any) -> None:
    """Turns block tables on, and sizes the cache for the requests if they are known.

    transformers would take nine tenths of the host's memory, as if that were a GPU's.
    """
    config, model = manager.continuous_batching_config, manager.model.config.get_text_config()
    longest = hints.max_prompt_length + hints.max_generated_length if hints else 0
    blocks = math.ceil((longest or getattr(model, "max_position_embeddings", 0)) / config.page_size)
    if model._attn_implementation == ATTENTION:
        wanted = requested.max_blocks_per_request
        config.max_blocks_per_request = blocks if wanted is None else wanted
    if any((requested.num_blocks, requested.num_sectors, requested.max_memory_percent)):
        return
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    config.max_memory_percent = MEMORY_SHARE * _C.memory_limit() / machine
    if longest and hints.max_generated_length and hints.num_requests:
        # The scheduler starts no request once most of the cache is in use.
        needed = math.ceil(1.5 * blocks * hints.num_requests)
        token_bytes = 2 * model.num_hidden_layers * model.hidden_size * manager.model.dtype.itemsize
        if needed * config.page_size * token_bytes <= MEMORY_SHARE * _C.memory_limit():
            config.num_blocks = needed


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, AttentionMaskInterface()["sdpa"])
