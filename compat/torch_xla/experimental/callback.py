"""Notice that a tensor has been computed."""

import threading
from collections.abc import Callable

import torch

from quickmatch import _C
from torch_xla import _unsupported

__getattr__ = _unsupported.missing_names(__name__)


def on_ready_callback(tensor: torch.Tensor, callback: Callable[[torch.Tensor], object]) -> None:
    """Starts the pending operations, and calls back on another thread once they have ended."""

    def wait_and_call() -> None:
        _C.wait_for_backend()
        callback(tensor)

    if _C.is_pending(tensor):
        _C.sync()
    threading.Thread(target=wait_and_call).start()


def on_ready_event(tensor: torch.Tensor) -> threading.Event:
    event = threading.Event()
    on_ready_callback(tensor, lambda _: event.set())
    return event
