"""`torch.xla`: what PyTorch expects of a device's module.

There is one device. The default CPU generator carries its random stream too, so the functions for
random state here read and write that generator.
"""

import contextlib
import time

import torch

from quickmatch import _C

Device = torch.device | str | int | None

_initialized = True  # activation checkpointing saves a device's random state only if this is set


def _check(device: Device) -> None:
    if device is None:
        return
    named = torch.device("xla", max(device, 0)) if isinstance(device, int) else torch.device(device)
    if named.type != "xla" or named.index not in (None, 0):
        raise ValueError(f"expected the device xla:0, but got {named}")


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: Device) -> None:
    _check(device)


def device(device: Device) -> contextlib.AbstractContextManager[None]:
    _check(device)
    return contextlib.nullcontext()


def synchronize(device: Device = None) -> None:
    _check(device)
    _C.sync(wait=True)


class Event:
    """The device runs everything in order, so an event has nothing to wait for but the host."""

    def __init__(self, enable_timing: bool = False, *args: object, **kwargs: object) -> None:
        self._is_timed, self._time = enable_timing, 0.0

    def record(self, stream: object = None) -> None:
        """If the event is timed, this runs the pending operations."""
        if self._is_timed:
            synchronize()
            self._time = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        """In milliseconds."""
        if not (self._time and end_event._time):
            raise RuntimeError("both events must be made with enable_timing=True, and be recorded")
        return 1e3 * (end_event._time - self._time)

    def wait(self, stream: object = None) -> None:
        pass

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        """Reading a tensor waits for it, so there is no need to break the graph here."""


class Stream(contextlib.nullcontext[None]):
    """All streams are the one on which the device runs everything."""

    stream_id = device_index = 0
    device = torch.device("xla", 0)
    device_type = torch._C._autograd.DeviceType.XLA.value

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def wait_event(self, event: Event) -> None:
        pass

    def wait_stream(self, stream: "Stream") -> None:
        pass

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        synchronize()


_stream = Stream()


def current_stream(device: Device = None) -> Stream:
    _check(device)
    return _stream


def stream(stream: Stream | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def memory_allocated(device: Device = None) -> int:
    """Runs the pending operations, and returns the bytes that the device then holds."""
    synchronize(device)
    return _C.allocated_bytes()


def max_memory_allocated(device: Device = None) -> int:
    """The most that it has held, a graph's temporaries included, since the last reset."""
    synchronize(device)
    return _C.peak_allocated_bytes()


def reset_peak_memory_stats(device: Device = None) -> None:
    synchronize(device)
    _C.reset_peak_allocated_bytes()


def empty_cache() -> None:
    """Gives freed memory, which the device keeps for reuse, back to the system."""
    synchronize()
    _C.release_cached_memory()


def manual_seed(seed: int) -> None:
    torch.default_generator.manual_seed(int(seed))


manual_seed_all = manual_seed


def initial_seed() -> int:
    return torch.initial_seed()


def get_rng_state(device: Device = None) -> torch.Tensor:
    _check(device)
    return torch.get_rng_state()


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    _check(device)
    torch.set_rng_state(new_state)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]
