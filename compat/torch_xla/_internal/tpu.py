"""Lightning calls this module to decide whether to use a TPU."""

from torch_xla import _unsupported, runtime

__getattr__ = _unsupported.missing_names(__name__)


def num_available_devices() -> int:
    return runtime.local_device_count() if runtime.device_type() == "TPU" else 0
