"""Optimizers that can skip a step without reading a value on the host: PyTorch's fused ones."""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla import _unsupported

__getattr__ = _unsupported.missing_names(__name__)


class _SyncFree(torch.optim.Optimizer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.update(fused=True, foreach=None)
        super().__init__(*args, **kwargs)

    def step(
        self, closure: Callable[[], Any] | None = None, found_inf: torch.Tensor | None = None
    ) -> Any:
        """Changes nothing if `found_inf` is not zero."""
        plain: Any = super().step.__func__  # type: ignore[attr-defined]
        if getattr(plain, "hooked", False):  # this method calls the hooks already
            plain = plain.__wrapped__
        if found_inf is None:
            return plain(self, closure)
        if found_inf.numel() != 1:
            raise ValueError(f"found_inf must be one number, but has the shape {found_inf.shape}")
        self.found_inf = (found_inf.reshape(()) != 0).float()
        try:
            return plain(self, closure)
        finally:
            del self.found_inf


class SGD(_SyncFree, torch.optim.SGD):
    pass


class Adam(_SyncFree, torch.optim.Adam):
    pass


class AdamW(_SyncFree, torch.optim.AdamW):
    pass
