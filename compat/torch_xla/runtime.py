"""The device type, and this process's rank. Without SPMD, there is one process for each device."""

import os
import socket

from quickmatch import _C, backends, distributed
from torch_xla import _unsupported

__getattr__ = _unsupported.missing_names(__name__)

device_type = backends.device_type
set_device_type = backends.set_device_type
local_device_count = backends.local_device_count
world_size = process_count = distributed.world_size
global_ordinal = process_index = distributed.rank
local_ordinal = distributed.local_rank
local_process_count = distributed.local_world_size
host_index = distributed.host_index

is_spmd = _C.uses_spmd


def addressable_runtime_device_count() -> int:
    if not is_spmd():
        return 1
    return local_device_count() if device_type() == "CPU" else _C.spmd_device_count()


def global_runtime_device_count() -> int:
    return world_size() * addressable_runtime_device_count()


def global_device_count() -> int:
    return 1 if is_spmd() else max(world_size(), local_device_count())


def addressable_device_count() -> int:
    return 1


def runtime_device_attributes(device: str) -> dict[str, object]:
    """Only a TPU's devices have more attributes than their names, and we do not read those."""
    return {"name": str(device)}


def global_runtime_device_attributes() -> list[dict[str, object]]:
    names = (f"{device_type()}:{index}" for index in range(global_runtime_device_count()))
    return list(map(runtime_device_attributes, names))


def get_master_ip() -> str:
    return socket.gethostbyname(os.environ.get("MASTER_ADDR", "localhost"))


def is_bf16_supported() -> bool:
    return True


def use_spmd(auto: bool = False, force_tensors_on_spmd_device: bool = False) -> None:
    """Makes all of a plugin's devices this process's one `xla` device, by setting XLA_USE_SPMD."""
    if auto:
        raise NotImplementedError(
            "Quickmatch does not support automatic sharding: mark the tensors"
        )
    if world_size() > 1:
        raise NotImplementedError("SPMD runs in one process: across processes, use DTensor")
    if not is_spmd() and backends.is_started() and device_type() != "CPU":
        raise RuntimeError("on a plugin, use_spmd() must come before the device is first used")
    os.environ["XLA_USE_SPMD"] = "1"


def initialize_cache(path: str | os.PathLike[str], readonly: bool = False) -> None:
    """Keeps the CPU compiler's machine code under `path`, and not in the user's cache."""
    if backends.is_started():
        raise RuntimeError("initialize_cache must come before the device is first used")
    _C.use_cache(os.path.join(os.path.abspath(path), "quickmatch"), readonly)


def get_num_cached_compilation_graph() -> int:
    return _C.cached_executables()
