"""The interface of PyTorch/XLA, as a thin layer over Quickmatch."""

import contextlib
import sys

import torch

from torch_xla import _XLAC, _settings, _unsupported, runtime
from torch_xla._steps import compile, step, sync
from torch_xla.distributed import xla_backend as _xla_backend  # noqa: F401
from torch_xla.distributed.xla_multiprocessing import launch

__all__ = [
    "_XLAC",
    "compile",
    "device",
    "device_count",
    "devices",
    "launch",
    "manual_seed",
    "real_devices",
    "runtime",
    "step",
    "sync",
]
__version__ = "2.9.0"  # the release of PyTorch/XLA whose interface this follows
__getattr__ = _unsupported.missing_names(__name__)


def device(index: int | None = None) -> torch.device:
    """Each process has one device."""
    runtime.device_type()  # refuses a bad PJRT_DEVICE
    _settings.apply()
    if index not in (None, 0):
        raise IndexError(f"there is no device xla:{index}, only xla:0")
    return torch.device("xla", 0)


def devices() -> list[torch.device]:
    return [device()]


def real_devices() -> list[str]:
    return [f"{runtime.device_type()}:{runtime.local_ordinal()}"]


def device_count() -> int:
    return len(devices())


def manual_seed(seed: int, device: torch.device | str | None = None) -> None:
    """Seeds the default generator, which has the device's stream and the CPU's."""
    torch.xla.set_device(device or None)  # type: ignore[attr-defined]
    torch.default_generator.manual_seed(int(seed))


sys.meta_path.append(_unsupported.MissingModules())
# Frameworks import this package even if they never use it, so a bad setting raises only later.
with contextlib.suppress(ValueError):
    _settings.apply()
