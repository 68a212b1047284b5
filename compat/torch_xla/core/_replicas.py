"""The functions of `xla_model` that concern several devices.

Keyword arguments that matter only on a TPU, such as `pin_layout`, are accepted and have no effect.
"""

import io
import sys
from collections.abc import Callable, Sequence
from typing import Any, TextIO

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import torch_xla
from quickmatch import distributed
from quickmatch.distributed.buckets import is_sharded, scaled
from quickmatch.distributed.process_group import ensure_default
from torch_xla.core._loading import load_safely

__all__ = [
    "REDUCE_AND",
    "REDUCE_MAX",
    "REDUCE_MIN",
    "REDUCE_MUL",
    "REDUCE_OR",
    "REDUCE_SUM",
    "_fetch_gradients",
    "all_gather",
    "all_gather_bucketized",
    "all_reduce",
    "all_reduce_bucketized_gradients",
    "all_to_all",
    "broadcast_master_param",
    "collective_broadcast",
    "collective_permute",
    "get_local_ordinal",
    "get_ordinal",
    "is_master_ordinal",
    "master_print",
    "mesh_reduce",
    "optimizer_step",
    "recv",
    "reduce_gradients",
    "reduce_scatter",
    "reduce_scatter_bucketized",
    "rendezvous",
    "send",
    "set_replication",
    "xla_rendezvous",
    "xrt_world_size",
]

REDUCE_SUM = "sum"
REDUCE_MUL = "mul"
REDUCE_AND = "and"
REDUCE_OR = "or"
REDUCE_MIN = "min"
REDUCE_MAX = "max"

Groups = Sequence[Sequence[int]] | None


def own_group(groups: Groups) -> distributed.Group:
    """The group among `groups` that contains this rank."""
    if not groups:
        return distributed.Group()
    listed = [rank for ranks in groups for rank in ranks]
    if len(set(listed)) != len(listed) or distributed.rank() not in listed:
        raise ValueError(
            f"the groups must not overlap, and one must have rank {distributed.rank()}, "
            f"but they are {groups}"
        )
    return distributed.Group(next(ranks for ranks in groups if distributed.rank() in ranks))


def _group_of(count: int, name: str, groups: Groups) -> distributed.Group:
    group = own_group(groups)
    if count != group.size:
        raise ValueError(f"{name} is {count}, but the group has {group.size} ranks")
    return group


def _each(values: Any, outputs: Any, collective: Callable[[Tensor], Tensor]) -> Any:
    """Applies `collective` to a tensor or to each of a list, and fills the outputs if given."""
    if not isinstance(values, Tensor):
        pairs = zip(values, [None] * len(values) if outputs is None else outputs, strict=True)
        return [_each(value, output, collective) for value, output in pairs]
    result = collective(values)
    if outputs is None:
        return result
    if outputs.shape != result.shape:
        raise ValueError(f"the output has the shape {[*outputs.shape]}, not {[*result.shape]}")
    with torch.no_grad():
        return outputs.copy_(result)


def xrt_world_size(defval: int = 1) -> int:
    return distributed.world_size()


def get_ordinal(defval: int = 0) -> int:
    return distributed.rank()


def get_local_ordinal(defval: int = 0) -> int:
    return distributed.local_rank()


def is_master_ordinal(local: bool = True) -> bool:
    return (distributed.local_rank() if local else distributed.rank()) == 0


def master_print(
    *args: object, fd: TextIO | None = None, local: bool = False, flush: bool = False
) -> None:
    if is_master_ordinal(local):
        print(*args, file=fd or sys.stdout, flush=flush)


def set_replication(device: object, devices: Sequence[object]) -> None:
    """Each process has one device and is always a replica, so there is nothing to set."""


