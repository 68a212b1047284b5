"""The saved format of a sharded optimizer's state, and resharding it for another world size.

A shard is an optimizer's state dict with these entries, each keyed by the parameter's index:

    shape_info               its "shape", and the "range" of its row-major elements that is held
    base_state               the base optimizer's state for those elements
    sharded_master_weights   their master copy, if they have one
"""

import copy
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

VERSION = 1

StateDict = dict[str, Any]


def check_version(version: object, subject: str) -> None:
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"{subject} has no version, so Quickmatch did not write it")
    if version > VERSION:
        raise ValueError(
            f"{subject} has version {version}, and this Quickmatch reads up to version {VERSION}"
        )


def empty_shard() -> StateDict:
    return {"version": VERSION, "shape_info": {}, "base_state": {}, "sharded_master_weights": {}}


def piece_shape(shape: Sequence[int], start: int, stop: int) -> tuple[int, ...]:
    return tuple(shape) if stop - start == math.prod(shape) else (stop - start,)


def overlap(first: StateDict, second: StateDict) -> bool:
    """Whether two shards have an element of some parameter in common."""
    ranges = (
        (info["range"], second["shape_info"][index]["range"])
        for index, info in first["shape_info"].items()
        if index in second["shape_info"]
    )
    return any(max(a[0], b[0]) < min(a[1], b[1]) for a, b in ranges)


def as_shard(state: StateDict, shapes: Sequence[Sequence[int]]) -> StateDict:
    """Checks `state` against the parameters' shapes. An unsharded state becomes one shard."""
    if "base_state" in state or "version" in state:
        check_version(state.get("version"), "the optimizer's state")
    if "base_state" not in state:
        whole = {i: {"shape": [*s], "range": [0, math.prod(s)]} for i, s in enumerate(shapes)}
        state = {
            "param_groups": state["param_groups"],
            "shape_info": {**whole, **state.get("shape_info", {})},
            "base_state": state["state"],
            "sharded_master_weights": state.get("master_weights", {}),
        }
    if len(state["shape_info"]) != len(shapes):
        raise ValueError(
            f"the saved state has {len(state['shape_info'])} parameters, "
            f"and the optimizer has {len(shapes)}"
        )
    for index, shape in enumerate(shapes):
        if (saved := state["shape_info"][index]["shape"]) != [*shape]:
            raise ValueError(
                f"parameter {index} has the shape {[*shape]}, but was saved as {saved}"
            )
    return state


def assemble(
    shards: Sequence[StateDict], index: int, start: int, stop: int
) -> tuple[StateDict, Tensor | None]:
    """A copy of the state and the master weights for elements `start:stop` of one parameter."""
    shape = shards[0]["shape_info"][index]["shape"]
    held = [shard["shape_info"][index]["range"] for shard in shards]
    sources: list[StateDict] = []
    slices: list[tuple[int, slice]] = []  # each source's count of elements, and those to take
    position = start
    while position < stop:
        found = next((i for i, (a, b) in enumerate(held) if a <= position < b), None)
        if found is None:
            raise ValueError(
                f"the saved state lacks element {position} of parameter {index}. For another rank "
                "or world size, consolidate the state dicts of all ranks first"
            )
        first, last = held[found]
        sources.append(shards[found])
        slices.append((last - first, slice(position - first, min(last, stop) - first)))
        position = min(last, stop)

    def joined(values: list[Any]) -> Any:
        is_exact = len(slices) == 1 and slices[0][0] == stop - start
        if not isinstance(values[0], Tensor):
            return copy.deepcopy(values[0])
        if is_exact or values[0].dim() == 0:
            return values[0].clone()
        if any(value.numel() != count for value, (count, _) in zip(values, slices, strict=True)):
            raise ValueError(f"the saved state of parameter {index} does not fit its shape {shape}")
        parts = [value.reshape(-1)[taken] for value, (_, taken) in zip(values, slices, strict=True)]
        return torch.cat(parts).view(piece_shape(shape, start, stop))

    states = [source["base_state"].get(index, {}) for source in sources]
    if any(state.keys() != states[0].keys() for state in states):
        raise ValueError(f"the shards of parameter {index} were not saved at the same step")
    masters = [source.get("sharded_master_weights", {}).get(index) for source in sources]
    state = {key: joined([each[key] for each in states]) for key in states[0]}
    return state, joined(masters) if all(each is not None for each in masters) else None


def consolidate(state_dicts: Iterable[StateDict]) -> StateDict:
    """Joins all ranks' state dicts into one that fits any world size, or an unsharded optimizer."""
    shards = list(state_dicts)
    if not shards or any("base_state" not in shard for shard in shards):
        raise ValueError("expected the state dict of a ZeRO optimizer from each rank")
    shapes = [info["shape"] for _, info in sorted(shards[0]["shape_info"].items())]
    shards = [as_shard(shard, shapes) for shard in shards]
    result: StateDict = {
        "version": VERSION,
        "param_groups": copy.deepcopy(shards[0]["param_groups"]),
        "shape_info": {},
        "state": {},
        "master_weights": {},
    }
    for index, shape in enumerate(shapes):
        count = math.prod(shape)
        result["shape_info"][index] = {"shape": shape, "range": [0, count]}
        state, master = assemble(shards, index, 0, count) if count else ({}, None)
        if state:
            result["state"][index] = state
        if master is not None:
            result["master_weights"][index] = master
    return result
