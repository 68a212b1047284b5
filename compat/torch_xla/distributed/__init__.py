"""Data loaders, multiprocessing, process groups and sharding."""

from torch_xla import _unsupported

__getattr__ = _unsupported.missing_names(__name__)
