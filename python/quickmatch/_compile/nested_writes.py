"""Turns nested scatters back into one write through a view, such as `x[1:-1, 1:-1] = y`.

Functionalization traces such a write as one scatter for each view, and each copies its whole base.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

aten = torch.ops.aten

View = tuple[str, tuple[Any, ...]]  # an operator's name, and its arguments after the tensor

_VIEWS = {"slice": aten.slice.Tensor, "select": aten.select.int, "diagonal": aten.diagonal.default}
_SCATTERS = {getattr(aten, f"{name}_scatter").default: name for name in _VIEWS}


def write_through(base: Tensor, views: Sequence[View], part: Tensor) -> Tensor:
    result = target = base.clone()  # inside a graph, a clone copies nothing
    for name, arguments in views:
        target = _VIEWS[name](target, *arguments)
    target.copy_(part)
    return result


def _is_scatter(node: Any) -> bool:
    return isinstance(node, fx.Node) and node.target in _SCATTERS and not node.kwargs


def _continues(outer: Any, inner: Any) -> bool:
    """Whether `inner` scatters into the very view that `outer` then writes back."""
    if not _is_scatter(inner):
        return False
    view = inner.args[0]
    is_same_view = view.target is _VIEWS[_SCATTERS[outer.target]] and not view.kwargs
    return is_same_view and view.args == (outer.args[0], *outer.args[2:])


def merge_nested_writes(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if not _is_scatter(node):
            continue
        chain: list[Any] = [node]
        while _continues(chain[-1], chain[-1].args[1]):
            chain.append(chain[-1].args[1])
        if len(chain) == 1:
            continue
        views = [(_SCATTERS[each.target], each.args[2:]) for each in chain]
        node.target, node.args = write_through, (node.args[0], views, chain[-1].args[1])
        for inner in chain[1:]:
            if not inner.users:
                graph.erase_node(inner)
