"""The precision of float32 matmuls on a plugin."""

import torch

from torch_xla import _unsupported

__getattr__ = _unsupported.missing_names(__name__)

DEFAULT, HIGH, HIGHEST = "default", "high", "highest"

_lower_precision = HIGH


def set_mat_mul_precision(precision: str) -> None:
    """Below the highest, a plugin's float32 matmuls may use TF32."""
    global _lower_precision
    if precision not in (DEFAULT, HIGH, HIGHEST):
        raise ValueError(f"the precision is {precision!r}, but must be default, high or highest")
    torch.backends.cuda.matmul.allow_tf32 = precision != HIGHEST
    _lower_precision = HIGH if precision == HIGHEST else precision


def get_mat_mul_precision() -> str:
    return _lower_precision if torch.backends.cuda.matmul.allow_tf32 else HIGHEST
