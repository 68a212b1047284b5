"""Matmuls in each precision beside the processor's peaks: `python -m bench.precision`.

The weights are spelled as torchao spells them, but in plain tensors, so only the kernels are timed.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import quickmatch
from bench.peak import COLUMNS, DEPTH, ROWS, measure_peak

GROUP = 32
STREAMED_SHAPE, STREAMED_LAYERS = (5632, 2048), 48  # 1.1 GB in bfloat16, far beyond any cache
Layer = Callable[[], Tensor]


def floats(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return (torch.rand(shape[-1]) - 0.5).to(dtype).expand(shape).contiguous().to("xla")


def codes(bits: int, *shape: int) -> Tensor:
    limit = 2 ** (bits - 1)
    row = torch.randint(-limit, limit, shape[-1:], dtype=torch.int8)
    return row.expand(shape).contiguous().to("xla")


def plain(rows: int, columns: int, depth: int, dtype: torch.dtype) -> Layer:
    return partial(F.linear, floats(rows, depth, dtype=dtype), floats(columns, depth, dtype=dtype))


def int8(rows: int, columns: int, depth: int, is_dynamic: bool) -> Layer:
    weights, scales = codes(8, columns, depth), floats(columns)
    if is_dynamic:
        quantized = codes(8, rows, depth)
        return lambda: torch._int_mm(quantized, weights.T) * scales
    x = floats(rows, depth)
    return lambda: F.linear(x, weights.bfloat16()) * scales


def int4(rows: int, columns: int, depth: int, is_dynamic: bool) -> Layer:
    weights = codes(4, columns, depth).view(columns, -1, GROUP)
    scales = floats(columns, depth // GROUP).unsqueeze(2)
    x, quantized = floats(rows, depth), codes(8, rows, depth)
    zero, scale = codes(8, rows, 1), floats(rows, 1)

    def run() -> Tensor:
        inputs = (quantized.bfloat16() - zero) * scale if is_dynamic else x
        return F.linear(inputs, (weights * scales).view(columns, depth))

    return run


FORMATS: dict[str, tuple[Callable[[int, int, int], Layer], float]] = {  # with bits for a weight
    "float32": (partial(plain, dtype=torch.float32), 32),
    "bfloat16": (partial(plain, dtype=torch.bfloat16), 16),
    "int8 weights": (partial(int8, is_dynamic=False), 8),
    "int8 dynamic": (partial(int8, is_dynamic=True), 8),
    "int4 weights": (partial(int4, is_dynamic=False), 4.5),
    "int4 dynamic": (partial(int4, is_dynamic=True), 4.5),
}


def seconds_of(layers: list[Layer]) -> float:
    """The time to run the graph, without the time to record it."""
    results = [layer() for layer in layers]
    start = time.perf_counter()
    quickmatch.sync()
    del results
    return time.perf_counter() - start


def time_in_turns(all_layers: dict[str, list[Layer]], turns: int) -> dict[str, float]:
    """The lower quartile of each format's times."""
    samples = [[seconds_of(layers) for layers in all_layers.values()] for _ in range(turns)]
    quartiles = (statistics.quantiles(own[1:])[0] for own in zip(*samples, strict=True))
    return dict(zip(all_layers, quartiles, strict=True))


def report_compute() -> None:
    peaks = {"float32": measure_peak("flops"), "int8": measure_peak("int8")}
    peaks["bfloat16"] = max(measure_peak("bfloat16"), peaks["float32"])
    print("Peaks in G op/s:", ", ".join(f"{kind} {rate / 1e9:.0f}" for kind, rate in peaks.items()))
    layers = {name: [make(ROWS, COLUMNS, DEPTH)] for name, (make, _) in FORMATS.items()}
    for name, seconds in time_in_turns(layers, 100).items():
        kind = "int8" if "dynamic" in name else name if name in peaks else "bfloat16"
        rate = 2 * ROWS * COLUMNS * DEPTH / seconds
        share = f", {rate / peaks[kind]:.0%} of the {kind} peak" if peaks[kind] else ""
        print(f"{ROWS}x{COLUMNS}x{DEPTH} {name:13} {rate / 1e9:4.0f} G op/s{share}")


def report_streaming() -> None:
    layers = {
        name: [make(1, *STREAMED_SHAPE) for _ in range(STREAMED_LAYERS)]
        for name, (make, _) in FORMATS.items()
        if name != "float32"
    }
    before = measure_peak("bytes")
    times = time_in_turns(layers, 30)
    bandwidth = (before + measure_peak("bytes")) / 2
    print(f"Bandwidth: {bandwidth / 1e9:.1f} GB/s")
    weights = STREAMED_LAYERS * STREAMED_SHAPE[0] * STREAMED_SHAPE[1]
    for name, seconds in times.items():
        share = weights * FORMATS[name][1] / 8 / seconds / bandwidth
        gain = times["bfloat16"] / seconds
        print(
            f"One row, {name:13} {1e3 * seconds:5.1f} ms, {share:.0%} of it, {gain:.2f}x bfloat16"
        )


if __name__ == "__main__":
    report_compute()
    report_streaming()
