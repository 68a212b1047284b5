"""The table of everything that Quickmatch changes in other libraries.

Each `@row` in this package has a target, a reason, and the function that applies it. A new row
needs a program in tests/device/patch_programs.py that fails without it. The tests run that program
with and without the patch, so they also show when a library's new release has made a row needless.
"""

from quickmatch._patches import (
    compiling,
    control_flow,
    device,
    libraries,
    processes,
    sharding,
    storages,
    timers,
)
from quickmatch._patches.table import PATCHES, apply_on_import

__all__ = [
    "PATCHES",
    "apply_on_import",
    "compiling",
    "control_flow",
    "device",
    "libraries",
    "processes",
    "sharding",
    "storages",
    "timers",
]
