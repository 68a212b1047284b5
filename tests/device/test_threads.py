"""Each thread has its own pending operations and errors, and tensors pass between threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import quickmatch
from support import count, hidden


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result(60)


def test_a_server_hits_the_cache_and_keeps_errors_apart():
    model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 4), nn.Tanh())
    expected = model(torch.arange(10)).detach()
    model.to("xla")

    @torch.no_grad()
    def serve(token):
        try:
            return model(torch.tensor([token], device="xla")).cpu()
        except IndexError:
            return None

    serve(0), serve(10)
    quickmatch.metrics.clear()
    tokens = [index % 12 for index in range(600)]
    with ThreadPoolExecutor(4) as pool:
        for token, answer in zip(tokens, pool.map(serve, tokens, timeout=120), strict=True):
            torch.testing.assert_close(answer, expected[token][None] if token < 10 else None)
    assert count("UncachedCompile") == 0


def test_pending_values_pass_both_ways_and_outlive_their_thread():
    mine = torch.arange(3.0, device="xla") + 1
    theirs = in_thread(lambda: mine.mul_(2) + 1)
    assert (theirs.tolist(), mine.tolist()) == ([3, 5, 7], [2, 4, 6])


def test_a_write_on_another_thread_leaves_earlier_reads_alone():
    shared = torch.ones(3).to("xla")
    before = shared + 1
    in_thread(lambda: shared.add_(10).cpu())
    after = shared + 1
    assert (before.tolist(), after.tolist()) == ([2, 2, 2], [12, 12, 12])


def test_an_error_goes_to_the_thread_that_made_it():
    good = torch.ones(2, device="xla") + 1
    F.embedding(hidden(torch.tensor([5], device="xla")), torch.ones(2, 2, device="xla"))
    assert in_thread(good.tolist) == [2, 2]
    with pytest.raises(IndexError):
        quickmatch.sync()
    quickmatch.sync()


def test_updates_from_many_threads_all_count():
    total, lock = torch.zeros(4, device="xla"), threading.Lock()

    def work(index):
        step = torch.ones(4, device="xla") * 2
        with lock:
            total.add_(step)
        if index % 3 == 0:
            assert len(set(total.tolist())) == 1

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(300), timeout=120))
    assert total.tolist() == [600] * 4


@pytest.mark.parametrize("by_mask", [False, True])
def test_calls_that_run_at_once_keep_other_threads_writes_to_other_rows(by_mask):
    table, steps = torch.zeros(4, 20_000).to("xla"), 300
    mask = (torch.arange(20_000) < steps).to("xla")

    def work(row):
        for end in range(1, steps + 1):
            if by_mask:
                table[row][mask] += 1
            else:
                table[row, :end].add_(1)
        quickmatch.sync()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4), timeout=120))
    expected = [steps] * steps if by_mask else list(range(steps, 0, -1))
    assert table[:, :steps].tolist() == [expected] * 4


def test_threads_run_backward_passes_at_once():
    def gradient(value):
        x = torch.full((3,), float(value), device="xla", requires_grad=True)
        x.square().sum().backward()
        return x.grad.tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(gradient, range(30), timeout=120)) == [[2 * v] * 3 for v in range(30)]
