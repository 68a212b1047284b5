"""A loop along the first dimension of some tensors. Its gradient is the same loop, backwards."""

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
    has_gradient,
    is_plain,
    repeat,
    types_of,
    wanted_gradients,
)

# A shorter loop is unrolled, so that its steps fuse with each other and with what is around them.
MIN_LOOP_LENGTH = 9

Step = Callable[[Tensors, Tensors, Tensors], tuple[Tensors, Tensors]]


def _sweep(
    step: Step, carry: Tensors, xs: Tensors, closure: Tensors, like_y: Tensors, stride: int
) -> tuple[Tensors, Tensors]:
    """Records `carry, ys[i] = step(carry, xs[i], closure)`, forwards or backwards by `stride`."""
    length = len(xs[0])

    def body(
        go: Tensor, count: Tensors, carry: Tensors, ys: Tensors, xs: Tensors, closure: Tensors
    ) -> None:
        # Clamped, the index needs no check.
        index = (count[0] if stride > 0 else length - 1 - count[0]).clamp(0, length - 1)
        new_carry, y = step(fresh(carry), [each.index_select(0, index)[0] for each in xs], closure)
        for stack, each in zip(ys, y, strict=True):
            stack.index_copy_(0, index, each[None])
        for old, new in zip(carry, new_carry, strict=True):
            old.copy_(new)
        go.copy_(count[0].add_(1)[0] < length)

    carry = fresh(carry)
    ys = [xs[0].new_empty(length, *each.shape, dtype=each.dtype) for each in like_y]
    go, count = xs[0].new_ones((), dtype=torch.bool), xs[0].new_zeros(1, dtype=torch.int64)
    repeat(body, go, [count], carry, ys, xs, closure)
    return carry, ys


class _Scan(torch.autograd.Function):
    """Keeps each step's carry, from which the backward loop computes that step again."""

    @staticmethod
    def forward(context: Any, body: Body, counts: tuple[int, int], *inputs: Any) -> Any:
        wanted, gradient, *tensors = inputs
        carry, xs, closure = _split(tensors, *counts)

        def step(carry: Tensors, x: Tensors, closure: Tensors) -> tuple[Tensors, Tensors]:
            new_carry, y = _split(body(carry + x, closure), len(carry))
            return new_carry, y + (carry if wanted else [])

        like_y = body.results[len(carry) :]
        final, stacks = _sweep(step, carry, xs, closure, like_y + (carry if wanted else []), 1)
        ys, carries = _split(stacks, len(like_y))
        context.save_for_backward(*carries, *xs, *closure)
        context.counts, context.wanted, context.gradient = counts, wanted, gradient
        context.mark_non_differentiable(*(each for each in final + ys if not has_gradient(each)))
        return (*final, *ys)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *slopes: Tensor) -> Any:
        saved, wanted = list(context.saved_tensors), context.wanted
        carried, stacked = context.counts[0], sum(context.counts)
        carry_slopes, y_slopes = (list(filter(has_gradient, s)) for s in _split(slopes, carried))
        of_xs = [saved[index][0] for index in wanted if carried <= index < stacked]
        totals = [torch.zeros_like(saved[index]) for index in wanted if index >= stacked]

        def step(state: Tensors, x: Tensors, closure: Tensors) -> tuple[Tensors, Tensors]:
            slopes, totals = _split(state, len(carry_slopes))
            gradients = context.gradient(x[:stacked], closure, slopes + x[stacked:])
            slopes, of_x, terms = _split(gradients, len(slopes), len(of_xs))
            return slopes + [a + b for a, b in zip(totals, terms, strict=True)], of_x

        state, x_gradients = _sweep(
            step, carry_slopes + totals, saved[:stacked] + y_slopes, saved[stacked:], of_xs, -1
        )
        of_carry, totals = _split(state, len(carry_slopes))
        found = dict(zip(wanted, of_carry + x_gradients + totals, strict=True))
        return None, None, None, None, *map(found.get, range(len(saved)))


def _split(tensors: Sequence[Tensor], *counts: int) -> list[Tensors]:
    """Parts of these lengths, and then the rest."""
    supply = iter(tensors)
    return [*([next(supply) for _ in range(count)] for count in counts), list(supply)]


def _tensors_in(tree: Any) -> tuple[Tensors, Callable[[Sequence[Tensor]], Any]]:
    """The leaves that are not None, and a function that puts others in their places."""
    leaves, structure = pytree.tree_flatten(tree)

    def rebuild(tensors: Sequence[Tensor]) -> Any:
        supply = iter(tensors)
        return structure.unflatten([None if each is None else next(supply) for each in leaves])

    return [each for each in leaves if each is not None], rebuild


def _captured(function: Callable[[Any, Any], Any], init: Any, xs: Any) -> Callable[[], Any]:
    """Captures the function, or raises, and returns what records the loop."""
    (carry, as_carry), (stacks, as_x) = _tensors_in(init), _tensors_in(xs)
    as_y: list[Callable[[Sequence[Tensor]], Any]] = []

    def flat(arguments: Tensors) -> Tensors:
        old, x = _split(arguments, len(carry))
        new, y = function(as_carry(old), as_x(x))
        is_alike = pytree.tree_structure(new) == pytree.tree_structure(init)
        if not is_alike or types_of(_tensors_in(new)[0]) != types_of(carry):
            raise TypeError("the carry changes its structure, shapes or dtypes")
        as_y.append(_tensors_in(y)[1])
        return _tensors_in(new)[0] + _tensors_in(y)[0]

    body = Body(flat, carry + [each.detach()[0] for each in stacks])
    inputs = carry + stacks + body.closure
    if wanted := wanted_gradients(inputs):
        wanted = sorted({*wanted, *(n for n, each in enumerate(carry) if has_gradient(each))})
    gradient = body.gradient(wanted) if wanted else None

    def record() -> tuple[Any, Any]:
        results = _Scan.apply(body, (len(carry), len(stacks)), wanted, gradient, *inputs)
        return as_carry(results[: len(carry)]), as_y[0](results[len(carry) :])

    return record


def _unrolled(function: Callable[[Any, Any], Any], carry: Any, xs: Any) -> tuple[Any, Any]:
    stacks, as_x = _tensors_in(xs)
    ys = []
    for x in zip(*(each.unbind() for each in stacks), strict=True):
        carry, y = function(*pytree.tree_map_only(Tensor, Tensor.clone, (carry, as_x(x))))
        ys.append(y)
    return carry, pytree.tree_map(lambda *each: None if each[0] is None else torch.stack(each), *ys)


def scan(function: Callable[[Any, Any], Any], init: Any, xs: Any) -> tuple[Any, Any]:
    """Calls `carry, y = function(carry, x)` along the first dimension of `xs`, and stacks each `y`.

    All three are pytrees. The function may write to its arguments, which are copies.
    """
    lengths = {len(each) for each in _tensors_in(xs)[0]}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(f"xs needs tensors of one length that is not 0, but has {sorted(lengths)}")
    record = None
    if min(lengths) >= MIN_LOOP_LENGTH and all(map(is_plain, _tensors_in((init, xs))[0])):
        with contextlib.suppress(Exception):  # if it is the function's own, it is raised below
            record = _captured(function, init, xs)
    return record() if record else _unrolled(function, init, xs)
