"""Devices that are arranged along named axes, and the shardings that a mesh gives."""

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy

from torch_xla import runtime

Axis = int | str
PartitionSpec = Sequence[Axis | Sequence[Axis] | None]


class Sharding(NamedTuple):
    tiles: tuple[int, ...]  # their number along each dimension
    devices: tuple[int, ...]  # for each tile in row-major order, the devices that hold a replica

    @property
    def replicas(self) -> int:
        return len(self.devices) // math.prod(self.tiles)

    def __str__(self) -> str:
        """In XLA's notation."""
        if math.prod(self.tiles) == 1:
            return "{replicated}"
        last = [self.replicas] if self.replicas > 1 else []
        tiles, devices = (",".join(map(str, each)) for each in ([*self.tiles, *last], self.devices))
        return f"{{devices=[{tiles}]{devices}{' last_tile_dim_replicate' * len(last)}}}"


class Mesh:
    def __init__(
        self, device_ids: Any, mesh_shape: Sequence[int], axis_names: Sequence[str] | None = None
    ) -> None:
        self.device_ids = numpy.array(device_ids, dtype=numpy.int64).ravel()
        self.mesh_shape = tuple(map(int, mesh_shape))
        self.axis_names = None if axis_names is None else tuple(axis_names)
        if self.size() != len(self.device_ids) or min(self.mesh_shape, default=1) < 1:
            raise ValueError(
                f"{len(self.device_ids)} devices do not fill a mesh of {self.mesh_shape}"
            )
        if self.axis_names is not None and len(set(self.axis_names)) != len(self.mesh_shape):
            raise ValueError(f"a mesh of {self.mesh_shape} cannot have the axes {self.axis_names}")
        if sorted(self.device_ids) != list(range(self.size())):
            raise ValueError(
                f"a mesh of {self.size()} needs each of the devices 0 to {self.size() - 1} once, "
                f"but got {self.device_ids.tolist()}"
            )

    def size(self) -> int:
        return math.prod(self.mesh_shape)

    def shape(self) -> collections.OrderedDict[Axis, int]:
        names = self.axis_names or range(len(self.mesh_shape))
        return collections.OrderedDict(zip(names, self.mesh_shape, strict=True))

    def get_logical_mesh(self) -> Any:
        return self.device_ids.reshape(self.mesh_shape)

    def get_axis_name_idx(self, name: str) -> int | None:
        names = self.axis_names or ()
        return names.index(name) if name in names else None

    def sharding(self, partition_spec: PartitionSpec) -> Sharding:
        """Each entry splits its dimension over an axis, or several. The other axes replicate."""
        used: list[int] = []
        tiles = []
        for entry in partition_spec:
            tiles.append(1)
            for axis in entry if isinstance(entry, tuple | list) else [entry]:
                if axis is None:
                    continue
                index: Any = self.get_axis_name_idx(axis) if isinstance(axis, str) else axis
                if index not in range(len(self.mesh_shape)):
                    raise ValueError(f"{self} has no axis {axis!r}")
                if index in used:
                    raise ValueError(f"the axis {axis!r} stands twice in {partition_spec}")
                used.append(index)
                tiles[-1] *= self.mesh_shape[index]
        order = used + [index for index in range(len(self.mesh_shape)) if index not in used]
        return Sharding(
            tuple(tiles), tuple(self.get_logical_mesh().transpose(order).ravel().tolist())
        )

    def __repr__(self) -> str:
        return f"Mesh({self.device_ids.tolist()}, {self.mesh_shape}, {self.axis_names})"


class HybridMesh(Mesh):
    """Devices within slices, and the slices. Consecutive devices are taken to be of one slice."""

    def __init__(
        self,
        *,
        ici_mesh_shape: Sequence[int],
        dcn_mesh_shape: Sequence[int] | None = None,
        axis_names: Sequence[str] | None = None,
    ) -> None:
        inner = self.ici_mesh_shape = tuple(ici_mesh_shape)
        outer = self.dcn_mesh_shape = tuple(dcn_mesh_shape or [1] * len(inner))
        if len(inner) != len(outer):
            raise ValueError(f"the shapes {inner} and {outer} must have the same length")
        interleaved = [axis + half for axis in range(len(inner)) for half in (0, len(inner))]
        ids = numpy.arange(math.prod(outer + inner)).reshape(outer + inner).transpose(interleaved)
        super().__init__(ids, [a * b for a, b in zip(outer, inner, strict=True)], axis_names)


def require_mesh(mesh: object) -> Mesh:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"expected a Mesh, but got {mesh!r}")
    return mesh


_global_mesh: Mesh | None = None


def set_global_mesh(mesh: Mesh) -> None:
    global _global_mesh
    _global_mesh = require_mesh(mesh)


def get_global_mesh() -> Mesh | None:
    return _global_mesh


def get_1d_mesh(axis_name: str | None = None) -> Mesh:
    count = runtime.global_runtime_device_count()
    return Mesh(range(count), (count,), None if axis_name is None else (axis_name,))
