"""Placeholders, which are the only supported part of PyTorch/XLA's builder."""

from collections.abc import Sequence

import torch

import quickmatch
from torch_xla import _unsupported

__getattr__ = _unsupported.missing_names(__name__)


def create_placeholder_tensor(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return quickmatch.placeholder(shape, dtype)
