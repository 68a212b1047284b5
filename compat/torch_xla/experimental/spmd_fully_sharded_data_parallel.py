"""Fully sharded data parallelism as SPMD annotations, along the mesh's axis "fsdp"."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from torch_xla import _unsupported
from torch_xla.distributed import spmd
from torch_xla.distributed.fsdp.utils import Wrapper
from torch_xla.distributed.fsdp.wrap import wrap_children

__getattr__ = _unsupported.missing_names(__name__)


class SpmdFullyShardedDataParallel(Wrapper):
    """Shards each parameter along its longest dimension, and the output along its first."""

    def __init__(
        self,
        module: nn.Module,
        *,
        mesh: spmd.Mesh | None = None,
        shard_output: Callable[[Any, spmd.Mesh], None] | None = None,
        auto_wrap_policy: Callable[..., bool] | None = None,
        auto_wrapper_callable: Callable[..., nn.Module] | None = None,
        extra_data_axis: str | None = None,
    ) -> None:
        if (mesh := mesh or spmd.get_global_mesh()) is None:
            raise ValueError("pass a mesh, or set a global one")
        for axis in filter(None, ("fsdp", extra_data_axis)):
            if axis not in (mesh.axis_names or ()):
                raise ValueError(f"{mesh} has no axis {axis!r}")
        super().__init__(module.to("xla"))
        self._mesh, self._shard_output, self._data_axes = (
            mesh,
            shard_output,
            (extra_data_axis, "fsdp"),
        )
        if auto_wrap_policy:
            wrap = functools.partial(
                auto_wrapper_callable or SpmdFullyShardedDataParallel,
                mesh=mesh,
                shard_output=shard_output,
                extra_data_axis=extra_data_axis,
            )
            wrap_children(module, auto_wrap_policy, wrap)
        for parameter in module.parameters():
            if parameter.dim() > 0 and not isinstance(parameter, spmd.XLAShardedTensor):
                longest = parameter.shape.index(max(parameter.shape))
                spec = ["fsdp" if dim == longest else None for dim in range(parameter.dim())]
                spmd.mark_sharding(parameter, mesh, spec)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self.module(*args, **kwargs)
        if self._shard_output:
            self._shard_output(output, self._mesh)
            return output
        first = output[0] if isinstance(output, tuple) else output
        if not isinstance(first, Tensor):
            raise TypeError(f"to shard an output that is a {type(output)}, pass shard_output")
        spec: list[Any] = [self._data_axes, *[None] * first.dim()]
        spmd.mark_sharding(first, self._mesh, spec[: first.dim()])
        return output
