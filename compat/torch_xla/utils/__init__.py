"""Checkpointing, serialization and synthetic data."""

from torch_xla import _unsupported

__getattr__ = _unsupported.missing_names(__name__)
