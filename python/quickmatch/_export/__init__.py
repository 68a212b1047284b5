"""Exports models as StableHLO with safetensors weights, for JAX and other StableHLO runtimes."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from quickmatch._export.exported import Exported
from quickmatch._export.tracing import trace

__all__ = ["Exported", "export", "trace"]


def export(
    model: Callable[..., Any], example_inputs: Any, path: str | os.PathLike[str]
) -> Exported:
    """Writes `model`, for inputs of the examples' shapes, to the directory `path`.

    `example_inputs` is a tensor, a tuple of arguments or a mapping of keyword arguments. Only the
    shapes and dtypes of its tensors count. They and the model may be on any device, `meta`
    included, or be placeholders. The model is traced and never run.
    """
    if isinstance(example_inputs, Mapping):
        exported = trace(model, (), dict(example_inputs))
    elif isinstance(example_inputs, tuple | list):
        exported = trace(model, tuple(example_inputs), {})
    else:
        exported = trace(model, (example_inputs,), {})
    exported.save(path)
    return exported
