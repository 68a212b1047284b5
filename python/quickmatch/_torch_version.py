"""The extension uses PyTorch's C++ interface, so it loads beside one minor release only."""

import torch

from quickmatch_autoload import SUPPORTED_TORCH, is_torch_supported


def require_supported() -> None:
    if not is_torch_supported():
        raise ImportError(
            f"Quickmatch was built for torch {SUPPORTED_TORCH}, but torch {torch.__version__} is "
            f"installed. Run: pip install 'torch=={SUPPORTED_TORCH}.*'"
        )
