"""Returns a small view of an intermediate, such as `logits[:, -1]`, as a tensor of its own.

The rest of the intermediate is then dead, and the compiler does not compute it.
"""

import collections
from typing import Any

from torch import Tensor, fx


def compact_if_small(view: Tensor) -> Tensor:
    return view.clone() if 2 * view.nbytes <= view.untyped_storage().nbytes() else view


def _storage(node: Any) -> Any:
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    return value.untyped_storage() if isinstance(value, Tensor) else None


def compact_small_views(graph: fx.Graph) -> None:
    from torch._functorch._aot_autograd.descriptors import PlainAOTOutput

    output = graph.output_node()
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    holders = collections.Counter(map(_storage, [*graph.find_nodes(op="placeholder"), *results]))
    # Tensors saved for the backward pass are left alone: they must keep their traced strides.
    for index, role in enumerate(output.meta.get("desc", ())):
        storage = _storage(results[index])
        if isinstance(role, PlainAOTOutput) and storage is not None and holders[storage] == 1:
            with graph.inserting_before(output):
                compact = graph.call_function(compact_if_small, (results[index],))
            compact.meta.update(results[index].meta)
            results[index] = compact
    output.args = (tuple(results),)
