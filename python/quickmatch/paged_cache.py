"""A paged KV cache for the decoders of Hugging Face's transformers. This imports transformers."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from quickmatch import ops

ATTENTION = "quickmatch_paged"


class PagedCache:
    """The keys and values of many sequences, in a fixed number of blocks.

    It serves a model that was loaded with `attn_implementation=ATTENTION`.
    """

    def __init__(self, blocks: int, block_size: int = 16) -> None:
        if blocks < 1 or block_size < 1:
            raise ValueError(f"a cache cannot have {blocks} blocks of {block_size} tokens")
        self._shape = (blocks, block_size)
        self._free = list(reversed(range(blocks)))
        self._tables: dict[Hashable, list[int]] = {}
        self._lengths: dict[Hashable, int] = {}
        self._layers: dict[torch.nn.Module, tuple[Tensor, Tensor]] = {}

    def extend(self, sequences: Sequence[Hashable], input_ids: Tensor) -> dict[str, Any]:
        """Makes room for row `i` of `input_ids` at the end of the sequence named `sequences[i]`.

        Returns the arguments with which to call the model.
        """
        if input_ids.dim() != 2 or not 0 < len(input_ids) == len(set(sequences)) == len(sequences):
            raise ValueError(
                f"expected a row of tokens for each of {len(sequences)} different sequences,"
                f" but got the shape {list(input_ids.shape)}"
            )
        tokens, block_size = input_ids.shape[1], self._shape[1]
        lengths = [self._lengths.get(name, 0) + tokens for name in sequences]
        tables = [self._tables.get(name, []) for name in sequences]
        counts = [-(-length // block_size) for length in lengths]
        needed = sum(counts) - sum(map(len, tables))
        if needed > len(self._free):
            raise torch.OutOfMemoryError(
                f"the paged cache has {len(self._free)} free blocks, and this step needs {needed}"
            )
        for table, count in zip(tables, counts, strict=True):
            table.extend(self._free.pop() for _ in range(count - len(table)))
        self._tables.update(zip(sequences, tables, strict=True))
        self._lengths.update(zip(sequences, lengths, strict=True))

        width = 1 << (max(counts) - 1).bit_length()  # a power of two, so that steps share a graph
        block_tables = torch.tensor([table + [0] * (width - len(table)) for table in tables])
        context_lens = torch.tensor(lengths)
        positions = context_lens[:, None] + torch.arange(-tokens, 0)
        slots = (
            block_tables.gather(1, positions // block_size) * block_size + positions % block_size
        )
        return {
            "input_ids": input_ids,
            "position_ids": positions.to(input_ids.device),
            "use_cache": False,
            "paging": (
                self,
                *(x.to(input_ids.device) for x in (slots, block_tables, context_lens)),
            ),
        }

    def release(self, sequence: Hashable) -> None:
        """Forgets a sequence, so that others can have its blocks."""
        self._free += self._tables.pop(sequence)
        del self._lengths[sequence]

    def _caches(self, layer: torch.nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self._layers:
            keys, values = (x.new_empty(*self._shape, *x.shape[2:]) for x in (key, value))
            self._layers[layer] = keys, values
        return self._layers[layer]


def _attention(
    layer: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    paging: tuple[PagedCache, Tensor, Tensor, Tensor] | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if paging is None:
        raise ValueError(f"{ATTENTION} needs the arguments that PagedCache.extend returns")
    for option in ("dropout", "sliding_window", "softcap", "s_aux", "position_bias"):
        if isinstance(options.get(option), Tensor) or options.get(option):
            raise NotImplementedError(f"{ATTENTION} does not support the model's {option}")
    cache, slots, block_tables, context_lens = paging
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    caches = cache._caches(layer, key, value)
    ops.write_to_cache(key, value, *caches, slots)
    return ops.paged_attention(query, *caches, block_tables, context_lens, scaling), None


AttentionInterface.register(ATTENTION, _attention)
