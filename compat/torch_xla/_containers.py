"""Maps a function over the tensors in arbitrarily nested containers and objects."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], data: Any) -> Any:
    return map_selected(lambda value: isinstance(value, torch.Tensor), function, data)


def map_selected(selects: Callable[[Any], bool], function: Callable[[Any], Any], data: Any) -> Any:
    """Containers keep their types. An object that appears twice is converted once."""
    done: dict[int, tuple[Any, Any]] = {}  # the original is kept, so that its id is not used again

    def visit(value: Any) -> Any:
        if id(value) not in done:
            done[id(value)] = (value, rebuild(value))
        return done[id(value)][1]

    def rebuild(value: Any) -> Any:
        if selects(value):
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
        if names := _fields(value, selects):
            result = copy.copy(value)
            for name in names:
                object.__setattr__(result, name, visit(getattr(value, name)))
            return result
        return value

    return visit(data)


def send(data: Any, device: torch.device | str, sharding: Any = None) -> Any:
    """Moves the tensors. `sharding` is a ShardingSpec for those of its rank, or a dict of them."""
    if isinstance(sharding, Mapping):
        if not isinstance(data, Mapping) or (missing := sharding.keys() - data.keys()):
            what = f"has no {min(missing)!r}" if isinstance(data, Mapping) else "is no dict"
            raise KeyError(f"input_sharding is by key, but the batch {what}")
        return {key: send(value, device, sharding.get(key)) for key, value in data.items()}

    def move(tensor: torch.Tensor) -> torch.Tensor:
        moved = tensor.to(device)
        if sharding is not None and sharding.can_apply(moved):
            sharding.apply(moved)
        return moved

    return map_tensors(move, data)


def _fields(value: Any, selects: Callable[[Any], bool]) -> list[str]:
    """The attributes to visit: of a dataclass, or of a custom batch object that holds tensors."""
    if isinstance(value, type):
        return []
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    attributes = getattr(value, "__dict__", {})
    holds_tensors = any(map(selects, attributes.values()))
    return list(attributes) if holds_tensors or isinstance(value, SimpleNamespace) else []
