"""Lightning uses this instead of `_internal.tpu` when no pip distribution is named torch_xla."""

from typing import NoReturn

from torch_xla import _unsupported

__getattr__ = _unsupported.missing_names(__name__)


def version() -> NoReturn:
    """Lightning takes an OSError to mean that there is no TPU, and any answer to mean several."""
    raise OSError("Quickmatch does not know the version of any TPU")
