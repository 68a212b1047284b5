"""`xm`: the device, its steps, its random state and its checkpoints."""

import os
import time
from collections.abc import Callable, Container, Iterable, Sequence
from typing import IO, Any

import torch

import quickmatch
import torch_xla
from quickmatch import _C, _export, _patches
from quickmatch._placeholders import pending_tensors
from torch_xla import _containers, _unsupported, runtime
from torch_xla._steps import add_step_closure as add_step_closure
from torch_xla.core import _replicas, _saving
from torch_xla.core._random_state import fork_rng as fork_rng
from torch_xla.core._random_state import get_rng_state as get_rng_state
from torch_xla.core._random_state import set_rng_state as set_rng_state
from torch_xla.core._replicas import *  # noqa: F403

__getattr__ = _unsupported.missing_names(__name__)

Device = torch.device | str


def xla_device(n: int | None = None, devkind: str | None = None) -> torch.device:
    if devkind not in (None, runtime.device_type()):
        raise ValueError(f"there is no {devkind} device: PJRT_DEVICE is {runtime.device_type()}")
    return torch_xla.device(n)


def is_xla_tensor(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "xla"


def xla_real_devices(devices: Iterable[Device] | None = None) -> list[str]:
    if devices is None:
        return torch_xla.real_devices()
    for device in (listed := list(devices)):
        torch.xla.set_device(device)  # type: ignore[attr-defined]
    return torch_xla.real_devices() * len(listed)


def xla_device_hw(device: Device) -> str:
    return xla_real_devices([device])[0].partition(":")[0]


def get_xla_supported_devices(
    devkind: str | None = None, max_devices: int | None = None
) -> list[str]:
    # accelerate calls this function as it starts.
    _patches.libraries.give_accelerate_a_local_rank.apply(runtime.local_ordinal())
    return [str(torch_xla.device())] if devkind in (None, runtime.device_type()) else []


def get_stablehlo(tensors: Iterable[torch.Tensor] | None = None) -> str:
    """The graph that computes `tensors`, or all pending tensors, as text. It runs nothing."""
    return quickmatch.dump.stablehlo(pending_tensors() if tensors is None else tensors)


def get_stablehlo_bytecode(tensors: Iterable[torch.Tensor] | None = None) -> bytes:
    """The same as a portable artifact. This needs jaxlib."""
    return _export.bytecode(get_stablehlo(tensors))


def xla_device_kind(device: Device | None = None) -> str:
    torch.xla.set_device(device)  # type: ignore[attr-defined]
    return quickmatch.backends.description().partition("(")[2].removesuffix(")") or "cpu"


def xla_replication_devices(local_devices: Iterable[Device] | None = None) -> list[str]:
    return [f"{runtime.device_type()}:{rank}" for rank in range(runtime.world_size())]


def do_on_ordinals(
    target: Callable[..., Any], data: Any = (), ordinals: Container[int] = (0,)
) -> Any:
    """Calls `target(*data)` on these ranks, with the tensors on the CPU. All ranks must call it."""
    is_chosen = runtime.global_ordinal() in ordinals
    on_host = _maybe_convert_to_cpu(data, convert=is_chosen)
    result = target(*on_host) if is_chosen else None
    _replicas.rendezvous("do_on_ordinals")
    return result


def get_memory_info(device: Device | None = None) -> dict[str, int]:
    """`bytes_used` counts the tensors that have values, and no cache or temporary."""
    if xla_device_hw(device or "xla") != "CPU":
        raise NotImplementedError("Quickmatch knows the memory of the CPU device only")
    return {"bytes_used": _C.bytes_in_use(), "bytes_limit": _C.memory_limit()}


def mark_step(wait: bool = False, reset_scope: bool = True) -> None:
    torch_xla.sync(wait)


def wait_device_ops(devices: Sequence[str] = ()) -> None:
    torch.xla.synchronize()  # type: ignore[attr-defined]


def unlazy(tensors: Sequence[torch.Tensor]) -> None:
    wait_device_ops()


def optimization_barrier_(tensors: Sequence[torch.Tensor]) -> None:
    """Keeps the compiler from merging or fusing later operations with earlier ones."""
    if not all(map(is_xla_tensor, tensors)):
        raise ValueError("optimization_barrier_ takes tensors on the xla device")
    _C.add_optimization_barrier()


def send_cpu_data_to_device(datas: Any, device: Device, input_sharding: Any = None) -> Any:
    """Copies nested containers to the device. A bare tensor comes back in a list, as upstream."""
    nest = [datas] if isinstance(datas, torch.Tensor) else datas
    return _containers.send(nest, device, input_sharding)


def _maybe_convert_to_cpu(data: Any, convert: bool = True) -> Any:
    """Copies nested containers to the CPU. Tied weights stay tied."""
    quickmatch.sync()
    copies: dict[tuple[Any, ...], torch.Tensor] = {}

    def on_host(tensor: torch.Tensor) -> torch.Tensor:
        if not is_xla_tensor(tensor) or tensor.numel() == 0 or tensor.is_conj() or tensor.is_neg():
            return tensor.cpu()
        view = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if view not in copies:
            copies[view] = tensor.cpu()
        return copies[view]

    return _containers.map_tensors(on_host, data) if convert else data


def save(
    data: Any,
    file_or_path: IO[bytes] | str | os.PathLike[str],
    master_only: bool = True,
    global_master: bool = False,
) -> None:
    """`torch.save`, with device tensors saved as CPU tensors. Every process must call it."""
    quickmatch.sync()
    ordinal = runtime.global_ordinal() if global_master else runtime.local_ordinal()
    if ordinal == 0 or not master_only:
        _saving.save_for_cpu(data, file_or_path)


class RateTracker:
    """Samples a second: `rate` is a moving average, and `global_rate` the mean since the start."""

    def __init__(self, smooth_factor: float | None = None) -> None:
        self._smoothing = 0.4 if smooth_factor is None else smooth_factor
        self._start = self._last_time = time.perf_counter()
        self._count = self._last_count = 0.0
        self._rate: float | None = None

    def add(self, count: float) -> None:
        self._count += count

    def update(self, count: float) -> float:
        """Sets the total number of samples so far, and returns `rate()`."""
        self._count = count
        return self.rate()

    def rate(self) -> float:
        now = time.perf_counter()
        if self._count != self._last_count and now > self._last_time:
            latest = (self._count - self._last_count) / (now - self._last_time)
            earlier = latest if self._rate is None else self._rate
            self._rate = self._smoothing * earlier + (1 - self._smoothing) * latest
            self._last_time, self._last_count = now, self._count
        return self._rate or 0.0

    def global_rate(self) -> float:
        return self._count / (time.perf_counter() - self._start)
