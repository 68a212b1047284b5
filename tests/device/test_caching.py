"""A loop compiles in its first steps, and then no more."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import quickmatch
from support import ROOT, assert_as_eager, count, graphs_run, script_output


def training(device, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4)).to(device)
    inputs, labels = torch.randn(40, 8, 16).to(device), torch.randint(4, (40, 8)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, **options)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50)

    def step(batch):
        F.cross_entropy(model(inputs[batch]), labels[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    return model, step


@pytest.mark.parametrize("options", [{}, {"foreach": False}, {"fused": True}])
def test_training_compiles_nothing_after_its_third_step(options):
    def program(device):
        model, step = training(device, **options)
        for batch in range(12):
            if batch == 3:
                quickmatch.metrics.clear()
            step(batch)
            quickmatch.sync()
        return list(model.parameters())

    assert_as_eager(program, atol=1e-4, rtol=1e-3)
    assert (count("UncachedCompile"), count("CachedCompile")) == (0, 9)
    assert quickmatch.metrics.library_calls() == {}


def test_a_loop_that_never_syncs_settles_with_steady_memory():
    report = script_output(
        f"""
        import random, resource, sys
        sys.path[:0] = [r"{ROOT}/tests", r"{ROOT}/tests/device"]
        from test_caching import count, training

        model, step = training("xla")
        for part in range(2):
            for _ in range(1000):
                step(random.randrange(40))
            megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
            print(count("UncachedCompile"), count("CachedCompile"), megabytes)
        """,
        timeout=300,
    )
    (misses, hits, memory), (later_misses, later_hits, later_memory) = (
        map(int, line.split()) for line in report.splitlines()
    )
    assert later_misses == misses
    assert later_hits >= hits + 5
    assert later_memory <= memory + 8


def test_scalars_are_data():
    x = torch.arange(4.0, device="xla")
    quickmatch.sync()
    quickmatch.metrics.clear()
    for number in (0.5, 3.0, -7.25, 1e9):
        result = (x * number + torch.tensor(number)).clamp(max=number).cpu()
        assert torch.equal(result, (torch.arange(4.0) * number + number).clamp(max=number))
    assert count("UncachedCompile") == 1


def test_a_guard_on_a_scalar_is_honoured():
    def program(device):
        x = torch.arange(1.0, 5.0).to(device)
        exponents = [2, 0.5, 3, 2.5, -1, 1, 0, 1.5, 4.5, 5.5, 6.5, 2, 0.5]
        return [torch.add(x**each, x, alpha=each).cpu() for each in exponents]

    assert_as_eager(program)


def test_reads_at_changing_distances_compile_twice():
    data = torch.arange(100.0).to("xla")
    quickmatch.metrics.clear()
    for first, second in [(0, 10), (5, 15), (7, 50), (60, 3), (9, 9), (0, 10)]:
        product = (data[first : first + 6] * data[second : second + 6]).cpu()
        assert torch.equal(product, torch.arange(6.0).add(first) * torch.arange(6.0).add(second))
    assert count("UncachedCompile") == 2


def test_graphs_that_differ_only_in_aliasing_are_kept_apart():
    def program(device):
        results = []
        for same in (False, True, False):
            a = torch.arange(4.0).to(device)
            b = a if same else torch.ones(4).to(device)
            a.mul_(2)
            results.append((a - b).cpu())
        return results

    assert_as_eager(program)


def test_a_host_read_runs_all_pending_operations_once():
    x = torch.ones(3).to("xla")
    first, second = x + 1, x + 2
    quickmatch.metrics.clear()
    assert (x.tolist(), graphs_run()) == ([1, 1, 1], 0)
    assert (first.tolist(), second.tolist(), graphs_run()) == ([2, 2, 2], [3, 3, 3], 1)


def test_pending_operations_do_not_hold_uploads_without_bound():
    batch, total = torch.ones(4 << 20), torch.zeros((), device="xla")
    quickmatch.metrics.clear()
    for _ in range(40):
        total += batch.to("xla")[0]
    assert graphs_run() >= 2
    assert total.item() == 40


def test_the_cache_of_executables_is_bounded():
    for size in range(2, 1100):
        assert (torch.ones(size).to("xla") + 1)[-1].item() == 2
    assert quickmatch._C.cached_executables() <= 1024


def test_a_steady_graph_stays_cached_while_other_shapes_go_by():
    x = torch.ones(20_000).to("xla")
    for first in range(1, 20_000, 1000):
        for size in range(first, first + 1000):
            x[:size].neg()
        quickmatch.sync()
        misses = count("UncachedCompile")
        assert (x[:7] * 3).sum().item() == 21
        assert count("UncachedCompile") == misses or first == 1


def test_each_number_of_threads_has_its_own_plan():
    x, threads = torch.ones(77, 5).to("xla"), torch.get_num_threads()
    quickmatch.metrics.clear()
    try:
        for each in (1, 3, 1, 3):
            torch.set_num_threads(each)
            assert (x * x).sum().item() == 385
    finally:
        torch.set_num_threads(threads)
    assert (count("UncachedCompile"), count("CachedCompile")) == (2, 2)


def test_inference_holds_its_weights_once_and_can_give_them_back():
    report = script_output(
        """
        import re, torch, quickmatch
        from pathlib import Path

        def peak_mib():
            status = Path("/proc/self/status").read_text()
            return int(re.findall(r"VmHWM:\\s*(\\d+)", status)[0]) >> 10

        def weight(index):
            return torch.randn(1000, 1000, generator=torch.Generator().manual_seed(index)) / 32

        def run(weights, rows):
            x = torch.ones(rows, 1000).to(weights[0].device)
            for each in weights:
                x = x @ each.t()
            return x.cpu()

        run([weight(0).to("xla")], 32)
        weights = [weight(index).to("xla") for index in range(32)]
        before = peak_mib()
        results = [run(weights, rows) for rows in (32, 32, 48)]
        print(peak_mib() - before, quickmatch.metrics.counters().get("WeightsUnpacked", 0))
        assert all(torch.equal(each.cpu(), weight(index)) for index, each in enumerate(weights))
        on_host = [each.cpu() for each in weights]
        quickmatch.metrics.clear()
        weights[0].cpu()
        assert "WeightsUnpacked" not in quickmatch.metrics.counters()  # read twice, and so kept
        for rows in (1, 32):
            torch.testing.assert_close(run(weights, rows), run(on_host, rows), atol=1e-4, rtol=1e-4)
        """
    )
    added, unpacked = map(int, report.split())
    assert added < 48  # a second copy would take 122
    assert unpacked == 0


def test_training_with_a_graph_break_unpacks_its_weights_only_once():
    def program(device):
        model = nn.Linear(311, 203).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(5):
            if step == 2:
                quickmatch.metrics.clear()
            loss = model(torch.randn(32, 311).to(device)).square().mean()
            loss.item()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            quickmatch.sync()
        return model.weight

    assert_as_eager(program)
    assert count("WeightsPrepacked") > 0
    assert count("WeightsUnpacked") == 0


def test_batches_from_a_replay_memory_share_a_graph_wherever_their_repeats_fall():
    def program(device):
        memory = [torch.randn(3).to(device) for _ in range(20)]
        return [torch.stack([memory[n] for n in torch.randint(20, (32,))]).cpu() for _ in range(10)]

    quickmatch.metrics.clear()
    assert_as_eager(program)
    assert count("UncachedCompile") <= 1


def test_episodes_of_ever_new_lengths_reuse_the_graphs_of_their_loop():
    def gradient(device, length):
        weight, total = torch.randn(3, 5).to(device).requires_grad_(), 0
        for _ in range(length):
            total = total + (torch.randn(2, 3).to(device) @ weight).tanh().sum()
            total.item()
        return torch.autograd.grad(total, weight)

    for length in range(60, 90):
        quickmatch.metrics.clear()
        assert_as_eager(functools.partial(gradient, length=length), atol=1e-4, rtol=1e-5)
    assert count("UncachedCompile") == 0


def test_reading_and_then_editing_rows_of_a_table_does_not_copy_it():
    def step(table, rows):
        old = table[rows]
        table.index_put_((rows,), old * 2, accumulate=True)
        return old + table[rows]

    assert_as_eager(lambda device: step(torch.randn(50, 32).to(device), torch.arange(4).to(device)))
    table, rows = torch.randn(50_000, 32).to("xla"), torch.arange(4).to("xla")
    before = torch.xla.memory_allocated()
    torch.xla.reset_peak_memory_stats()
    step(table, rows).cpu()
    assert torch.xla.max_memory_allocated() - before < table.nbytes / 2
