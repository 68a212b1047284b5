"""A lazy-tensor compiler behind PyTorch's `xla` device. Importing this registers the device."""

import gc

# Importing PyTorch makes many objects and frees few, so looking for garbage meanwhile is a waste.
_was_collecting = gc.isenabled()
gc.disable()
try:
    from quickmatch import _bridge
finally:
    if _was_collecting:
        gc.enable()

__path__.append(_bridge.folder())

from quickmatch import _C, _patches, backends, dump, metrics, ops  # noqa: E402
from quickmatch._benchmark import Measurement, benchmark  # noqa: E402
from quickmatch._explain import Report, explain  # noqa: E402
from quickmatch._export import Exported, export  # noqa: E402
from quickmatch._mode import mode  # noqa: E402
from quickmatch._placeholders import placeholder, placeholders_like  # noqa: E402

__all__ = [
    "Exported",
    "Measurement",
    "Report",
    "backends",
    "benchmark",
    "dump",
    "explain",
    "export",
    "metrics",
    "mode",
    "ops",
    "placeholder",
    "placeholders_like",
    "sync",
]
__version__ = "0.1.0"


def sync() -> None:
    """Runs this thread's pending operations as one graph, and raises the first error among them."""
    _C.sync()


def load_ipython_extension(shell: object) -> None:
    """`%load_ext quickmatch` runs a notebook's later cells on the device."""
    from quickmatch._auto import notebook

    notebook.load(shell)


_patches.apply_on_import()
