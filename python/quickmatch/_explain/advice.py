"""What a user can do about each thing that explain() finds."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from quickmatch._explain.collector import Collector
from quickmatch._explain.ledger import Activity
from quickmatch._sites import Site
from quickmatch._units import counted

LARGE_SHARE = 0.25  # of the block's time

# In each of these tables, the first row whose key is part of the finding applies.
_FOR_FLUSHES = {
    "read on the host": "Read values after the step's sync, or every few steps. To branch on a "
    "value, use torch.where.",
    "needs its arguments": "Its result's shape depends on the data. Keep the shape fixed, with a "
    "mask and torch.where.",
    "learn its results": "Nothing: this happens once for each shape.",
    "keep changing": "Nothing, or pad to a few sizes, which can then be compiled.",
    "another thread": "Call quickmatch.sync() before handing a tensor to another thread.",
    "reached its bound": "Call quickmatch.sync() at the end of each step.",
    "eager mode": "Turn eager mode off, or put the step in torch_xla.compile.",
    "more was read": "Nothing, if all of the product is needed. Otherwise read only one view.",
    "": "Fix the error that it raised.",
}
_FOR_RECOMPILATIONS = {
    "a scalar of": "Pass the number as a tensor on the device.",
    "referenced": "Keep the same results alive in every step, and drop the others before the sync.",
    "starts at byte": "Nothing: once an offset has varied, it is no longer compiled in.",
    "moved against": "Nothing: once an offset has varied, it is no longer compiled in.",
    "dropped from the cache": "Use fewer distinct shapes, by padding to a few sizes.",
    " takes ": "Pad to a few fixed sizes, and keep each tensor's dtype and strides.",
    " gives ": "Pad to a few fixed sizes.",
    "": "Make the same calls in every step. Two or three variants cost little, as each is cached.",
}
_FOR_FALLBACKS = {
    "keep changing": "Nothing: PyTorch's kernel is the quickest way for such calls.",
    "repay compiling": "Nothing: it is compiled once it has run often. torch.compile does so now.",
    "also reads": "Clone the operand that overlaps the result.",
    "share memory": "Write to a tensor that is not expanded.",
    "sparse": "Convert and coalesce sparse tensors once, outside the loop.",
    "reference": "Unset QUICKMATCH_MODE.",
    "": "It runs at eager's speed, unfused. If that matters, use operators that have a lowering.",
}
_FOR_ACTIVITIES = {
    Activity.PYTHON: "Use larger batches, move data loading to workers, or use torch.compile.",
    Activity.RECORDING: "Use fewer and larger operations, or torch.compile, which records once.",
    Activity.PLANNING: "See what was compiled. After the first steps, nothing should be.",
    Activity.COMPILING: "Nothing: machine code is cached, on disk too. Time a later step.",
    Activity.FALLBACKS: "See the fallbacks, and the time by kernel.",
    Activity.COPIES: "Keep data on the device, and copy back only what is read.",
}


class Advice(NamedTuple):
    site: Site
    finding: str
    remedy: str


def _advice(site: Site, finding: str, remedies: dict[str, str]) -> Advice:
    return Advice(site, finding, next(text for key, text in remedies.items() if key in finding))


def advice_for(report: Collector) -> Iterator[Advice]:
    lines = report.lines
    totals = report.times
    whole = sum(totals.values()) - totals[Activity.OBSERVING]
    for activity, remedy in _FOR_ACTIVITIES.items():
        if totals[activity] > LARGE_SHARE * whole:
            site = max(lines, key=lambda each: lines[each][activity])
            share = f"{totals[activity] / whole:.0%}"
            yield Advice(site, f"{activity} took {share} of the time, most of all here", remedy)
    differences = collections.defaultdict(list)
    for each in report.compilations:
        if each.difference:
            found = _advice(*each.difference, _FOR_RECOMPILATIONS)
            differences[found.site, found.remedy].append(found.finding)
    for (site, remedy), findings in differences.items():
        yield Advice(site, f"{counted(len(findings), 'recompilation')}: {findings[0]}", remedy)
    for flush in report.cuts:
        if flush.cause != "a sync":
            yield _advice(flush.site, f"a graph break: {flush.cause}", _FOR_FLUSHES)
    for call in report.library_calls:
        yield _advice(call.site, f"{call.operation} fell back: {call.reason}", _FOR_FALLBACKS)
