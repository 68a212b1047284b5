"""quickmatch.benchmark. A made-up clock stands in wherever a figure is checked."""

import itertools
import types

import pytest
import torch

import quickmatch
from quickmatch import _benchmark
from support import count, graphs_run


@pytest.fixture
def accelerator(monkeypatch):
    """An asynchronous device under the name `meta`, whose work takes time only when awaited."""
    device = types.SimpleNamespace(now=0.0, queued=0.0)

    def synchronize(_):
        device.now, device.queued = device.now + device.queued, 0.0

    module = types.SimpleNamespace(
        synchronize=synchronize,
        get_device_properties=lambda _: types.SimpleNamespace(L2_cache_size=40 << 20),
    )
    monkeypatch.setattr(torch, "get_device_module", {torch.device("meta"): module}.get)
    monkeypatch.setattr(_benchmark, "time", types.SimpleNamespace(perf_counter=lambda: device.now))
    return device


def test_it_waits_through_the_devices_module_and_reports_compilation_apart(accelerator):
    costs = itertools.chain([5.0], itertools.cycle([0.009, 0.010, 0.011]))

    def function():
        accelerator.queued += next(costs)

    accelerator.queued = 100.0  # somebody else's
    result = quickmatch.benchmark(function, "meta")
    assert (result.median, result.spread, result.compilation) == pytest.approx((0.01, 0.002, 4.99))
    assert str(result).startswith("10 ms a call (spread 2 ms")


def test_the_flush_is_sized_for_the_device_and_is_not_timed(accelerator, monkeypatch):
    flushed = []

    def flush(self, _):
        flushed.append(self.nbytes)
        accelerator.queued += 0.1

    def function():
        accelerator.queued += 0.001

    monkeypatch.setattr(torch.Tensor, "add_", flush)
    result = quickmatch.benchmark(function, "meta", flush_cache=True)
    assert result.median == pytest.approx(0.001)
    assert set(flushed) == {80 << 20} and len(flushed) > len(result.samples)


def test_lazy_results_are_computed_at_each_call():
    x = torch.ones(33, 33).to("xla")
    with quickmatch.explain() as report:
        result = quickmatch.benchmark(lambda: {"y": x @ x}, seconds=0, warmup=0)
    (kernel,) = report.kernels
    assert (kernel.operations, kernel.count) == ("mm", len(result.samples) + 2)


def test_calls_that_compile_are_left_out():
    x, sizes = torch.ones(999).to("xla"), itertools.chain(range(901, 905), itertools.repeat(905))
    graphs, compilations = graphs_run(), count("UncachedCompile")
    result = quickmatch.benchmark(lambda: x[: next(sizes)].sqrt(), "xla", seconds=0, warmup=0)
    assert count("UncachedCompile") - compilations == 5
    assert graphs_run() - graphs - 5 == len(result.samples) == 5

    sizes = itertools.count(800)
    with pytest.warns(UserWarning, match="compiles something new"):
        quickmatch.benchmark(lambda: x[: next(sizes)].sqrt(), seconds=0, warmup=0)


@pytest.mark.parametrize("device", ["cpu", "xla"])
def test_real_devices_can_flush(device):
    x = torch.ones(8).to(device)
    result = quickmatch.benchmark(lambda: x + 1, device, seconds=0, warmup=0, flush_cache=True)
    assert min(result.samples) <= result.median <= max(result.samples)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="which `device`"):
        quickmatch.benchmark(lambda: None)
    with pytest.raises(ValueError, match="are times"):
        quickmatch.benchmark(lambda: None, "cpu", seconds=float("inf"))
    with pytest.raises(TypeError, match="got a Tensor"):
        quickmatch.benchmark(torch.ones(1))


def test_inductors_benchmarker_uses_it():
    from torch._inductor.runtime.benchmarking import benchmarker

    x, before = torch.ones(8).to("xla"), graphs_run()
    assert benchmarker.benchmark(torch.exp, (x,), {}, warmup=0, rep=0) > 0
    assert graphs_run() - before >= 7
