"""Maps a function over the tensors in arbitrarily nested containers and objects."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], data: Any) -> Any:
    """Containers keep their types. An object that appears twice is converted once."""
    done: dict[int, tuple[Any, Any]] = {}  # the original is kept, so that its id is not used again

    def visit(value: Any) -> Any:
        if id(value) not in done:
            done[id(value)] = (value, rebuild(value))
        return done[id(value)][1]

    def rebuild(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return function(value)
        if isinstance(value, PackedSequence):  # its batch sizes stay on the CPU
            tensors, sizes, *orders = value
            return PackedSequence(visit(tensors), sizes, *map(visit, orders))
        if isinstance(value, MutableMapping):
            result = copy.copy(value)
            for key, item in value.items():
                result[key] = visit(item)
            return result
        if isinstance(value, Mapping):
            return {key: visit(item) for key, item in value.items()}
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make(map(visit, value))
        if isinstance(value, list | tuple | set):
            return type(value)([visit(item) for item in value])
        if names := _fields(value):
            result = copy.copy(value)
            for name in names:
                object.__setattr__(result, name, visit(getattr(value, name)))
            return result
        return value

    return visit(data)


def _fields(value: Any) -> list[str]:
    """The attributes to visit: of a dataclass, or of a custom batch object that holds tensors."""
    if isinstance(value, type):
        return []
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    attributes = getattr(value, "__dict__", {})
    holds_tensors = any(isinstance(each, torch.Tensor) for each in attributes.values())
    return list(attributes) if holds_tensors or isinstance(value, SimpleNamespace) else []
