"""DLPack capsules, whose memory is the host's."""

from typing import Any

import torch

from quickmatch import _C


def to_dlpack(xla_tensor: torch.Tensor) -> Any:
    """The capsule aliases the tensor, as a NumPy array would."""
    if xla_tensor.device.type != "xla":
        raise ValueError(f"expected a tensor on the xla device, but got one on {xla_tensor.device}")
    return torch.utils.dlpack.to_dlpack(_C.host_alias(xla_tensor))


def from_dlpack(ext_tensor: Any) -> torch.Tensor:
    """Returns a copy on the device."""
    return torch.from_dlpack(ext_tensor).to("xla", copy=True)
