"""Cumulative sums, products, max and min that are large enough to be shared among threads."""

import functools

import pytest
import torch

import quickmatch
from support import assert_as_eager

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int32]
SHAPES = [(100_003,), (3, 12_001), (71, 501), (2, 5, 4001, 1), (30_001, 3), (3, 9001, 2, 7)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_sums_and_products_of_small_integers_are_exact(dtype, shape):
    def program(device):
        dim = shape.index(max(shape))
        terms = torch.randint(-9, 10, shape).to(device, dtype)
        signs = (2 * torch.randint(2, shape) - 1).to(device, dtype)
        return terms.cumsum(dim), signs.cumprod(dim), (terms.flip(dim) + 1).cumsum(dim) * 2

    assert_as_eager(program, atol=0, rtol=0)


def test_a_long_float32_sum_is_taken_in_float64():
    assert_as_eager(lambda device: torch.rand(500_000).to(device).cumsum(0), atol=0, rtol=2**-23)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_infinities_arise_where_they_do_in_eager(dtype):
    def program(device):
        terms = torch.zeros(20_000, dtype=dtype)
        terms[[10, 9000, 9001]] = torch.tensor([-1, 1, 1], dtype=dtype) * torch.finfo(dtype).max
        terms[15_000], terms[18_000] = torch.inf, -torch.inf
        factors = torch.full((20_000,), 1e30, dtype=dtype)
        factors[0] = 0
        return terms.to(device).cumsum(0), factors.to(device).cumprod(0)

    assert_as_eager(program, atol=0, rtol=0)


def test_a_transposed_operand_and_a_result_in_both_precisions():
    def program(device):
        x = torch.randn(300, 40).to(device)
        wide = x.t().double().cumsum(1)
        return x.t().cumsum(1), wide, wide.float()

    assert_as_eager(program)


def test_many_short_rows():
    assert_as_eager(lambda device: torch.randn(30_001, 3).to(device).cumsum(1), atol=0, rtol=0)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", [*DTYPES, torch.bool])
@pytest.mark.parametrize("shape", [*SHAPES, (9,), (200, 40)])
def test_a_running_max_and_min_have_eagers_ties_and_nans(dtype, shape, threads, request):
    def program(device):
        dim = shape.index(max(shape))
        x = torch.randint(-1, 2, shape).cumsum(dim).to(dtype)
        if dtype.is_floating_point:
            x.view(-1)[torch.randint(x.numel() // 2, x.numel(), (3,))] = torch.nan
        with quickmatch.mode("strict"):
            return x.to(device).cummax(dim), x.to(device).cummin(dim)

    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    assert_as_eager(program, atol=0, rtol=0)
