"""The private modules of PyTorch/XLA that frameworks import."""

from torch_xla import _unsupported

__getattr__ = _unsupported.missing_names(__name__)
