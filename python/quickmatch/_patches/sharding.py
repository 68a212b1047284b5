"""Patches of PyTorch's distributed stack: device meshes, DTensor, FSDP and their checkpoints."""

import contextlib
import dataclasses
import importlib
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from quickmatch import _C
from quickmatch._after_import import after_import
from quickmatch._patches.table import row, wraps


class _XlaWithSpmd:
    """Equals "xla" only in a program that has asked for SPMD."""

    def __eq__(self, other: object) -> bool:
        return other == "xla" and _C.uses_spmd()

    def __hash__(self) -> int:
        return hash("xla")


def _divert_only_for_spmd(function: Any) -> None:
    """Changes the function in place, since other modules have imported it by now."""
    constants = (_XlaWithSpmd() if each == "xla" else each for each in function.__code__.co_consts)
    function.__code__ = function.__code__.replace(co_consts=tuple(constants))


@row(
    "torch.distributed.device_mesh.DeviceMesh",
    "It takes any mesh of this device to be for SPMD, and makes it no process groups.",
)
def give_meshes_process_groups() -> None:
    def patch(module: Any) -> None:
        _divert_only_for_spmd(module.DeviceMesh.__init__)

        @wraps(module.DeviceMesh, "_setup_world_group_and_device")
        def _(original: Callable[..., Any], self: Any) -> Any:
            if self.device_type == "xla":
                importlib.import_module("quickmatch.distributed.process_group").ensure_default()
            return original(self)

    after_import("torch.distributed.device_mesh", patch)


@row(
    "torch.distributed.tensor.distribute_tensor and distribute_module",
    "They hand any mesh of this device to PyTorch/XLA's SPMD.",
)
def distribute_as_dtensors() -> None:
    def patch(module: Any) -> None:
        _divert_only_for_spmd(module.distribute_tensor)
        _divert_only_for_spmd(module.distribute_module)

    after_import("torch.distributed.tensor._api", patch)


@contextlib.contextmanager
def _stream_of_shard(spec: Any, generator: torch.Generator | None) -> Iterator[None]:
    """Each shard draws from a stream of its own, and its replicas from the same one."""
    device = generator.device if generator else "cpu"
    seed = int(torch.randint(1 << 62, (), generator=generator, device=device))
    for size, index, placement in zip(
        spec.mesh.shape, spec.mesh.get_coordinate(), spec.placements, strict=True
    ):
        if not (placement.is_replicate() or placement.is_partial()):
            seed = (seed * size + index) % (1 << 62)
    state = torch.get_rng_state()
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(state)


@row(
    "torch.distributed.tensor._random.OffsetBasedRNGTracker",
    "It gives shards different random numbers by editing the state of a GPU's generator.",
)
def seed_each_shard() -> None:
    def patch(module: Any) -> None:
        @wraps(module.OffsetBasedRNGTracker, "__init__")
        def _(
            original: Callable[..., None], self: Any, mesh: Any, run_state_sync: bool = True
        ) -> None:
            original(self, mesh, run_state_sync and mesh.device_type != "xla")
            if run_state_sync and mesh.device_type == "xla":
                torch.distributed.broadcast(state := torch.get_rng_state(), 0)
                torch.set_rng_state(state)

        @wraps(module.OffsetBasedRNGTracker, "_distribute_region")
        def _(original: Callable[..., Any], self: Any, spec: Any, generator: Any = None) -> Any:
            if spec.mesh.device_type != "xla":
                return original(self, spec, generator)
            is_on = self.distribute_region_enabled
            return _stream_of_shard(spec, generator) if is_on else contextlib.nullcontext()

    after_import("torch.distributed.tensor._random", patch)


@row(
    "torch.UntypedStorage.resize_", "It has a fixed list of devices, and FSDP frees weights by it."
)
def resize_storages() -> None:
    @wraps(UntypedStorage, "resize_")
    def _(original: Callable[..., Any], self: UntypedStorage, size: int) -> Any:
        if self.device.type != "xla":
            return original(self, size)
        _C.resize_storage(self, size)
        return self


@row(
    "torch.distributed.fsdp.fully_shard",
    "Its default mesh is of GPUs or CPUs, and its operator that packs shards skips this device.",
)
def shard_fully_on_the_device() -> None:
    def pack(shards: list[Tensor], room: Tensor, sizes: Any, count: int, rank: int) -> Any:
        # The gather overwrites all of `room`, so the shards need not pass through it.
        return torch.cat([each.detach().to(room.dtype) for each in shards]), room

    def patch(module: Any) -> None:
        torch.library.impl("fsdp::all_gather_copy_in", "XLA", pack)

        @wraps(module, "_init_default_mesh")
        def _(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            dist = torch.distributed
            if not dist.is_initialized() or dist.get_backend() != "xla":
                return original(*args, **kwargs)
            return dist.init_device_mesh("xla", (dist.get_world_size(),), **kwargs)

    after_import("torch.distributed.fsdp._fully_shard._fully_shard", patch)


@row(
    "torch.nn.parallel.DistributedDataParallel._pre_forward",
    "In its second step it reads the order of its buckets, which `full_graph=True` would refuse.",
)
def let_ddp_reorder_its_buckets() -> None:
    @wraps(torch.nn.parallel.DistributedDataParallel, "_pre_forward")
    def _(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
        is_traced = torch.compiler.is_compiling()
        if is_traced or self._has_rebuilt_buckets or _C.flush_policy() != _C.FlushPolicy.REFUSED:
            return original(self, *args, **kwargs)
        outer = _C.set_thread_flush_policy(_C.FlushPolicy.AS_NEEDED)
        try:
            return original(self, *args, **kwargs)
        finally:
            _C.set_thread_flush_policy(outer)


@row(
    "torch.distributed.checkpoint.FileSystemWriter",
    "It overwrites a checkpoint's files in place, so a rank that dies meanwhile ruins them.",
)
def replace_checkpoints_atomically() -> None:
    def patch(module: Any) -> None:
        class KeepsUntilRenamed(module.FileSystem):
            def rm_file(self, path: Any) -> None:
                pass

        def is_replacing(writer: Any) -> bool:
            is_ours = _C.device_was_used() and type(writer.fs) is module.FileSystem
            return is_ours and writer.use_collectives and writer._metadata_exists()

        @wraps(module._FileSystemWriter, "prepare_global_plan")
        def _(original: Callable[..., Any], self: Any, plans: list[Any]) -> list[Any]:
            plans, tag = original(self, plans), secrets.token_hex(4)
            if not is_replacing(self):
                return plans
            prefixes = (module._StoragePrefix(f"{p.storage_data.prefix}{tag}_") for p in plans)
            return [dataclasses.replace(each, storage_data=next(prefixes)) for each in plans]

        @wraps(module._FileSystemWriter, "finish")
        def _(original: Callable[..., None], self: Any, metadata: Any, results: Any) -> None:
            if not is_replacing(self):
                return original(self, metadata, results)
            system, self.fs = self.fs, KeepsUntilRenamed()
            try:
                original(self, metadata, results)
            finally:
                self.fs = system
            current = {each.relative_path for each in metadata.storage_data.values()}
            for path in self.path.glob(f"__*{module.DEFAULT_SUFFIX}"):
                if path.name not in current:
                    path.unlink()

    after_import("torch.distributed.checkpoint.filesystem", patch)


@row(
    "torch.Tensor",
    "With SPMD any device tensor may be sharded, and PyTorch/XLA's programs ask for its shards.",
    on_import=False,
)
def describe_shards(members: Mapping[str, Any]) -> None:
    for name, member in members.items():
        setattr(Tensor, name, member)
