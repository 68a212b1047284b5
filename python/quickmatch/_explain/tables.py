"""A report as tables, which the terminal and the page both show."""

import textwrap
from typing import NamedTuple

from quickmatch._explain.collector import Collector, Compilation
from quickmatch._sites import Site
from quickmatch._units import counted, duration

MOST_PRINTED_ROWS = 15
WIDEST_CELL = 60


class Row(NamedTuple):
    site: Site
    words: list[str]
    figures: list[str]


class Table(NamedTuple):
    title: str
    word_headings: list[str]
    figure_headings: list[str]
    rows: list[Row]
    if_empty: str


def summary(report: Collector) -> str:
    runs, running = sum(cut.count for cut in report.cuts), sum(cut.seconds for cut in report.cuts)
    compiling = sum(each.seconds for each in report.compilations)
    compiled = f"{len(report.compilations):,} compiled in {duration(compiling)}"
    if not report.compilations:
        compiled = "none compiled"
    return (
        f"In {duration(report.seconds)}: {counted(runs, 'graph')} ran in {duration(running)}, "
        f"{compiled}, "
        f"{counted(sum(call.count for call in report.library_calls), 'library call')}."
    )


def _compilation(each: Compilation) -> Row:
    site, text = each.difference or (each.cut, "new: none like it ran earlier in the block")
    return Row(site, [text], [str(each.graph), duration(each.seconds)])


def tables(report: Collector) -> list[Table]:
    cuts = [
        Row(
            cut.site,
            [cut.cause],
            [f"{cut.count:,}", f"{cut.operations / cut.count:,.0f}", duration(cut.seconds)],
        )
        for cut in sorted(report.cuts, key=lambda cut: -cut.count)
    ]
    library_calls = [
        Row(call.site, [call.operation, call.reason], [f"{call.count:,}"])
        for call in report.library_calls
    ]
    timed = report.kernels
    total = sum(kernel.seconds for kernel in timed) or 1.0
    kernels = [
        Row(
            kernel.site,
            [kernel.operations + (" (library call)" if kernel.is_library_call else "")],
            [f"{kernel.count:,}", duration(kernel.seconds), f"{kernel.seconds / total:.1%}"],
        )
        for kernel in timed
    ]
    compilations = [_compilation(each) for each in report.compilations]
    unseen = "This back end does not show its kernels." if cuts else "Nothing ran."
    return [
        Table("Where graphs were cut", ["Why"], ["Graphs", "Operations", "Time"], cuts, "Nowhere."),
        Table("What was compiled", ["What differed"], ["Graph", "Time"], compilations, "Nothing."),
        Table("Library calls", ["Operation", "Why"], ["Calls"], library_calls, "None."),
        Table("Time by kernel", ["Operations"], ["Runs", "Time", "Share"], kernels, unseen),
    ]


def printable(text: str) -> str:
    """A file's name must not steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _lines(table: Table) -> list[str]:
    if not table.rows:
        return [table.if_empty]
    shown = table.rows[:MOST_PRINTED_ROWS]
    rows = [["Line", *table.word_headings, *table.figure_headings]]
    rows += [[str(row.site), *row.words, *row.figures] for row in shown]
    cells = [[textwrap.wrap(printable(cell), WIDEST_CELL) or [""] for cell in row] for row in rows]
    widths = [
        max(len(line) for cell in column for line in cell) for column in zip(*cells, strict=True)
    ]
    cells.insert(1, [["-" * width] for width in widths])
    aligns = "<" * (1 + len(table.word_headings)) + ">" * len(table.figure_headings)
    lines = [
        "  ".join(
            f"{cell[depth] if depth < len(cell) else '':{align}{width}}"
            for cell, align, width in zip(row, aligns, widths, strict=True)
        ).rstrip()
        for row in cells
        for depth in range(max(map(len, row)))
    ]
    if rest := len(table.rows) - len(shown):
        lines.append(f"and {rest:,} more")
    return lines


def as_text(report: Collector) -> str:
    sections = ["\n  ".join([table.title, *_lines(table)]) for table in tables(report)]
    return "\n\n".join([summary(report), *sections])
