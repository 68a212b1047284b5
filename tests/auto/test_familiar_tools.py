"""NumPy, matplotlib, memory statistics, the profiler and Timer, with a plain import."""

import gc
import os

import numpy as np
import pytest
import torch
from torch.profiler import profile, record_function
from torch.utils import benchmark

import quickmatch
from support import count, graphs_run

MIB = 1 << 20


def test_mixing_devices_still_raises():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="xla") + torch.ones(2)


def test_numpy_and_matplotlib_read_device_tensors():
    from matplotlib.figure import Figure

    x = torch.arange(6.0, device="xla").view(2, 3).T * 2
    assert np.mean([each.sum() for each in x]) == 10
    assert np.asarray(x, np.int8).tolist() == [[0, 6], [2, 8], [4, 10]]
    axes = Figure().subplots()
    assert axes.plot(x[:, 1])[0].get_ydata().tolist() == [6, 8, 10]
    assert axes.imshow(x).get_array().tolist() == x.tolist()
    with pytest.raises(RuntimeError, match="requires grad"):
        x.requires_grad_().numpy()
    assert x.numpy(force=True).shape == (3, 2)


def test_an_array_sees_the_writes_of_a_call_that_runs_at_once():
    x = torch.arange(6.0, device="xla")
    array = x.numpy()
    x[x > 3] = torch.tensor([7.0, 8.0], device="xla")
    assert array.tolist() == x.tolist() == [0, 1, 2, 3, 7, 8]


def test_an_array_and_its_tensor_see_each_others_writes():
    x = torch.zeros(2, 3, device="xla")
    row, whole, earlier = x[1].numpy(), np.asarray(x), x + 1
    row[0] = 5
    doubled = x * 2
    x[:, 2] += 7
    row[1] = 1
    assert whole.tolist() == x.tolist() == [[0, 0, 7], [5, 1, 7]]
    assert (earlier.sum().item(), doubled.sum().item()) == (6, 10)
    row[2] = -1
    del row, whole
    before = graphs_run()
    x.add_(1)  # with no array left, it is lazy again
    assert graphs_run() == before and x[1].tolist() == [6, 2, 0]


def test_an_array_outlives_its_tensor_and_indices_follow_it():
    index = torch.tensor([9], device="xla")
    array, table = index.numpy(), torch.arange(3.0, device="xla")
    array[0] = 2
    assert table[index].tolist() == [2]
    del index
    assert array.tolist() == [2]


def test_memory_statistics_count_tensors_and_temporaries():
    gc.collect()
    before = torch.xla.memory_allocated()
    x = torch.rand(1024, 1024, device="xla")
    assert torch.xla.memory_allocated() - before == 4 * MIB
    torch.xla.reset_peak_memory_stats()
    assert torch.xla.max_memory_allocated() - before == 4 * MIB
    total = torch.cat([x] * 4).sort(0).values.sum()
    assert torch.xla.max_memory_allocated() - before >= 20 * MIB
    del x, total
    assert torch.xla.memory_allocated() == before


def test_empty_cache_gives_memory_back_to_the_system():
    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    x = torch.rand(16 * MIB, device="xla")
    quickmatch.sync()
    del x
    before = resident()
    torch.xla.empty_cache()
    assert before - resident() > 60 * MIB


def test_the_profiler_charges_kernels_to_the_range_that_recorded_them():
    x = torch.ones(256, 256).to("xla")
    with profile() as run:
        with record_function("outer"):
            with record_function("product"):
                y = x @ x
            with record_function("order"):
                z = y.sort().values
        z[0, 0].item()

    def ranges_of(operation):
        event = [e for e in run.events() if "kernel[" in e.name and operation in e.name][-1]
        return event, [event.cpu_parent.name, event.cpu_parent.cpu_parent.name]

    kernel, ranges = ranges_of("mm")
    assert (ranges, ranges_of("sort")[1]) == (["product", "outer"], ["order", "outer"])
    (row,) = (each for each in run.key_averages() if each.key == "product")
    assert row.cpu_time_total >= kernel.cpu_time_total > 0


def test_the_profiler_sees_the_devices_memory():
    x = torch.ones(512, 512).to("xla")
    with profile(profile_memory=True) as run:
        y = x.sin().cos()
        quickmatch.sync()
    (graph,) = (each for each in run.events() if each.name == "quickmatch::graph")
    assert graph.cpu_memory_usage == y.nbytes == MIB


def test_timer_computes_each_statement_even_if_its_result_is_dropped():
    def drop(x):
        x @ x

    x = torch.ones(64, 64, device="xla")
    with profile() as run:
        benchmark.Timer("drop(x)", globals={"drop": drop, "x": x}).timeit(10)
    # One run chooses the timer, and two warm it up.
    assert sum(each.name == "quickmatch::kernel[mm]" for each in run.events()) == 13
    before = count("MarkStep")
    benchmark.Timer("y @ y", "y = torch.ones(2, 2)").timeit(100)
    assert count("MarkStep") - before < 10
