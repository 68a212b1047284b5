"""Paged attention and linear assignment, whose varying sizes are tensor data and not shapes.

They are ordinary `torch.library` operators, which the device compiles. They also take CPU tensors:
the CPU kernels are the reference for their results and their errors.
"""

import torch
from torch import Tensor

__all__ = ["linear_sum_assignment", "paged_attention", "write_to_cache"]

_library = torch.library.Library("quickmatch", "FRAGMENT")
_library.define("_attention_dropout_mask(Tensor seed, int[] size, float dropout) -> Tensor")
_library.define("_fft(Tensor rows, int kind, int n) -> Tensor")
_library.define(
    "_csr_matmul(Tensor row_starts, Tensor columns, Tensor values, Tensor dense) -> Tensor"
)
_library.define(
    "_recurrent_steps(str kind, Tensor projected, Tensor hidden, Tensor? cell, Tensor weight,"
    " Tensor? bias, Tensor? active, bool is_reversed) -> (Tensor, Tensor, Tensor, Tensor)"
)
_library.define(
    "_recurrent_steps_backward(str kind, Tensor kept, Tensor? output_grads, Tensor hidden_grad,"
    " Tensor? cell_grad, Tensor weight, Tensor? weight_total, Tensor? bias_total, Tensor? active,"
    " bool is_reversed) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
_library.define("linear_sum_assignment(Tensor cost, bool maximize=False) -> (Tensor, Tensor)")
_library.define(
    "paged_attention(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_tables,"
    " Tensor context_lens, float? scale=None) -> Tensor"
)
_library.define(
    "write_to_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache,"
    " Tensor slots) -> ()"
)


def linear_sum_assignment(cost: Tensor, maximize: bool = False) -> tuple[Tensor, Tensor]:
    """Pairs rows with columns at the least total cost, as SciPy's function of this name does.

    `cost` is `[..., rows, columns]`. The row and the column indices are each
    `[..., min(rows, columns)]`, with the rows in order. An infinite cost forbids a pair. A NaN, or
    a matrix in which no assignment is allowed, raises `ValueError`.
    """
    return torch.ops.quickmatch.linear_sum_assignment.default(cost, maximize)


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    context_lens: Tensor,
    scale: float | None = None,
) -> Tensor:
    """Attention of each sequence's last tokens to its keys and values, in a paged KV cache.

    `query` is `[batch, heads, dim]`, or `[batch, tokens, heads, dim]` for a causal chunk. The
    caches are `[blocks, block_size, kv_heads, dim]`. `block_tables[i]` lists the blocks of
    sequence `i`, and entries past its length are ignored. `context_lens[i]` counts its tokens,
    those of the query included; a length of 0 gives zeros. There is no gradient.
    """
    return torch.ops.quickmatch.paged_attention.default(
        query, key_cache, value_cache, block_tables, context_lens, scale
    )


def write_to_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    """Writes keys and values, `[*slots.shape, kv_heads, dim]`, into the caches in place.

    A slot is `block * block_size + position in the block`. No two may be the same.
    """
    torch.ops.quickmatch.write_to_cache.default(key, value, key_cache, value_cache, slots)


def _require(holds: bool, expected: str, **tensors: Tensor) -> None:
    if not holds:
        got = ", ".join(f"{name} is {x.dtype}{list(x.shape)}" for name, x in tensors.items())
        raise ValueError(f"expected {expected}, but {got}")


def _check_caches(key_cache: Tensor, value_cache: Tensor) -> None:
    _require(
        key_cache.dim() == value_cache.dim() == 4
        and key_cache.shape[:3] == value_cache.shape[:3]
        and key_cache.shape[1] > 0
        and key_cache.shape[2] > 0
        and key_cache.dtype == value_cache.dtype
        and key_cache.is_floating_point(),
        "caches of one float type, [blocks, block_size, kv_heads, dim]",
        key_cache=key_cache,
        value_cache=value_cache,
    )


def _is_index(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64)


def _check_range(indices: Tensor, count: int, what: str) -> None:
    outside = indices[(indices < 0) | (indices >= count)]
    if outside.numel() > 0:
        raise IndexError(f"{what} {outside[0].item()} is out of range for a cache of {count}")


