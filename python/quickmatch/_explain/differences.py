"""Explains a recompilation: how the graph differs from the most similar earlier graph."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from quickmatch._events import Call, Graph, Run
from quickmatch._sites import Site
from quickmatch._units import counted

MAX_REMEMBERED = 32


class Difference(NamedTuple):
    site: Site
    text: str


def _between_calls(old: Call, new: Call) -> str | None:
    if old.signature == new.signature:
        return None
    if old.arguments == new.arguments:
        return f"a scalar of {new.name} has a value that is compiled in"
    if len(old.operands) != len(new.operands):
        return f"{new.name} has {counted(len(new.operands), 'tensor')}, and had {len(old.operands)}"
    for before, after in zip(old.operands, new.operands, strict=True):
        if before.type != after.type:
            verb = "takes" if after.is_argument else "gives"
            past = "took" if after.is_argument else "gave"
            return f"{new.name} {verb} {after.type}, and {past} {before.type}"
    return f"{new.name} has another dimension, flag or kind of scalar for an argument"


def _in_operations(old: Graph, new: Graph) -> Iterator[Difference]:
    for before, after in zip(old.calls, new.calls, strict=False):
        if before.name != after.name:
            yield Difference(
                after.site, f"{after.name} stands where {before.name} ({before.site}) did"
            )
        elif text := _between_calls(before, after):
            yield Difference(after.site, text)
    extra = len(new.calls) - len(old.calls)
    if extra:
        first = (new if extra > 0 else old).calls[-abs(extra)]
        change = "more" if extra > 0 else "fewer"
        yield Difference(
            first.site, f"{counted(abs(extra), 'operation')} {change}, from {first.name} on"
        )


def _in_storages(old: Graph, new: Graph) -> Iterator[Difference]:
    """Differences in aliasing, offsets and liveness, between graphs that make the same calls."""
    matches: dict[int, int] = {}
    matched: dict[int, int] = {}
    minor: list[Difference] = []
    for old_call, call in zip(old.calls, new.calls, strict=True):
        for before, after in zip(old_call.operands, call.operands, strict=True):
            if after.storage < 0:
                continue
            subject = (
                f"the {after.type} {'argument' if after.is_argument else 'result'} of {call.name}"
            )
            was, now = old.storages[before.storage], new.storages[after.storage]
            if (
                matches.setdefault(before.storage, after.storage) != after.storage
                or matched.setdefault(after.storage, before.storage) != before.storage
            ):
                yield Difference(call.site, f"{subject} is another of the graph's tensors")
            elif now.is_written and before.offset != after.offset:
                place = (
                    f"starts at byte {after.offset} of a written tensor, and did at {before.offset}"
                )
                yield Difference(call.site, f"{subject} {place}")
            elif now.is_kept != was.is_kept and after.is_written:
                state = "is still referenced" if now.is_kept else "is no longer referenced"
                yield Difference(call.site, f"{subject} {state} when the graph runs")
            elif now.had_value != was.had_value:
                state = "has a value" if now.had_value else "was never written"
                minor.append(Difference(call.site, f"{subject} {state}"))
            elif now.is_donated != was.is_donated:
                state = "can now" if now.is_donated else "can no longer"
                minor.append(Difference(call.site, f"the memory of {subject} {state} be reused"))
            elif now.bytes != was.bytes and (now.is_written or now.is_donated):
                minor.append(
                    Difference(call.site, f"{subject} is part of a tensor of another size")
                )
            elif before.offset != after.offset:
                minor.append(
                    Difference(call.site, f"{subject} moved against the other reads of it")
                )
    yield from minor


def difference(old: Graph, new: Graph) -> Difference | None:
    """The first difference between two graphs. Later ones are usually its consequences."""
    return next(_in_operations(old, new), None) or next(_in_storages(old, new), None)


class History:
    """The graphs that ran most recently, each with the line that flushed it."""

    def __init__(self) -> None:
        self.graphs: OrderedDict[int, tuple[Site, Graph]] = OrderedDict()

    def add(self, run: Run) -> Difference | None:
        """Remembers the run. If it recompiled a graph like an earlier one, returns what changed."""
        found = self._explain(run) if run.was_compiled else None
        self.graphs[run.graph.key] = (run.site, run.graph)
        self.graphs.move_to_end(run.graph.key)
        if len(self.graphs) > MAX_REMEMBERED:
            self.graphs.popitem(last=False)
        return found

    def _explain(self, run: Run) -> Difference | None:
        names = [call.name for call in run.graph.calls]
        closest, similarity = None, (False, False, 0)
        for site, graph in self.graphs.values():
            same_names = [call.name for call in graph.calls] == names
            pairs = zip(graph.calls, run.graph.calls, strict=False)
            own = (same_names, site == run.site, sum(a.signature == b.signature for a, b in pairs))
            if (same_names or site == run.site) and own >= similarity:
                closest, similarity = graph, own
        if closest is None:
            return None
        evicted = Difference(run.site, "nothing, but it had been dropped from the cache")
        return difference(closest, run.graph) or evicted
