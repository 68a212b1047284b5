"""A tensor's sharding and its shards. Any device tensor can be sharded, so there is no subclass."""

import dataclasses
import enum
import itertools
import math
from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from quickmatch import _C, _patches
from torch_xla import runtime
from torch_xla.distributed.spmd.mesh import Sharding

_remembered: Any = WeakIdKeyDictionary()  # the shardings that no plugin carries out


def set_sharding(tensor: Tensor, sharding: Sharding | None) -> None:
    """With None, the tensor is replicated."""
    if tensor.device.type != "xla":
        raise ValueError(f"expected a tensor on the xla device, but got one on {tensor.device}")
    count = _C.spmd_device_count()
    if sharding and len(sharding.devices) != count and runtime.device_type() != "CPU":
        advice = "" if runtime.is_spmd() else ": call use_spmd() before the device is first used"
        raise ValueError(
            f"the mesh has {len(sharding.devices)} devices, but this process has {count}{advice}"
        )
    if count == 1:
        _remembered[tensor] = sharding
    else:
        _C.shard(tensor, *sharding or Sharding((1,) * tensor.dim(), tuple(range(count))))


def sharding_of(tensor: Tensor) -> Sharding | None:
    """On a plugin this computes the tensor, since the compiler may choose its sharding."""
    if tensor.device.type != "xla" or _C.spmd_device_count() == 1:
        return _remembered.get(tensor)
    tiles, devices, _ = _C.placement_of(tensor)
    return Sharding(tuple(tiles), tuple(devices)) if devices else None


class ShardingType(enum.IntEnum):
    REPLICATED = 0
    TILED = 3
    PARTIAL = 5


@dataclasses.dataclass
class XLAShard:
    data: Tensor  # on the CPU, and padded to the shape that all shards have
    indices: list[slice] | EllipsisType
    shard_device: str
    replica_id: int

    def _unpadded(self) -> Any:
        if self.indices is Ellipsis:
            return ...
        return tuple(slice(each.stop - each.start) for each in self.indices)

    @property
    def unpadded_data(self) -> Tensor:
        return self.data[self._unpadded()]

    @unpadded_data.setter
    def unpadded_data(self, values: Tensor) -> None:
        self.data[self._unpadded()] = values


def _local_shards(tensor: Tensor) -> list[XLAShard]:
    """A copy of each device's shard, in the order of the devices."""
    whole, sharding = tensor.detach().cpu(), sharding_of(tensor)
    if sharding is None:
        sharding = Sharding((1,) * whole.dim(), tuple(range(runtime.global_runtime_device_count())))
    shape = [-(-size // count) for size, count in zip(whole.shape, sharding.tiles, strict=True)]
    places = itertools.product(*map(range, (*sharding.tiles, sharding.replicas)))
    shards = {}
    for device, (*tile, replica) in zip(sharding.devices, places, strict=True):
        box = [
            slice(min(index * step, size), min((index + 1) * step, size))
            for index, step, size in zip(tile, shape, whole.shape, strict=True)
        ]
        part = whole[tuple(box)]
        padding = [
            n for dim in reversed(range(len(shape))) for n in (0, shape[dim] - part.size(dim))
        ]
        indices = box if math.prod(sharding.tiles) > 1 else ...
        name = f"{runtime.device_type()}:{device}"
        shards[device] = XLAShard(F.pad(part, padding), indices, name, replica)
    return [shards[device] for device in sorted(shards)]


@torch.no_grad()
def _load_local_shards(tensor: Tensor, shards: Sequence[XLAShard]) -> None:
    whole = tensor.cpu()
    for shard in shards:
        whole[... if shard.indices is Ellipsis else tuple(shard.indices)] = shard.unpadded_data
    sharding = sharding_of(tensor)
    set_sharding(tensor.copy_(whole), sharding)


def _sharding_type(tensor: Tensor) -> ShardingType:
    sharding = sharding_of(tensor)
    if sharding is None or math.prod(sharding.tiles) == 1:
        return ShardingType.REPLICATED
    return ShardingType.PARTIAL if sharding.replicas > 1 else ShardingType.TILED


class _IsSharded(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor) and sharding_of(instance) is not None


class XLAShardedTensor(metaclass=_IsSharded):
    """Each tensor that has a sharding is an instance of this, and has these members."""

    def __new__(cls, elem: Tensor, *args: Any, **kwargs: Any) -> Any:
        return elem

    global_tensor = property(lambda tensor: tensor)
    local_shards = property(_local_shards)
    sharding_spec = property(lambda tensor: str(sharding_of(tensor) or ""))
    sharding_type = property(_sharding_type)
    load_local_shards_ = _load_local_shards


_patches.sharding.describe_shards.apply(
    {name: each for name, each in vars(XLAShardedTensor).items() if not name.startswith("_")}
)