def _empty_attention_result(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    context_lens: Tensor,
    scale: float | None = None,
) -> Tensor:
    _check_caches(key_cache, value_cache)
    _require(
        query.dim() in (3, 4)
        and query.is_floating_point()
        and query.shape[-1] == key_cache.shape[3]
        and query.shape[-2] % key_cache.shape[2] == 0,
        "a float query, [batch, heads, dim] or [batch, tokens, heads, dim], with the key cache's"
        " dim and a multiple of its heads",
        query=query,
        key_cache=key_cache,
    )
    _require(
        block_tables.dim() == 2
        and block_tables.shape[:1] == context_lens.shape == query.shape[:1]
        and _is_index(block_tables)
        and _is_index(context_lens),
        "int32 or int64 block tables [batch, max_blocks] and lengths [batch]",
        query=query,
        block_tables=block_tables,
        context_lens=context_lens,
    )
    return query.new_zeros(*query.shape[:-1], value_cache.shape[3])


def _attend(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    context_lens: Tensor,
    scale: float | None = None,
) -> Tensor:
    result = _empty_attention_result(query, key_cache, value_cache, block_tables, context_lens)
    chunks, outputs = (x if x.dim() == 4 else x[:, None] for x in (query, result))
    tokens, (blocks, block_size) = chunks.shape[1], key_cache.shape[:2]
    capacity = block_tables.shape[1] * block_size
    dtype = torch.promote_types(query.dtype, torch.float32)
    for index, length in enumerate(context_lens.tolist()):
        if length == 0:
            continue
        if not tokens <= length <= capacity:
            raise IndexError(
                f"sequence {index} has the length {length}, which must be 0 or from {tokens}, the"
                f" query's tokens, to {capacity}, which its block table holds"
            )
        table = block_tables[index, : -(-length // block_size)]
        _check_range(table, blocks, f"sequence {index}'s block")
        keys, values = (cache[table].flatten(0, 1)[:length] for cache in (key_cache, value_cache))
        rows, keys, values = (
            x.transpose(0, 1)[None].to(dtype) for x in (chunks[index], keys, values)
        )
        outputs[index] = torch.nn.functional.scaled_dot_product_attention(
            rows,
            keys,
            values,
            attn_mask=torch.ones(tokens, length, dtype=torch.bool).tril(length - tokens),
            scale=scale,
            enable_gqa=True,
        )[0].transpose(0, 1)
    return result


def _check_write(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    _check_caches(key_cache, value_cache)
    for update, cache in ((key, key_cache), (value, value_cache)):
        _require(
            _is_index(slots)
            and update.is_floating_point()
            and update.shape == slots.shape + cache.shape[2:],
            "int32 or int64 slots, and a float key and value, [*slots.shape, kv_heads, dim]",
            slots=slots,
            key=key,
            value=value,
            key_cache=key_cache,
        )


def _write(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    _check_write(key, value, key_cache, value_cache, slots)
    blocks, block_size = key_cache.shape[:2]
    _check_range(slots, blocks * block_size, "slot")
    for update, cache in ((key, key_cache), (value, value_cache)):
        cache[slots // block_size, slots % block_size] = update.to(cache.dtype)


def _empty_assignment_result(cost: Tensor, maximize: bool = False) -> tuple[Tensor, Tensor]:
    _require(cost.dim() >= 2, "a matrix or a batch of them", cost=cost)
    shape = (*cost.shape[:-2], torch.sym_min(*cost.shape[-2:]))
    return cost.new_empty(shape, dtype=torch.int64), cost.new_empty(shape, dtype=torch.int64)


_library.impl("paged_attention", _attend, "CPU")
_library.impl("write_to_cache", _write, "CPU")
torch.library.register_fake("quickmatch::paged_attention", _empty_attention_result, lib=_library)
torch.library.register_fake("quickmatch::write_to_cache", _check_write, lib=_library)
torch.library.register_fake(
    "quickmatch::linear_sum_assignment", _empty_assignment_result, lib=_library
)
