"""A report as one HTML page. All text goes through the template, which escapes it."""

import math
from importlib import resources
from typing import NamedTuple

import jinja2

from quickmatch._explain import tables
from quickmatch._explain.collector import Collector, GraphTotals, KernelTime
from quickmatch._units import counted, duration

MAX_GRAPHS = 8
MAX_KERNELS = 3000  # of one graph
MAX_ROWS = 500
ROW_HEIGHT = 24
GUTTER = 120  # the width in which the edges are drawn


class Bar(NamedTuple):
    """A bar on a timeline. `left` and `width` are percentages."""

    kind: str
    left: float
    width: float
    label: str
    target: str


class Edge(NamedTuple):
    source: int
    target: int
    path: str


class Drawing(NamedTuple):
    totals: GraphTotals
    kernels: list[KernelTime]
    edges: list[Edge]
    last_run: list[Bar]
    last_seconds: float
    slowest: float


def _bar(kind: str, begin: float, end: float, whole: float, label: str, target: str) -> Bar:
    scale = 100 / whole if whole > 0 else 0
    return Bar(
        kind, begin * scale, (end - begin) * scale, f"{label}: {duration(end - begin)}", target
    )


def _timeline(report: Collector) -> list[Bar]:
    bars = []
    for span in report.timeline:
        name, target = f"graph {span.graph}", f"graph-{span.graph}"
        if span.was_compiled:
            label = f"Compiling {name}"
            bars.append(_bar("compile", span.begin, span.ready, report.seconds, label, target))
        label = f"Running {name}, flushed at {span.cut.site} ({span.cut.cause})"
        bars.append(_bar("run", span.ready, span.end, report.seconds, label, target))
    return bars


def _edge(source: int, target: int) -> Edge:
    """An arc down the gutter, which bulges more the further it goes."""
    top, bottom = (ROW_HEIGHT * (row + 0.5) for row in (source, target))
    x = GUTTER - 10
    bulge = x - min(17 * math.log2(target - source + 1), 1.3 * x)
    return Edge(source, target, f"M{x} {top}C{bulge:.0f} {top} {bulge:.0f} {bottom} {x} {bottom}")


def _drawing(totals: GraphTotals) -> Drawing:
    kernels = totals.kernels[:MAX_KERNELS]
    edges = [
        _edge(source, target)
        for target, kernel in enumerate(totals.graph.kernels[:MAX_KERNELS])
        for source in kernel.producers
    ]
    run = totals.last_run
    assert run is not None
    whole, times = run.end - run.ready, [each - run.ready for each in run.kernel_times]
    bars = [
        _bar(
            "library" if kernel.is_library_call else "run",
            times[2 * index],
            times[2 * index + 1],
            whole,
            f"{kernel.operations} at {kernel.site}",
            f"kernel-{totals.number}-{index}",
        )
        for index, kernel in enumerate(kernels)
    ]
    slowest = max((kernel.seconds for kernel in kernels), default=0.0) or 1.0
    return Drawing(totals, kernels, edges, bars, whole, slowest)


def render(report: Collector) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(duration=duration, counted=counted)
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    slowest = sorted(report.graphs, key=lambda totals: -totals.seconds)[:MAX_GRAPHS]
    return environment.from_string(template).render(
        report=report,
        summary=tables.summary(report),
        tables=tables.tables(report),
        timeline=_timeline(report),
        drawings=[_drawing(totals) for totals in slowest],
        max_rows=MAX_ROWS,
        row_height=ROW_HEIGHT,
        gutter=GUTTER,
    )
