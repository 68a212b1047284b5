"""PyTorch/XLA's wrapper for fully sharded data parallelism."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from quickmatch import distributed
from quickmatch.distributed import process_group
from torch_xla import _unsupported
from torch_xla.core._replicas import Groups
from torch_xla.distributed.fsdp.state_dict_utils import METADATA_VERSION
from torch_xla.distributed.fsdp.utils import Wrapper
from torch_xla.distributed.fsdp.wrap import wrap_children

__getattr__ = _unsupported.missing_names(__name__)

# These choose how PyTorch/XLA lays out, orders and combines its collectives.
_WITHOUT_EFFECT = {
    "flatten_parameters",
    "execute_sharding_on_init",
    "optimization_barrier_in_forward",
    "optimization_barrier_in_backward",
    "sync_on_finalization",
    "mark_step_on_finalization",
    "sharding_rank",
    "sharding_world_size",
    "shard_param_on_dim_0",
    "pin_layout_in_collective_ops",
    "reduce_scatter_bucket_size_mb",
    "coalesce_all_gather_ops",
    "_shard_size_multiple",
    "_use_xla_patched_linear",
}


@functools.cache
def _mesh_of(groups: tuple[tuple[int, ...], ...], default_group: object) -> Any:
    names = ("replicas", "shards")
    if len(groups) == 1:
        return torch.distributed.DeviceMesh("xla", groups[0])
    return torch.distributed.DeviceMesh("xla", groups, mesh_dim_names=names)["shards"]


class XlaFullyShardedDataParallel(Wrapper):
    """Shards the parameters of `module` by rows. They become DTensors, and so do their gradients.

    The state dict has this rank's shards as plain tensors.
    """

    def __init__(
        self,
        module: nn.Module,
        reshard_after_forward: bool = True,
        *,
        disable_reshard_on_root: bool = True,
        compute_dtype: torch.dtype | None = None,
        buffer_dtype: torch.dtype | None = None,
        fp32_reduce_scatter: bool = False,
        sharding_groups: Groups = None,
        auto_wrap_policy: Callable[..., bool] | None = None,
        auto_wrapper_callable: Callable[..., nn.Module] | None = None,
        param_init_fn: Callable[[nn.Module], None] | None = None,
        **tuning: Any,
    ) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # a slow import

        if unknown := tuning.keys() - _WITHOUT_EFFECT:
            raise TypeError(f"XlaFullyShardedDataParallel has no argument {min(unknown)!r}")
        super().__init__(Wrapper(module))
        if any(each.is_meta for each in module.parameters()):
            _materialize(module, param_init_fn)
        if auto_wrap_policy:
            wrap = functools.partial(
                auto_wrapper_callable or XlaFullyShardedDataParallel,
                reshard_after_forward=reshard_after_forward,
                compute_dtype=compute_dtype,
                buffer_dtype=buffer_dtype,
                fp32_reduce_scatter=fp32_reduce_scatter,
                sharding_groups=sharding_groups,
            )
            wrap_children(module, auto_wrap_policy, wrap)
        for buffer in module.buffers():
            if (dtype := buffer_dtype or compute_dtype) and buffer.is_floating_point():
                buffer.data = buffer.to(dtype)

        process_group.ensure_default()
        groups = tuple(map(tuple, sharding_groups or [range(distributed.world_size())]))
        mesh = _mesh_of(groups, torch.distributed.group.WORLD)
        self.rank, self.world_size = mesh.get_local_rank(), mesh.size()
        is_automatic = reshard_after_forward and disable_reshard_on_root
        fully_shard(
            self.module,
            mesh=mesh,
            reshard_after_forward=None if is_automatic else reshard_after_forward,
            mp_policy=MixedPrecisionPolicy(
                compute_dtype, torch.float32 if fp32_reduce_scatter else None
            ),
        )
        self.register_state_dict_post_hook(_save_own_shards)
        self.register_load_state_dict_pre_hook(_load_own_shards)

    def _sharded(self) -> dict[str, Any]:
        for part in self.modules():
            if isinstance(part, XlaFullyShardedDataParallel):
                part.module.reshard()  # type: ignore[operator]
        return dict(self.named_parameters(remove_duplicate=False))

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, groups: Groups = None
    ) -> Tensor:
        """Clips by the norm of all ranks' gradients, which it returns."""
        norm: Any = nn.utils.clip_grad_norm_(self.parameters(), max_norm, norm_type)
        return norm.full_tensor() if hasattr(norm, "full_tensor") else norm

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients stay whole and unreduced until the first backward pass after this block."""
        self.module.set_requires_gradient_sync(False)  # type: ignore[operator]
        try:
            yield
        finally:
            self.module.set_requires_gradient_sync(True)  # type: ignore[operator]

    def get_shard_metadata(self) -> dict[str, Any]:
        """What `consolidate_sharded_state_dicts` needs beside the ranks' state dicts."""
        wrappers = [
            n for n, m in self.named_modules(remove_duplicate=False) if isinstance(m, Wrapper)
        ]
        return {
            "version": METADATA_VERSION,
            "rank": self.rank,
            "world_size": self.world_size,
            "wrappers": wrappers,
            "shapes": {name: list(each.shape) for name, each in self._sharded().items()},
        }


def _materialize(module: nn.Module, initialize: Callable[[nn.Module], None] | None) -> None:
    if initialize:
        return initialize(module)
    for part in module.modules():
        if any(each.is_meta for each in part.parameters(recurse=False)):
            part.to_empty(device="xla", recurse=False).reset_parameters()  # type: ignore[operator]


def _save_own_shards(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    for name, value in state.items():
        if name.startswith(prefix) and hasattr(value, "to_local"):
            state[name] = value.to_local()


def _load_own_shards(module: Any, state: dict[str, Any], prefix: str, *_: object) -> None:
    for name, parameter in module._sharded().items():
        shard = state.get(prefix + name)
        if shard is None or hasattr(shard, "to_local"):
            continue
        if shard.shape != (own := parameter.to_local().shape):
            raise ValueError(
                f"{prefix + name} has the shape {list(shard.shape)}, but this rank's shard has "
                f"{list(own)}: it was saved by another rank, or by another number of ranks"
            )
        state[prefix + name] = type(parameter).from_local(
            shard.to("xla"),
            parameter.device_mesh,
            parameter.placements,
            shape=parameter.shape,
            stride=parameter.stride(),
        )
