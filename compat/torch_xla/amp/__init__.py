"""Mixed precision: PyTorch's own, for this device."""

from typing import Any

import torch

from torch_xla import _unsupported
from torch_xla.amp import syncfree

__all__ = ["GradScaler", "autocast", "syncfree"]
__getattr__ = _unsupported.missing_names(__name__)


class autocast(torch.autocast):
    def __init__(
        self,
        device: torch.device | str,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        cache_enabled: bool = True,
    ) -> None:
        super().__init__(torch.device(device).type, dtype or torch.bfloat16, enabled, cache_enabled)


class GradScaler(torch.amp.GradScaler):
    """With a `syncfree` optimizer, deciding whether to skip a step causes no graph break."""

    def __init__(self, *args: Any, use_zero_grad: bool = False, **kwargs: Any) -> None:
        if use_zero_grad:
            raise NotImplementedError("use_zero_grad is not supported: use a syncfree optimizer")
        super().__init__("xla", *args, **kwargs)
