import contextlib
from collections.abc import Iterator
from typing import Literal

from quickmatch import _C


@contextlib.contextmanager
def mode(name: Literal["compile", "strict", "reference", "check"]) -> Iterator[None]:
    """Overrides QUICKMATCH_MODE for all threads during the block. It syncs before and after."""
    _C.sync()
    outer = _C.get_mode()
    _C.set_mode(name)
    try:
        yield
        _C.sync()
    finally:
        _C.set_mode(outer)
