"""Exports models as StableHLO with safetensors weights, for JAX and other StableHLO runtimes."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from quickmatch._export.exported import Exported
from quickmatch._export.mlir import bytecode
from quickmatch._export.programs import on_device, trace_program
from quickmatch._export.tracing import trace

__all__ = ["Exported", "bytecode", "export", "on_device", "trace_program"]


def export(
    model: Callable[..., Any],
    example_inputs: Any,
    path: str | os.PathLike[str],
    dynamic_shapes: Any = None,
) -> Exported:
    """Writes `model`, for inputs of the examples' shapes, to the directory `path`.

    `example_inputs` is a tensor, a tuple of arguments or a mapping of keyword arguments. Only the
    shapes and dtypes of its tensors count. They and the model may be on any device, `meta`
    included, or be placeholders. The model is traced and never run.

    `dynamic_shapes` is as `torch.export.export` takes it, and the model must then be a module that
    `torch.export` can capture.
    """
    args, kwargs = (example_inputs,), {}
    if isinstance(example_inputs, Mapping):
        args, kwargs = (), dict(example_inputs)  # type: ignore[assignment]
    elif isinstance(example_inputs, tuple | list):
        args = tuple(example_inputs)
    if dynamic_shapes is None:
        exported = trace(model, args, kwargs)
    else:
        program = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)  # type: ignore[arg-type]
        exported = trace_program(program)
    exported.save(path)
    return exported
