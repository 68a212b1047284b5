"""SPMD in the terms of DTensor: `distribute_tensor` calls this after `use_spmd()`."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from torch_xla import _unsupported
from torch_xla.distributed.spmd.mesh import Mesh
from torch_xla.distributed.spmd.xla_sharding import mark_sharding

__getattr__ = _unsupported.missing_names(__name__)


def xla_distribute_tensor(
    tensor: Tensor, device_mesh: Any, placements: Sequence[Any] | None = None
) -> Tensor:
    """Moves the tensor to the device, and shards it. `placements` are Shard or Replicate."""
    ids = device_mesh.mesh
    if placements is not None and len(placements) != ids.dim():
        raise ValueError(f"{placements} needs an entry for each of the mesh's {ids.dim()} axes")
    axes: list[list[int]] = [[] for _ in tensor.shape]
    for axis, placement in enumerate(placements or ()):
        if placement.is_shard():
            axes[placement.dim].append(axis)
        elif not placement.is_replicate():
            raise ValueError(f"SPMD has no placement {placement}")
    if tensor.device.type != "xla":
        moved = tensor.detach().to("xla").requires_grad_(tensor.requires_grad)
        is_parameter = isinstance(tensor, nn.Parameter)
        tensor = nn.Parameter(moved, tensor.requires_grad) if is_parameter else moved
    return mark_sharding(tensor, Mesh(ids.tolist(), ids.shape), axes)


def xla_distribute_module(
    module: nn.Module,
    device_mesh: Any = None,
    partition_fn: Callable[[str, nn.Module, Any], None] | None = None,
    input_fn: Callable[..., Any] | None = None,
    output_fn: Callable[..., Any] | None = None,
) -> nn.Module:
    """Moves the module to the device, and lets `partition_fn` shard each of its parts."""
    for name, part in module.to("xla").named_modules():
        if partition_fn:
            partition_fn(name, part, device_mesh)
    if input_fn:
        module.register_forward_pre_hook(lambda part, inputs: input_fn(part, inputs, device_mesh))
    if output_fn:
        module.register_forward_hook(lambda part, _, output: output_fn(part, output, device_mesh))
    return module
