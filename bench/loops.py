"""Times `scan` beside eager's loop, and the compilation of `scan_layers` at two depths."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import torch
from torch import Tensor, nn

import quickmatch
from torch_xla.experimental.scan import scan
from torch_xla.experimental.scan_layers import scan_layers

STEPS = 2000
BODIES: dict[str, tuple[tuple[int, ...], Callable[[Tensor, Tensor, Tensor], Tensor]]] = {
    "moving average": ((16,), lambda state, x, weight: 0.9 * state + 0.1 * x),
    "recurrent cell": ((4, 32), lambda state, x, weight: torch.tanh(state @ weight + x)),
}


def eager_scan(step: Callable[..., Any], state: Tensor, xs: Tensor) -> tuple[Tensor, Tensor]:
    ys = []
    for x in xs:
        state, y = step(state, x)
        ys.append(y)
    return state, torch.stack(ys)


def scanning(name: str, device: str, has_gradients: bool) -> Callable[[], Tensor]:
    (shape, body), loop = BODIES[name], eager_scan if device == "cpu" else scan
    torch.manual_seed(0)
    xs = torch.randn(STEPS, *shape).to(device).requires_grad_(has_gradients)
    weight = (torch.randn(32, 32) / 8).to(device).requires_grad_(has_gradients)

    def run() -> Tensor:
        _, ys = loop(lambda state, x: (y := body(state, x, weight), y), xs[0].detach(), xs)
        return (torch.autograd.grad(ys.sum(), xs)[0] if has_gradients else ys).cpu()

    return run


def seconds_compiling(depth: int) -> float:
    """Of a transformer's forward and backward passes. Call it in a process with an empty cache."""
    layers = [nn.TransformerEncoderLayer(64, 4, 128, 0, batch_first=True) for _ in range(depth)]
    x = torch.randn(2, 16, 64).to("xla")
    scan_layers(nn.ModuleList(layers).to("xla"), x).sum().backward()
    quickmatch.sync()
    return quickmatch.metrics.timings()["CompileTime"].nanoseconds / 1e9


def main() -> None:
    print(f"{f'{STEPS} steps':32}{'eager ms':>10}{'scan ms':>10}{'Speed-up':>10}")
    for name in BODIES:
        for has_gradients in (False, True):
            runs = [scanning(name, device, has_gradients) for device in ("cpu", "xla")]
            torch.testing.assert_close(runs[1](), runs[0](), rtol=1e-3, atol=1e-3)
            times: list[list[float]] = [[], []]
            for _ in range(15):
                for run, own in zip(runs, times, strict=True):
                    start = time.perf_counter()
                    run()
                    own.append(1e3 * (time.perf_counter() - start))
            eager, ours = map(statistics.median, times)
            label = name + ", with gradients" * has_gradients
            print(f"{label:32}{eager:10.1f}{ours:10.1f}{eager / ours:9.1f}x")
    for depth in (4, 64):
        with tempfile.TemporaryDirectory() as cache:
            os.environ["XDG_CACHE_HOME"] = cache
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                seconds = pool.submit(seconds_compiling, depth).result()
        print(f"scan_layers over {depth} layers compiles in {seconds:.2f} s")


if __name__ == "__main__":
    main()
