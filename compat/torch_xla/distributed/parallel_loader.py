"""Loaders that move each batch to the device, and sync between batches."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

import torch_xla
from torch_xla import _containers, _unsupported

__getattr__ = _unsupported.missing_names(__name__)


class PerDeviceLoader:
    """One pass over a loader."""

    def __init__(
        self, loader: Iterable[Any], device: torch.device, batches_per_step: int, sharding: Any
    ) -> None:
        self._sharding = sharding
        self._loader, self._device, self._batches_per_step = loader, device, batches_per_step
        self._batches = iter(loader)
        self._count = 0

    def __iter__(self) -> Iterator[Any]:
        return self

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __next__(self) -> Any:
        if self._count % self._batches_per_step == 0:
            torch_xla.sync()
        try:
            batch = next(self._batches)
        except StopIteration:
            if self._count % self._batches_per_step != 0:
                torch_xla.sync()
            raise
        self._count += 1
        return _containers.send(batch, self._device, self._sharding)

    next = __next__

    def close(self) -> None:
        self._batches = iter(())


class ParallelLoader:
    """Starts no threads, so the arguments for prefetching and transfer threads have no effect."""

    def __init__(
        self,
        cpu_loader: Iterable[Any],
        devices: Sequence[torch.device | str],
        batchdim: int = 0,
        batches_per_execution: int = 1,
        loader_prefetch_size: int = 16,
        device_prefetch_size: int = 8,
        host_to_device_transfer_threads: int = 1,
        input_sharding: Any = None,
    ) -> None:
        if len(devices) != 1:
            raise ValueError(f"a process has one device, but got {len(devices)}")
        if batches_per_execution < 1:
            raise ValueError(
                f"batches_per_execution is {batches_per_execution}, but must be positive"
            )
        self._device = torch.device(devices[0])
        self._pass = PerDeviceLoader(
            cpu_loader, self._device, batches_per_execution, input_sharding
        )

    def per_device_loader(self, device: torch.device | str) -> PerDeviceLoader:
        asked = torch.device(device)
        if (asked.type, asked.index or 0) != (self._device.type, self._device.index or 0):
            raise ValueError(f"this loader is for {self._device}, and not for {asked}")
        return self._pass

    def per_device_samples(self) -> int:
        return len(self._pass)

    def close(self) -> None:
        self._pass.close()


class MpDeviceLoader:
    """Wraps a loader for any number of passes. `kwargs` are ParallelLoader's."""

    def __init__(self, loader: Iterable[Any], device: torch.device | str, **kwargs: Any) -> None:
        self._loader, self._device, self._parallel_loader_kwargs = loader, device, kwargs

    def __iter__(self) -> Iterator[Any]:
        loader = ParallelLoader(self._loader, [self._device], **self._parallel_loader_kwargs)
        return loader.per_device_loader(self._device)

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    @property
    def dataset(self) -> Any:
        """accelerate looks at this when it saves or loads its state."""
        return self._loader.dataset  # type: ignore[attr-defined]
