"""PyTorch's own GRU, whose steps the device already compiles once."""

from torch.nn import GRU

__all__ = ["GRU"]
