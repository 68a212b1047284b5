"""Checkpoints that are saved one tensor at a time. Each is one ordinary file of `torch.save`."""

import os
from typing import Any

from torch_xla import _unsupported
from torch_xla.core import xla_model
from torch_xla.core._loading import load_safely

__getattr__ = _unsupported.missing_names(__name__)


def save(
    data: Any, path: str | os.PathLike[str], master_only: bool = True, global_master: bool = False
) -> None:
    xla_model.save(data, path, master_only, global_master)


def load(path: str | os.PathLike[str]) -> Any:
    return load_safely(path)
