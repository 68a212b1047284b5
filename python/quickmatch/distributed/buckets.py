"""In-place collectives on many tensors, which are concatenated into buckets for sending.

The buckets depend only on the call's arguments, so all ranks form the same ones even if they flush
their graphs at different points.
"""

import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from quickmatch.distributed.group import Group, check_op

# Large enough that latency is a small part of a collective, and small enough to copy cheaply.
BUCKET_BYTES = 32 << 20

Item = TypeVar("Item")


def form_buckets(
    items: Iterable[Item], kind: Callable[[Item], Hashable], size: Callable[[Item], int]
) -> Iterator[list[Item]]:
    """Groups items of one kind into buckets. Only a bucket of one item exceeds BUCKET_BYTES."""
    filling: dict[Hashable, tuple[list[Item], int]] = {}
    for item in items:
        bucket, held = filling.get(kind(item), ([], 0))
        if bucket and held + size(item) > BUCKET_BYTES:
            yield bucket
            bucket, held = [], 0
        bucket.append(item)
        filling[kind(item)] = bucket, held + size(item)
    yield from (bucket for bucket, _ in filling.values())


def fingerprint(facts: object) -> str:
    """A checksum for ranks to compare, which reveals mismatches that the sizes alone would hide."""
    return f"#{zlib.crc32(repr(facts).encode()):08x}"


def pack(tensors: Sequence[Tensor]) -> Tensor:
    parts = [tensor.reshape(-1) for tensor in tensors]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def unpack(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def scaled(tensor: Tensor, scale: float) -> Tensor:
    return tensor if scale == 1 else (tensor * scale).to(tensor.dtype)


@torch.no_grad()
def _replace(tensors: list[Tensor], collective: Callable[[Tensor, str], Tensor]) -> None:
    results: list[tuple[Tensor, Tensor]] = []
    for bucket in form_buckets(tensors, lambda t: (t.device, t.dtype), lambda t: t.nbytes):
        shapes = fingerprint([tuple(tensor.shape) for tensor in bucket])
        flat = collective(pack(bucket), f"in {len(bucket)} tensors {shapes}")
        results += zip(bucket, unpack(flat, bucket), strict=True)
    # Writes that follow the last collective can be in place, and happen together or not at all.
    for tensor, result in results:
        tensor.copy_(result)


def all_reduce_(
    tensors: Iterable[Tensor],
    op: str = "sum",
    scale: float = 1.0,
    group: Group | None = None,
    note: str = "",
) -> None:
    """Replaces each tensor with the reduction over all ranks, times `scale`."""
    ranks, tensors = group or Group(), list(tensors)
    for tensor in tensors:
        check_op(op, tensor.dtype)
    if ranks.size > 1 or scale != 1:
        _replace(tensors, lambda flat, own: scaled(ranks.all_reduce(flat, op, own + note), scale))


def broadcast_(tensors: Iterable[Tensor], root: int = 0, group: Group | None = None) -> None:
    """Replaces each tensor with that of the rank `root`."""
    ranks = group or Group()
    ranks.index_of(root)
    if ranks.size > 1:
        _replace(list(tensors), lambda flat, note: ranks.broadcast(flat, root, note))


def is_sharded(parameter: Tensor) -> bool:
    """Whether it is a DTensor, whose gradient has been reduced by the end of the backward pass."""
    return hasattr(parameter, "placements")


def average_gradients(parameters: Iterable[Tensor], group: Group | None = None) -> None:
    """Replaces each gradient with its mean over the ranks, which must have the same ones."""
    ranks = group or Group()
    if ranks.size > 1:
        gradients = [parameter.grad for parameter in parameters if not is_sharded(parameter)]
        note = f", the gradients {fingerprint([each is None for each in gradients])}"
        present = [each for each in gradients if each is not None]
        all_reduce_(present, "sum", 1 / ranks.size, ranks, note)
