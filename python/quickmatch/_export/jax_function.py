"""An exported model as a function that JAX can call, and inline under `jax.jit`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

from quickmatch._export import mlir
from quickmatch._export.entry import Entry


def _as_array(tensor: Tensor, dtype: str) -> Any:
    raw = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return jnp.asarray(raw.view(jnp.dtype(dtype)).reshape(tensor.shape))


def as_arrays(arguments: Sequence[Entry], weights: Mapping[str, Tensor]) -> dict[Entry, Any]:
    with jax.enable_x64(True):
        return {
            entry: _as_array(weights[entry.name], entry.dtype)
            for entry in arguments
            if entry.role == "weight"
        }


def on_tensors(function: Callable[..., tuple[Any, ...]]) -> Callable[..., Any]:
    """The same function of CPU tensors. A single result is not in a tuple."""

    def call(*tensors: Tensor) -> Any:
        with jax.enable_x64(True):
            arrays = function(*(_as_array(x, Entry.of("", "input", x).dtype) for x in tensors))
        results = tuple(torch.from_dlpack(each).clone() for each in arrays)
        return results if len(results) > 1 else results[0]

    return call


def _require_valid(is_valid: Any) -> None:
    if not is_valid:
        raise IndexError("the exported model was given an index, or other value, out of range")


def jax_function(
    text: str, arguments: Sequence[Entry], results: Sequence[Entry], weights: dict[Entry, Any]
) -> Callable[..., tuple[Any, ...]]:
    # JAX has no public API that imports a foreign module. So we have it export a dummy function
    # with the same signature, and then replace that export's module with ours.
    def dummy(*_: Any) -> tuple[Any, ...]:
        return tuple(jnp.zeros(entry.shape, entry.dtype) for entry in results)

    with jax.enable_x64(True):
        types = [jax.ShapeDtypeStruct(entry.shape, entry.dtype) for entry in arguments]
        module = dataclasses.replace(
            jax.export.export(jax.jit(dummy, keep_unused=True))(*types),
            mlir_module_serialized=mlir.bytecode(text),
            _get_vjp=None,
        )
    call = jax.jit(module.call)
    wanted = [entry for entry in arguments if entry.role == "input"]

    def function(*inputs: Any) -> tuple[Any, ...]:
        with jax.enable_x64(True):  # PyTorch's indices have 64 bits
            given = {
                entry: jnp.asarray(value, entry.dtype)
                for entry, value in zip(wanted, inputs, strict=True)
            }
            values = weights | given
            outputs = call(*(values[entry] for entry in arguments))
        if results[-1].role != "check":
            return outputs
        if isinstance(outputs[-1], jax.core.Tracer):
            jax.debug.callback(_require_valid, outputs[-1])
        else:
            _require_valid(outputs[-1])
        return outputs[:-1]

    return function
