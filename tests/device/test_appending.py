"""`torch.cat` onto a growing or sliding cache, which writes in place if there is room."""

import math
import random

import pytest
import torch

import quickmatch
from support import assert_as_eager, count, graphs_run, hidden


def token(device, *blocks, length=1, width=16):
    return torch.randint(100, (*blocks, length, width)).float().to(device)


@pytest.mark.parametrize("blocks", [(), (1, 1), (2, 3)])
@pytest.mark.parametrize("window", [None, 200])
def test_a_cache_is_copied_only_now_and_then(blocks, window):
    width = 1536 // math.prod(blocks)  # a cache under 1 MiB is quicker to copy than to plan for

    def program(device):
        cache, sums = token(device, *blocks, length=199, width=width), []
        for _ in range(100):
            whole = torch.cat([cache, token(device, *blocks, width=width)], -2)
            cache = whole[..., 1 - window :, :] if window else whole
            sums.append(whole.sum(-2).cpu())
        return sums, cache

    before = count("AppendCopies"), count("AppendsInPlace")
    assert_as_eager(program, rtol=0, atol=0)
    assert count("AppendCopies") - before[0] <= 4
    assert count("AppendsInPlace") - before[1] >= 95


@pytest.mark.parametrize("seed", range(6))
def test_old_tensors_keep_their_values_whatever_becomes_of_the_longer_ones(seed):
    def program(device):
        choices = random.Random(seed)
        blocks = choices.choice([(), (1,), (2, 2)])
        versions = [token(device, *blocks, length=8)]
        for _ in range(60):
            old = versions[-1] if choices.random() < 0.7 else choices.choice(versions)
            action = choices.random()
            if action < 0.1:
                old.add_(1)
            elif action < 0.15:
                old[..., -1, :] = 0
            else:
                part = choices.choice([slice(None)] * 4 + [slice(1, None), slice(-1)])
                new = token(device, *blocks, length=choices.choice([1, 1, 2]))
                versions.append(torch.cat([old[..., part, :], new], -2))
            quickmatch.sync()
        return versions

    before = count("AppendsInPlace")
    with quickmatch.mode("strict"):  # which compiles even the smallest calls
        assert_as_eager(program, rtol=0, atol=0)
    assert count("AppendsInPlace") > before


def test_an_append_that_shares_its_graph_with_a_failure_is_not_lost():
    torch.manual_seed(0)
    parts = [token("cpu", 2, length=40), *(token("cpu", 2) for _ in range(4))]
    cache = parts[0].to("xla")
    for part in parts[1:-1]:
        cache = torch.cat([cache, part.to("xla")], 1)
        quickmatch.sync()
    longer = torch.cat([cache, parts[-1].to("xla")], 1)
    index = hidden((longer[0, -1, 0] + 100).long().view(1))
    picked = longer.index_select(0, index)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        picked.cpu()
    assert torch.equal(cache.cpu(), torch.cat(parts[:-1], 1))
    assert torch.equal(longer.cpu(), torch.cat(parts, 1))


def test_rows_are_written_through_views_of_one_array_of_bytes():
    def program(device):
        memory = torch.zeros(1 << 16, dtype=torch.uint8, device=device)
        rows = memory.view(torch.float32).view(-1, 16)
        index = torch.tensor([3, 40, 7]).to(device)
        quickmatch.sync()
        before = graphs_run()
        read = []
        for start in (0, 100, 900):
            rows[start:].index_copy_(0, index, token(device, length=3))
            read.append(rows[start:][index.flip(0)])
        assert graphs_run() == before
        return read, memory

    assert_as_eager(program, rtol=0, atol=0)
