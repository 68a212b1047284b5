"""Functions that are traced once for each set of shapes, and replayed from then on."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from quickmatch._loops.body import Body, Tensors, has_gradient, is_plain, wanted_gradients

MAX_TRACES = 64  # of one function


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, trace: "_Trace", wanted: tuple[int, ...], *inputs: Tensor) -> Any:
        context.count = count = len(inputs) - len(trace.body.closure)
        context.trace, context.wanted = trace, wanted
        context.save_for_backward(*inputs)
        results = trace.body(inputs[:count], inputs[count:])
        context.mark_non_differentiable(*(each for each in results if not has_gradient(each)))
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *slopes: Tensor) -> Any:
        saved, count = list(context.saved_tensors), context.count
        gradient = context.trace.gradients[context.wanted]
        gradients = gradient(saved[:count], saved[count:], list(filter(has_gradient, slopes)))
        found = dict(zip(context.wanted, gradients, strict=True))
        return None, None, *map(found.get, range(len(saved)))


class _Trace:
    def __init__(self, function: Callable[..., Any], arguments: Any) -> None:
        leaves, structure = pytree.tree_flatten(arguments)
        constants = {n: each for n, each in enumerate(leaves) if not isinstance(each, Tensor)}
        count = len(leaves)

        def flat(tensors: Tensors) -> Tensors:
            supply = iter(tensors)
            values = [constants[n] if n in constants else next(supply) for n in range(count)]
            args, kwargs = structure.unflatten(values)
            results, self.structure = pytree.tree_flatten(function(*args, **kwargs))
            if any(each._version > 0 for each in tensors):
                raise RuntimeError("the function changes an argument")
            return results

        self.body = Body(flat, [each for each in leaves if isinstance(each, Tensor)])
        self.gradients: dict[tuple[int, ...], Any] = {(): None}

    def prepare(self, tensors: Tensors) -> Callable[[], Any]:
        inputs = tensors + self.body.closure
        if (wanted := tuple(wanted_gradients(inputs))) not in self.gradients:
            self.gradients[wanted] = self.body.gradient(wanted)
        return lambda: self.structure.unflatten(_Replay.apply(self, wanted, *inputs))


def pure(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function with no effects, whose results depend only on its arguments."""
    traces = functools.lru_cache(MAX_TRACES)(lambda *key: [])

    def prepare(arguments: Any) -> Callable[[], Any]:
        leaves, structure = pytree.tree_flatten(arguments)
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        if not tensors or not all(map(is_plain, tensors)):
            raise TypeError("only plain device tensors can be captured")
        kinds: Any = ((x.shape, x.dtype) if isinstance(x, Tensor) else (type(x), x) for x in leaves)
        autocast = torch.is_autocast_enabled("xla") and torch.get_autocast_dtype("xla")
        known: list[_Trace] = traces(structure, autocast, *kinds)
        if not known:
            known.append(_Trace(function, arguments))
        return known[0].prepare(tensors)

    @functools.wraps(function)
    def replaying(*args: Any, **kwargs: Any) -> Any:
        try:
            replay = prepare((args, kwargs))
        except Exception:  # if it is the function's own, it is raised below
            replay = functools.partial(function, *args, **kwargs)
        return replay()

    return replaying
