"""`torch.load` for data that may come from anyone: tensors, plain values and NumPy's numbers."""

import os
from typing import IO, Any

import numpy
import torch


def _dtype_of_numbers(*args: Any) -> numpy.dtype[Any]:
    dtype = numpy.dtype(*args)
    if dtype.kind not in "biufc":  # an array of objects would be an array of raw pointers
        raise ValueError(f"only NumPy's numbers are safe to load, and not its dtype {dtype}")
    return dtype


def _numpy_globals() -> list[Any]:
    builders = numpy.zeros(1).__reduce__()[0], numpy.float64(0).__reduce__()[0]
    return [
        *(
            (builder, f"numpy.{package}.multiarray.{builder.__name__}")  # type: ignore[union-attr]
            for builder in builders
            for package in ("core", "_core")  # in NumPy 1, and since
        ),
        numpy.ndarray,
        (_dtype_of_numbers, "numpy.dtype"),
        *{type(numpy.dtype(code)) for code in "?bBhHiIlLqQefdFD"},
    ]


def load_safely(file: str | os.PathLike[str] | IO[bytes], device: str | None = None) -> Any:
    # Leaving the block forgets what it allowed, even if the program had allowed that too.
    allowed = torch.serialization.get_safe_globals()
    more = [each for each in _numpy_globals() if each not in allowed]
    with torch.serialization.safe_globals(more):
        return torch.load(file, device, weights_only=True)
