"""The processor's peak FMA rate, and how near one fused matmul gets: `python -m bench.peak`."""

import functools
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Literal

import torch
import torch.nn.functional as F

ROWS, COLUMNS, DEPTH = 512, 1536, 384


@functools.cache
def _build_peaks() -> tempfile.TemporaryDirectory[str]:
    """Compiles peaks.cpp, once in a process. The directory is removed at exit."""
    directory = tempfile.TemporaryDirectory()
    flags = ["-std=c++20", "-O3", "-march=native", "-ffp-contract=fast", "-pthread"]
    source, program = Path(__file__).with_name("peaks.cpp"), Path(directory.name, "peaks")
    subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", program], check=True)
    return directory


def measure_peak(of: Literal["flops", "bfloat16", "int8", "bytes"]) -> float:
    """Peak operations a second, or bandwidth in bytes a second, on PyTorch's number of threads."""
    program = Path(_build_peaks().name, "peaks")
    return float(subprocess.check_output([program, of, str(torch.get_num_threads())]))


def measure_matmul_flops(device: str) -> float:
    """The FLOP/s of a linear layer with its bias and GELU, counting only the matmul."""
    import quickmatch

    shapes = [(ROWS, DEPTH), (COLUMNS, DEPTH), (COLUMNS,)]
    x, weight, bias = (torch.randn(shape).to(device) for shape in shapes)
    seconds = []
    for _ in range(200):
        start = time.perf_counter()
        kept = F.gelu(F.linear(x, weight, bias))
        quickmatch.sync()
        seconds.append(time.perf_counter() - start)
        del kept
    return 2 * ROWS * COLUMNS * DEPTH / statistics.median(seconds)


if __name__ == "__main__":
    peak = measure_peak("flops")
    print(f"FMA peak: {peak / 1e9:.0f} GFLOPS")
    for device in ("cpu", "xla"):
        flops = measure_matmul_flops(device)
        name = f"{ROWS}x{COLUMNS}x{DEPTH} with bias and GELU on {device}"
        print(f"{name}: {flops / 1e9:.0f} GFLOPS, {flops / peak:.0%} of the peak")
