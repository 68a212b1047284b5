"""Turns the benchmark's results, as they are saved in JSON, into a table and a chart."""

import statistics
from pathlib import Path
from typing import Any

from bench.engines import ENGINES

Results = dict[str, Any]

COLUMNS = ["Step, ms", "Spread", "x eager", "Of peak", "Cold, s", "Warm, s", "MiB", "Error"]
FLOOR = 0.4  # where the chart cuts off a slower engine's bar
COLOURS = {
    "inductor": "#5b8db8",
    "onnxruntime": "#a3abb3",
    "openvino": "#8d78b0",
    "xla": "#6aa37a",
    "quickmatch": "#d9541e",
}


def line(workload: str, engine: str, cells: list[str]) -> str:
    return "| " + " | ".join([f"{workload:17}", f"{engine:12}", *(f"{c:>8}" for c in cells)]) + " |"


def heading() -> str:
    rule = line("-" * 17, "-" * 12, ["-------:"] * len(COLUMNS))
    return line("Workload", "Engine", COLUMNS) + "\n" + rule


def speedup(workload: Results, engine: str, over: str = "eager") -> float:
    return workload["engines"][over]["step_seconds"] / workload["engines"][engine]["step_seconds"]


def rows(results: Results, name: str) -> str:
    """One workload's part of a Markdown table."""
    workload = results["workloads"][name]
    lines: list[str] = []
    for engine, own in workload["engines"].items():
        share = workload["flops"] / own["step_seconds"] / results["peak_flops"]
        cells = [
            f"{1e3 * own['step_seconds']:.2f}",
            f"{own['spread']:.0%}",
            f"{speedup(workload, engine):.2f}",
            f"{share:.0%}" if share else "",
            f"{own['cold_seconds']:.2f}",
            f"{own['warm_seconds']:.2f}" if own["warm_seconds"] else "",
            f"{own['peak_bytes'] / 2**20:.0f}",
            f"{max(own['error'], own['gradient_error']):.0e}" if own["is_right"] else "WRONG",
        ]
        lines.append(line("" if lines else name, ENGINES[engine].label, cells))
    return "\n".join(lines)


def summary(results: Results) -> str:
    leads = {}
    for name, workload in results["workloads"].items():
        right = [engine for engine, own in workload["engines"].items() if own["is_right"]]
        baselines = [engine for engine in right if engine != "quickmatch"]
        baselines = [engine for engine in baselines if not ENGINES[engine].is_variant]
        leads[name] = min(speedup(workload, "quickmatch", baseline) for baseline in baselines)
    mean, worst = statistics.geometric_mean(leads.values()), min(leads, key=leads.__getitem__)
    return (
        f"Against the fastest baseline on each workload: {mean:.2f}x in the geometric mean, "
        f"and {leads[worst]:.2f}x at worst ({worst})."
    )


def draw(results: Results, path: Path) -> None:
    """Bars of each engine's speedup over eager, on a logarithmic axis."""
    import matplotlib
    from matplotlib.figure import Figure

    workloads = results["workloads"]
    figure = Figure(figsize=(8, 1.3 + 0.66 * len(workloads)), layout="constrained")
    axes = figure.subplots()
    for slot, (engine, colour) in enumerate(COLOURS.items()):
        gains = {
            row + 0.17 * (slot - 2): speedup(workload, engine)
            for row, workload in enumerate(workloads.values())
            if workload["engines"].get(engine, {}).get("is_right")
        }
        if not gains:
            continue
        lengths = [max(gain, FLOOR) - 1 for gain in gains.values()]
        labels = [
            f"{gain:.2f}" if gain >= FLOOR else f"{gain:.2g} (cut)" for gain in gains.values()
        ]
        bars = axes.barh(
            list(gains), lengths, 0.16, left=1, color=colour, label=ENGINES[engine].label
        )
        axes.bar_label(bars, labels, padding=2, fontsize=7)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.use_sticky_edges = False
    axes.margins(x=0.14, y=0.01)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(workloads)), list(workloads))
    axes.invert_yaxis()
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    axes.set_xlabel(
        f"Speed over eager PyTorch ({results['processor']}, {results['threads']} threads)"
    )
    figure.legend(loc="outside upper center", ncols=len(COLOURS), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "quickmatch"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
