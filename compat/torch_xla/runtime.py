"""The device type, and this process's rank. There is one process for each device."""

import os

from quickmatch import _C, backends, distributed
from torch_xla import _unsupported

__getattr__ = _unsupported.missing_names(__name__)

device_type = backends.device_type
set_device_type = backends.set_device_type
local_device_count = backends.local_device_count
world_size = process_count = global_runtime_device_count = distributed.world_size
global_ordinal = process_index = distributed.rank
local_ordinal = distributed.local_rank
local_process_count = distributed.local_world_size
host_index = distributed.host_index

_is_spmd = False


def global_device_count() -> int:
    return max(world_size(), local_device_count())


def addressable_device_count() -> int:
    return 1


def use_spmd(auto: bool = False, force_tensors_on_spmd_device: bool = False) -> None:
    """On one device, sharding changes nothing."""
    global _is_spmd
    if global_device_count() > 1:
        raise NotImplementedError("Quickmatch does not support SPMD over several devices")
    _is_spmd = True


def is_spmd() -> bool:
    return _is_spmd


def initialize_cache(path: str | os.PathLike[str], readonly: bool = False) -> None:
    """Keeps the CPU compiler's machine code under `path`, and not in the user's cache."""
    if backends.is_started():
        raise RuntimeError("initialize_cache must come before the device is first used")
    _C.use_cache(os.path.join(os.path.abspath(path), "quickmatch"), readonly)


def get_num_cached_compilation_graph() -> int:
    return _C.cached_executables()
