"""A report as tables, which the terminal and the page both show."""

import textwrap
from typing import NamedTuple

from quickmatch._explain.advice import advice_for
from quickmatch._explain.collector import Collector, Compilation
from quickmatch._explain.ledger import Activity
from quickmatch._sites import Site
from quickmatch._units import counted, duration

MAX_PRINTED_ROWS = 15
MAX_CELL_WIDTH = 60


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
    runs, running = (
        sum(flush.count for flush in report.cuts),
        sum(flush.seconds for flush in report.cuts),
    )
    compiling = sum(each.seconds for each in report.compilations)
    compiled = f"{len(report.compilations):,} compiled in {duration(compiling)}"
    if not report.compilations:
        compiled = "none compiled"
    spent = (f"{kind} {duration(seconds)}" for kind, seconds in report.times.items() if seconds > 0)
    return (
        f"In {duration(report.seconds)}: {counted(runs, 'graph')} ran in {duration(running)}, "
        f"{compiled}, "
        f"{counted(sum(call.count for call in report.library_calls), 'fallback')}.\n"
        f"The time went to: {', '.join(spent)}."
    )


def _compilation(each: Compilation) -> Row:
    site, text = each.difference or (each.cut, "new: none like it ran earlier in the block")
    return Row(site, [text], [str(each.graph), duration(each.seconds)])


def _time_by_line(report: Collector) -> Table:
    """The report's own time is in the summary alone."""
    kinds = [kind for kind, seconds in report.times.items() if seconds > 0]
    kinds = [kind for kind in kinds if kind is not Activity.OBSERVING]
    lines = {site: [times[kind] for kind in kinds] for site, times in report.lines.items()}
    rows = [
        Row(site, [], [duration(each) if each > 0 else "" for each in (*times, sum(times))])
        for site, times in sorted(lines.items(), key=lambda line: -sum(line[1]))
    ]
    return Table("Time by line", [], [*map(str.capitalize, kinds), "All"], rows, "None.")


def tables(report: Collector) -> list[Table]:
    flushes = [
        Row(
            flush.site,
            [flush.cause],
            [f"{flush.count:,}", f"{flush.operations / flush.count:,.0f}", duration(flush.seconds)],
        )
        for flush in sorted(report.cuts, key=lambda flush: -flush.count)
    ]
    fallbacks = [
        Row(call.site, [call.operation, call.reason], [f"{call.count:,}"])
        for call in report.library_calls
    ]
    timed = report.kernels
    total = sum(kernel.seconds for kernel in timed) or 1.0
    kernels = [
        Row(
            kernel.site,
            [kernel.operations + (" (fallback)" if kernel.is_library_call else "")],
            [f"{kernel.count:,}", duration(kernel.seconds), f"{kernel.seconds / total:.1%}"],
        )
        for kernel in timed
    ]
    compilations = [_compilation(each) for each in report.compilations]
    unseen = "This backend does not report its kernels." if flushes else "Nothing ran."
    advice = [Row(site, [finding, remedy], []) for site, finding, remedy in advice_for(report)]
    return [
        _time_by_line(report),
        Table("What to do", ["Finding", "Remedy"], [], advice, "Nothing stands out."),
        Table(
            "Flushes and graph breaks", ["Why"], ["Graphs", "Operations", "Time"], flushes, "None."
        ),
        Table("What was compiled", ["What differed"], ["Graph", "Time"], compilations, "Nothing."),
        Table("Fallbacks", ["Operation", "Why"], ["Calls"], fallbacks, "None."),
        Table("Time by kernel", ["Operations"], ["Runs", "Time", "Share"], kernels, unseen),
    ]


def printable(text: str) -> str:
    """Escapes control characters, so that a file name cannot send commands to the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _lines(table: Table) -> list[str]:
    if not table.rows:
        return [table.if_empty]
    shown = table.rows[:MAX_PRINTED_ROWS]
    rows = [["Line", *table.word_headings, *table.figure_headings]]
    rows += [[str(row.site), *row.words, *row.figures] for row in shown]
    cells = [
        [textwrap.wrap(printable(cell), MAX_CELL_WIDTH) or [""] for cell in row] for row in rows
    ]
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
