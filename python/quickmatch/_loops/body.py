"""A function of tensors that is captured once, together with its gradient."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from quickmatch import _C
from quickmatch._loops.closures import Substitution, resolved, substituting, suspended
from quickmatch._placeholders import placeholder

Tensors = list[Tensor]


def is_plain(value: object) -> bool:
    is_tensor = type(value) in (Tensor, torch.nn.Parameter)
    return is_tensor and value.is_xla and value.layout is torch.strided  # type: ignore[attr-defined]


def fresh(tensors: Sequence[Tensor]) -> Tensors:
    return [each.clone(memory_format=torch.contiguous_format) for each in tensors]


def types_of(tensors: Sequence[Tensor]) -> list[tuple[torch.Size, torch.dtype]]:
    return [(each.shape, each.dtype) for each in tensors]


def has_gradient(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def repeat(step: Callable[..., None], go: Tensor, *groups: Sequence[Tensor]) -> None:
    """Records `while go: step(go, *groups)`. The step updates `go` and the rest in place."""

    def flat_step(tensors: Tensors) -> Tensors:
        supply = iter(tensors[1:])
        step(tensors[0], *([next(supply) for _ in group] for group in groups))
        return []

    inputs = resolved([go, *(each for group in groups for each in group)])
    with suspended(), torch.no_grad():
        _C.CapturedFunction(inputs, flat_step).repeat(inputs)


def _reaches_only(results: Tensors, leaves: Tensors) -> bool:
    """A custom autograd function can take a tensor from outside without our seeing it."""
    known = set(map(id, leaves))
    nodes = [torch.autograd.graph.get_gradient_edge(each).node for each in results]
    seen = set(nodes)
    for node in nodes:
        if hasattr(node, "variable") and id(node.variable) not in known:
            return False
        earlier = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= earlier
        nodes += earlier
    return True


class _Searched(Exception):
    """Abandons the capture in which a function's closure was found."""


class Body:
    """Captures `function` for contiguous arguments of these shapes and dtypes, or raises.

    Its `closure` is the tensors that it takes from outside. Its `results` are on `meta`.
    """

    def __init__(self, function: Callable[[Tensors], Tensors], like: Sequence[Tensor]) -> None:
        self._function, types = function, types_of(like)
        with suspended(), torch.no_grad():
            self._arguments = [placeholder(*each) for each in types]
            self._search = Substitution()
            self._search.is_open = True
            self._search.note_inside(self._arguments)
            with contextlib.suppress(_Searched):
                _C.CapturedFunction([], self._find_closure)  # which keeps its calls from running
            if any(each._version > 0 for each in self._search.stand_ins):
                raise RuntimeError("the function changes a tensor from outside")
            self._forward = _C.CapturedFunction(self._inputs(), self._trace_flat)
        if not self._forward.is_repeatable():
            raise RuntimeError("the function draws random numbers, or may have effects")
        self.closure = resolved(self._search.closure)

    def _find_closure(self, _: Tensors) -> NoReturn:
        types = types_of(self._trace(self._arguments, self._search))
        self.results = [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in types]
        raise _Searched

    def _inputs(self) -> Tensors:
        return self._arguments + self._search.stand_ins

    def _trace(self, arguments: Tensors, substitution: Substitution) -> Tensors:
        with substituting(substitution):
            return fresh(self._function(fresh(arguments)))  # it may write to its arguments

    def _trace_flat(self, inputs: Tensors) -> Tensors:
        count = len(self._arguments)
        return self._trace(inputs[:count], Substitution(self._search.closure, inputs[count:]))

    def __call__(self, arguments: Sequence[Tensor], closure: Sequence[Tensor]) -> Tensors:
        """Records the function, with no gradients."""
        inputs = [*(each.contiguous() for each in arguments), *closure]
        results = self._forward.replay(inputs)
        return self._trace_flat(inputs) if results is None else results  # for a bad index's error

    def gradient(self, wanted: Sequence[int]) -> Callable[[Tensors, Tensors, Tensors], Tensors]:
        """A function of the arguments, the closure and the gradients of the results that have any.

        It computes the body again, and returns the gradients of the `wanted` inputs, which are
        counted through the arguments and then the closure.
        """
        count = len(self._inputs())

        def trace(tensors: Tensors) -> Tensors:
            inputs = [each.detach() for each in tensors[:count]]
            leaves = [inputs[index].requires_grad_() for index in wanted]
            results = filter(has_gradient, self._trace_flat(inputs))
            pairs = [p for p in zip(results, tensors[count:], strict=True) if p[0].requires_grad]
            if not pairs:
                return [torch.zeros_like(each) for each in leaves]
            outputs, slopes = map(list, zip(*pairs, strict=True))
            if not _reaches_only(outputs, leaves):
                raise RuntimeError("the function depends on a tensor that was not found")
            return fresh(torch.autograd.grad(outputs, leaves, slopes, materialize_grads=True))

        # Activation checkpointing around the loop must not see what this trace saves.
        unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
        with suspended(), torch.enable_grad(), unhooked:
            slopes = [placeholder(x.shape, x.dtype) for x in self.results if has_gradient(x)]
            captured = _C.CapturedFunction(self._inputs() + slopes, trace)

        def replay(arguments: Tensors, closure: Tensors, slopes: Tensors) -> Tensors:
            dense = [[each.contiguous() for each in group] for group in (arguments, slopes)]
            gradients = captured.replay([*dense[0], *closure, *dense[1]])
            if gradients is None:
                raise IndexError("an index is out of range")
            return gradients

        return replay


def wanted_gradients(inputs: Sequence[Tensor]) -> list[int]:
    return [n for n, each in enumerate(inputs) if each.requires_grad and torch.is_grad_enabled()]
