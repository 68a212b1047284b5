"""Eager mode, loops and attention."""

import contextlib
from collections.abc import Iterator

import quickmatch
from quickmatch import _C
from torch_xla import _unsupported

__getattr__ = _unsupported.missing_names(__name__)

_is_eager = False


def eager_mode(enable: bool) -> None:
    """Runs each operation as it is called, on every thread, except inside `torch_xla.compile`."""
    global _is_eager
    if enable:
        quickmatch.sync()
    _C.set_default_flush_policy(
        _C.FlushPolicy.AFTER_EACH_CALL if enable else _C.FlushPolicy.AS_NEEDED
    )
    _is_eager = bool(enable)


def is_eager_mode() -> bool:
    return _is_eager


@contextlib.contextmanager
def eager_mode_context(enable: bool) -> Iterator[None]:
    outer = _is_eager
    eager_mode(enable)
    try:
        yield
    finally:
        eager_mode(outer)
