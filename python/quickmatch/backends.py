"""Which backend runs the xla device: Quickmatch's own CPU compiler, or a PJRT plugin.

The choice is made from `PJRT_DEVICE` and `PJRT_LIBRARY_PATH` when the device is first used.
"""

import os
import sys

from quickmatch import _C

__all__ = ["description", "device_type", "is_started", "local_device_count", "set_device_type"]

_C.set_package_directories([os.path.abspath(each) for each in sys.path])


def device_type() -> str:
    """CPU, CUDA, TPU, or LIBRARY for another plugin. This does not start the backend."""
    return _C.device_type()


def set_device_type(name: str) -> None:
    """Sets `PJRT_DEVICE`, for this process and those that it starts."""
    _C.check_device_type(name)
    if is_started() and name not in (device_type(), os.environ.get("PJRT_DEVICE")):
        raise RuntimeError(
            f"cannot set the device type to {name}: the xla device already runs on {device_type()}"
        )
    os.environ["PJRT_DEVICE"] = name


def is_started() -> bool:
    """Whether the device has been used, after which its backend cannot change."""
    return _C.backend_is_started()


def local_device_count() -> int:
    """The devices on this host, each of which gets a process. This does not start the backend."""
    return _C.local_device_count()


def description() -> str:
    """Starts the backend, and returns the name of its device, such as `cpu:0 (cpu)`."""
    return _C.backend_description()
