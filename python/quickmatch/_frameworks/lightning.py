"""An accelerator and strategies for Lightning's Trainer, behind `accelerator="xla"`.

Lightning is installed under two names, each with classes of its own, so ours are made for either.
"""

import importlib
import os
from typing import Any

import torch

from quickmatch import _C, backends, xla

DEVICE = torch.device("xla", 0)


def accelerator_class(package: str) -> type:
    class QuickmatchAccelerator(importlib.import_module(f"{package}.accelerators").CPUAccelerator):  # type: ignore[misc]
        """Each process has one device, so `devices` is the number of processes."""

        def setup_device(self, device: torch.device) -> None:
            xla.set_device(device)

        def get_device_stats(self, device: torch.device) -> dict[str, int]:
            return {"allocated": xla.memory_allocated(), "peak": xla.max_memory_allocated()}

        @classmethod
        def get_parallel_devices(cls, devices: int | str) -> list[torch.device]:
            return [DEVICE] * cls.parse_devices(devices)

        @staticmethod
        def auto_device_count() -> int:
            return backends.local_device_count()

        @staticmethod
        def name() -> str:
            return "xla"

    return QuickmatchAccelerator


class _SyncsEachStep:
    """Makes each step of a strategy one graph."""

    def _synced(self, name: str, *args: Any, **kwargs: Any) -> Any:
        result = getattr(super(), name)(*args, **kwargs)
        _C.sync()
        return result

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._synced("optimizer_step", *args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._synced("validation_step", *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._synced("test_step", *args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._synced("predict_step", *args, **kwargs)


def strategy_classes(package: str) -> tuple[type, type]:
    """For one process, and for several."""
    strategies = importlib.import_module(f"{package}.strategies")

    class QuickmatchStrategy(_SyncsEachStep, strategies.SingleDeviceStrategy):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__(DEVICE)

    class QuickmatchDDPStrategy(_SyncsEachStep, strategies.DDPStrategy):  # type: ignore[name-defined]
        def setup_distributed(self) -> None:
            """Lightning would bind the group to the device, which PyTorch allows only a GPU."""
            importlib.import_module("quickmatch.distributed.process_group")
            self.set_world_ranks()
            place = self.cluster_environment
            os.environ.update(MASTER_ADDR=place.main_address, MASTER_PORT=str(place.main_port))
            if not torch.distributed.is_initialized():
                torch.distributed.init_process_group(
                    "xla", rank=self.global_rank, world_size=self.world_size, timeout=self._timeout
                )
            super().setup_distributed()

        def _get_process_group_backend(self) -> str:
            return "xla"

        def determine_ddp_device_ids(self) -> None:
            return None

    return QuickmatchStrategy, QuickmatchDDPStrategy