def all_reduce(
    reduce_type: str,
    inputs: Any,
    scale: float = 1.0,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Any:
    """A tensor gives a new tensor. A list is reduced in place."""
    if isinstance(inputs, Tensor):
        return scaled(distributed.all_reduce(inputs, reduce_type, own_group(groups)), scale)
    distributed.all_reduce_(inputs, reduce_type, scale, own_group(groups))
    return inputs


def all_gather(
    value: Any,
    dim: int = 0,
    groups: Groups = None,
    output: Any = None,
    pin_layout: bool = True,
    channel_id: int | None = None,
    use_global_device_ids: bool | None = None,
) -> Any:
    group = own_group(groups)
    return _each(value, output, lambda each: distributed.all_gather(each, dim, group))


def reduce_scatter(
    reduce_type: str,
    input: Any,
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups = None,
    output: Any = None,
    pin_layout: bool = True,
    channel_id: int | None = None,
    use_global_device_ids: bool | None = None,
) -> Any:
    group = _group_of(shard_count, "shard_count", groups)

    def share(each: Tensor) -> Tensor:
        return scaled(distributed.reduce_scatter(each, reduce_type, scatter_dim, group), scale)

    return _each(input, output, share)


def all_gather_bucketized(*args: Any, bucket_cap_mb: float = 0, **kwargs: Any) -> Any:
    """`all_gather` of a list. Each tensor is a collective of its own."""
    return all_gather(*args, **_with_list_named("value", kwargs))


def reduce_scatter_bucketized(*args: Any, bucket_cap_mb: float = 0, **kwargs: Any) -> Any:
    """`reduce_scatter` of a list. Each tensor is a collective of its own."""
    return reduce_scatter(*args, **_with_list_named("input", kwargs))


def _with_list_named(name: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name if key == "input_list" else key: value for key, value in kwargs.items()}


def all_reduce_bucketized_gradients(
    gradients: list[Tensor],
    scale: float,
    groups: Groups,
    pin_layout: bool,
    bucket_cap_mb: float = 0,
) -> None:
    all_reduce(REDUCE_SUM, gradients, scale, groups)


def _other_rank() -> int:
    if distributed.world_size() != 2:
        raise NotImplementedError(
            "a channel names no peer, so it needs exactly two ranks: use torch.distributed.send"
        )
    ensure_default()
    return 1 - distributed.rank()


def send(value: Tensor, channel_id: int) -> Tensor:
    torch.distributed.send(value, _other_rank(), tag=channel_id)
    return value


def recv(output: Tensor, channel_id: int) -> Tensor:
    torch.distributed.recv(output, _other_rank(), tag=channel_id)
    return output


def all_to_all(
    value: Tensor,
    split_dimension: int,
    concat_dimension: int,
    split_count: int,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Tensor:
    group = _group_of(split_count, "split_count", groups)
    return distributed.all_to_all(value, split_dimension, concat_dimension, group)


def collective_permute(value: Tensor, pairs: Sequence[Sequence[int]]) -> Tensor:
    return distributed.permute(value, pairs)


def collective_broadcast(
    tensors: Sequence[Tensor], root_ordinal: int = 0, groups: Groups = None, pin_layout: bool = True
) -> None:
    distributed.broadcast_(tensors, root_ordinal, own_group(groups))


def broadcast_master_param(model: nn.Module) -> None:
    distributed.broadcast_([*model.parameters(), *model.buffers()])
    torch_xla.sync()


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _fetch_gradients(optimizer: Optimizer) -> list[Tensor]:
    return [
        p.grad.detach() for p in _parameters(optimizer) if p.grad is not None and not is_sharded(p)
    ]


def reduce_gradients(optimizer: Optimizer, groups: Groups = None, pin_layout: bool = True) -> None:
    distributed.average_gradients(_parameters(optimizer), own_group(groups))


def optimizer_step(
    optimizer: Optimizer,
    barrier: bool = False,
    optimizer_args: dict[str, Any] | None = None,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Any:
    reduce_gradients(optimizer, groups)
    loss = optimizer.step(**optimizer_args or {})
    if barrier:
        torch_xla.sync()
    return loss


def rendezvous(tag: str, payload: bytes | str = b"", replicas: Sequence[int] = ()) -> list[bytes]:
    """Runs pending operations, waits for `replicas` or all ranks, and returns their payloads."""
    if not isinstance(payload, bytes | str):
        raise TypeError(f"the payload must be bytes, but it is {type(payload).__name__}")
    data = payload.encode() if isinstance(payload, str) else payload
    return distributed.all_gather_bytes(data, distributed.Group(replicas or None))


def xla_rendezvous(
    payload: bytes = b"", ordinals: Sequence[int] | None = None, tag: str | None = None
) -> list[bytes]:
    return rendezvous(tag or "", payload, ordinals or ())


def mesh_reduce(tag: str, data: Any, reduce_fn: Callable[[list[Any]], Any]) -> Any:
    """Calls `reduce_fn` on the list of all ranks' `data`, with any tensors moved to the CPU."""
    saved = io.BytesIO()
    torch.save(data, saved)
    payloads = rendezvous(tag, saved.getvalue())
    return reduce_fn([load_safely(io.BytesIO(each), "cpu") for each in payloads])
