"""Works out which of a graph's operations were fused into each kernel."""

import re

from quickmatch._events import Call, Graph

_MATMULS_AND_CONVOLUTIONS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward")


def short_name(call: Call) -> str:
    name = call.name.removeprefix("aten::").partition(".")[0]
    return re.sub(r"^_scaled_dot_product_\w+_(for_cpu|overrideable)", "attention", name)


def _sources(graph: Graph) -> list[list[int]]:
    """For each call, the positions of the calls whose results it reads."""
    writers: dict[int, int] = {}
    sources = []
    for position, call in enumerate(graph.calls):
        read = (each.storage for each in call.operands if each.is_read)
        sources.append([writers[storage] for storage in read if storage in writers])
        writers.update((each.storage, position) for each in call.operands if each.is_written)
    return sources


def fused_calls(graph: Graph) -> list[list[int]]:
    """For each kernel, the calls that it computes, and the calls that were inlined into those.

    A call that no kernel reports as its own was inlined into its consumers.
    """
    sources = _sources(graph)
    computed = {position for kernel in graph.kernels for position in kernel.calls}
    fused = []
    for kernel in graph.kernels:
        found, frontier = set(kernel.calls), list(kernel.calls)
        while frontier:
            inlined = set(sources[frontier.pop()]) - computed - found
            found |= inlined
            frontier += inlined
        fused.append(sorted(found))
    return fused


def main_call(graph: Graph, computed: list[int]) -> Call | None:
    """The call that is charged with a kernel's time: a matmul, convolution or attention, if the
    kernel has one, or else its last call."""
    calls = [graph.calls[position] for position in computed]
    products = [call for call in calls if short_name(call) in _MATMULS_AND_CONVOLUTIONS]
    attention = [call for call in calls if "attention" in call.name]
    return (products or attention or calls)[-1] if calls else None


def title(graph: Graph, fused: list[int]) -> str:
    names = dict.fromkeys(short_name(graph.calls[position]) for position in fused)
    return " + ".join(names) or "(copy)"
