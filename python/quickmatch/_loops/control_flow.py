"""Loops and branches whose conditions are computed on the device."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from quickmatch._loops.body import (
    Body,
    Tensors,
    fresh,
    is_plain,
    repeat,
    types_of,
    wanted_gradients,
)


def _as_flag(predicate: Tensor) -> Tensor:
    return predicate.reshape(()).to(torch.bool, copy=True)


def _captured_loop(
    condition: Callable[..., Any], function: Callable[..., Any], carry: Tensors
) -> tuple[Tensor, ...] | None:
    def step_and_test(old: Tensors) -> Tensors:
        new = function(*old)
        return [_as_flag(condition(*new)), *new]

    body = Body(step_and_test, carry)
    if types_of(body.results[1:]) != types_of(carry) or wanted_gradients(carry + body.closure):
        return None

    def step(go: Tensor, state: Tensors, closure: Tensors) -> None:
        for old, new in zip([go, *state], body(state, closure), strict=True):
            old.copy_(new)

    state = fresh(carry)
    repeat(step, _as_flag(condition(*carry)), state, body.closure)
    return tuple(state)


def while_loop(
    condition: Callable[..., Any], function: Callable[..., Any], carry: Sequence[Any]
) -> tuple[Any, ...]:
    """`while condition(*carry): carry = function(*carry)`. For gradients it is a Python loop."""
    if all(map(is_plain, carry)):
        with contextlib.suppress(Exception):  # if it is a function's own, it is raised below
            if (results := _captured_loop(condition, function, list(carry))) is not None:
                return results
    carry = pytree.tree_map_only(Tensor, Tensor.clone, tuple(carry))
    while condition(*carry):
        carry = function(*carry)
    return tuple(carry)


def _captured_branches(predicate: Tensor, *branches: Callable[[], Any]) -> Any:
    """Each branch is a loop that runs once or never. Returns None if they cannot be."""
    structures: list[pytree.TreeSpec] = []

    def body_of(branch: Callable[[], Any]) -> Body:
        def flat(_: Tensors) -> Tensors:
            leaves, structure = pytree.tree_flatten(branch())
            structures.append(structure)
            return leaves

        return Body(flat, [])

    first, second = map(body_of, branches)
    is_alike = structures[0] == structures[-1] and types_of(first.results) == types_of(
        second.results
    )
    if not is_alike or wanted_gradients(first.closure + second.closure):
        return None
    results = [predicate.new_empty(shape, dtype=dtype) for shape, dtype in types_of(first.results)]
    for body, is_taken in ((first, _as_flag(predicate)), (second, ~_as_flag(predicate))):

        def step(go: Tensor, outputs: Tensors, closure: Tensors, body: Body = body) -> None:
            go.fill_(False)
            for output, value in zip(outputs, body([], closure), strict=True):
                output.copy_(value)

        repeat(step, is_taken, results, body.closure)
    return structures[0].unflatten(results)


def cond(predicate: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """Computes only the branch that is taken, without reading `predicate` on the host."""
    if is_plain(predicate):
        with contextlib.suppress(Exception):  # if it is a branch's own, it is raised below
            if (results := _captured_branches(predicate, if_true, if_false)) is not None:
                return results
    return if_true() if predicate else if_false()
