"""Sorting, selecting, searching and sampling, which must agree with eager even where values tie."""

import itertools
import random

import pytest
import torch

import quickmatch
from support import assert_as_eager, eager_error

BOTH = (False, True)
DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.int16, torch.uint8]


def with_ties(dtype, *shape):
    x = torch.randint(0 if dtype == torch.uint8 else -40, 40, shape).to(dtype)
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        rare = [torch.nan, -torch.nan, torch.inf, -torch.inf, -0.0, limits.max, limits.tiny / 4]
    else:
        rare = [torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    x.view(-1)[torch.randint(x.numel(), (3 * len(rare),))] = torch.tensor(3 * rare, dtype=dtype)
    return x


@pytest.mark.parametrize("dtype", [*DTYPES, torch.bool])
@pytest.mark.parametrize("shape", [(5, 30), (300, 3), (3, 5000), (32767,), (32768,)])
def test_sort(dtype, shape):
    def program(device):
        x = with_ties(torch.int16, *shape) > 0 if dtype == torch.bool else with_ties(dtype, *shape)
        with quickmatch.mode("strict"):
            return [
                x.to(device).sort(dim=dim, descending=is_descending, stable=is_stable)
                for dim, is_descending, is_stable in itertools.product((0, -1), BOTH, BOTH)
            ]

    assert_as_eager(program, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(8))
def test_ties_fall_as_in_eager_at_any_length_and_in_any_order(seed):
    def program(device):
        results, pick = [], random.Random(seed)
        for length in [pick.randint(1, 200) for _ in range(12)] + [pick.randint(200, 20_000)]:
            x = torch.randint(pick.choice([2, 10, length]), (6, length)).float()
            rising = x[0].sort().values
            x[1], x[2], x[3] = rising, rising.flip(0), torch.minimum(rising, rising.flip(0))
            count, x = pick.randint(1, length), x.to(device)
            with quickmatch.mode("strict"):
                results += [
                    x.sort(),
                    x.sort(stable=True),
                    x.topk(count),
                    x.topk(count, 1, False, False),
                ]
        return results

    assert_as_eager(program, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1,), (40, 9), (30, 100), (6, 5001, 2)])
def test_median(dtype, shape):
    def program(device):
        x = with_ties(dtype, *shape).to(device)
        with quickmatch.mode("strict"):
            return x.median(), x.median(0), x.median(x.dim() // 2, keepdim=True)

    assert_as_eager(program, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("length", [1, 2, 7, 64, 1000])
def test_binary_search_takes_eagers_steps_even_among_nans_or_out_of_order(dtype, length):
    def program(device):
        rows, values = with_ties(dtype, 3, length), with_ties(dtype, 3, 50).to(device)
        rows[1:] = rows[1:].sort().values
        rows = rows.to(device)
        with quickmatch.mode("strict"):
            return (
                torch.searchsorted(rows, values),
                torch.searchsorted(rows, values, side="right", out_int32=True),
                torch.bucketize(values, rows[1], right=True),
                torch.bucketize(values[0, 0], rows[2]),
            )

    assert_as_eager(program, rtol=0, atol=0)


def test_sort_with_no_ties():
    assert_as_eager(lambda device: (torch.randperm(3000) / 7).to(device).sort(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("length", "count"), [(8, 2), (300, 300), (300, 40), (5000, 50), (9, 0)])
def test_topk(dtype, length, count):
    def program(device):
        x = with_ties(dtype, 4, length).to(device)
        with quickmatch.mode("strict"):
            return x.topk(count), x.T.topk(count, 0, largest=False), x.topk(count, sorted=False)

    assert_as_eager(program, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_multinomial_draws_each_choice_as_often_as_it_weighs(dtype):
    torch.manual_seed(0)
    weights = torch.tensor([4, 0, 1, -0.0, 3], dtype=dtype) * 2.0**-100
    with quickmatch.mode("strict"):
        first, second = weights.expand(40000, -1).to("xla").multinomial(2).cpu().T
    assert (first != second).all()
    shares = first.bincount(minlength=5) / len(first)
    torch.testing.assert_close(shares, torch.tensor([4, 0, 1, 0, 3]) / 8, rtol=0.05, atol=0)
    rest = second[first == 0].bincount(minlength=5) / (first == 0).sum()
    torch.testing.assert_close(rest, torch.tensor([0, 0, 1, 0, 3]) / 4, rtol=0.05, atol=0)


@pytest.mark.parametrize("weights", [[1, -1.0], [0, 0.0], [1, torch.inf], [1, torch.nan]])
def test_multinomial_refuses_bad_weights_as_eager_does(weights):
    def program(device):
        return torch.tensor(weights).to(device).multinomial(1).item()

    with pytest.raises(RuntimeError) as caught:
        program("xla")
    assert str(eager_error(program)) in str(caught.value)
