"""The device's random stream differs from the CPU's, so the tests are statistical."""

import math

import pytest
import torch
from torch import distributions
from torch.nn import functional

import quickmatch

COUNT = 100_000


@pytest.fixture(autouse=True)
def compiled_from_a_fixed_seed():
    torch.manual_seed(0)
    quickmatch._C.clear_counters()
    yield
    quickmatch.sync()
    assert not [name for name in quickmatch._C.counters() if name.startswith("aten::")]


def blank(dtype=torch.float32, count=COUNT):
    return torch.empty(count, dtype=dtype, device="xla")


def assert_follows(samples, distribution):
    """The Kolmogorov-Smirnov test, which a true sample fails about once in 100,000 tries."""
    levels = distribution.cdf(samples.cpu().double().flatten().sort().values)
    ranks = (torch.arange(len(levels)) + 0.5) / len(levels)
    assert (levels - ranks).abs().max() < 2.5 / math.sqrt(len(levels))


def assert_frequency(events, chance):
    deviation = math.sqrt(chance * (1 - chance) / events.numel())
    assert abs(events.cpu().double().mean() - chance) <= 4.5 * deviation


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("method", "parameters", "distribution"),
    [
        ("uniform_", (-2.0, 3.0), distributions.Uniform),
        ("normal_", (1.0, 2.0), distributions.Normal),
        ("log_normal_", (0.5, 0.25), distributions.LogNormal),
        ("exponential_", (3.0,), distributions.Exponential),
        ("cauchy_", (1.0, 0.5), distributions.Cauchy),
    ],
)
def test_continuous_distributions(method, parameters, distribution, dtype):
    assert_follows(getattr(blank(dtype), method)(*parameters), distribution(*parameters))


def test_normal_takes_tensor_parameters():
    center = torch.arange(COUNT, device="xla") % 7.0
    spread = center + 1
    assert_follows((torch.normal(center, spread) - center) / spread, distributions.Normal(0, 1))


def test_normal_has_its_tails():
    assert_frequency(torch.randn(4_000_000, device="xla").abs() > 4, math.erfc(4 / math.sqrt(2)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_never_reaches_an_excluded_bound(dtype):
    assert blank(dtype).uniform_().max().item() < 1
    assert blank(dtype).exponential_().isfinite().all().item()


def test_float64_uses_all_its_bits():
    drawn = torch.rand(COUNT, dtype=torch.float64, device="xla").cpu()
    assert_frequency((drawn * 2**53).long() % 2, 0.5)


@pytest.mark.parametrize("chance", [0.0, 0.01, 0.5, 1.0])
def test_bernoulli(chance):
    assert_frequency(blank(torch.bool).bernoulli_(chance), chance)
    assert_frequency(torch.bernoulli(blank().fill_(chance)), chance)


def test_geometric():
    waits = blank(torch.int64).geometric_(0.25).cpu()
    for wait in range(1, 6):
        assert_frequency(waits == wait, 0.25 * 0.75 ** (wait - 1))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.float32])
def test_integers_cover_their_range_evenly(dtype):
    drawn = torch.randint(-3, 4, (COUNT,), dtype=dtype, device="xla").cpu()
    assert drawn.unique().tolist() == list(range(-3, 4))
    for value in range(-3, 4):
        assert_frequency(drawn == value, 1 / 7)


@pytest.mark.parametrize(
    ("dtype", "end"), [(torch.uint8, 2**8), (torch.int32, 2**31), (torch.int64, 2**63)]
)
def test_unbounded_integers_span_their_type(dtype, end):
    drawn = blank(dtype).random_().cpu()
    assert drawn.min() >= 0
    assert_frequency(drawn >= end // 2, 0.5)


def test_draws_are_independent_of_their_neighbours_and_of_other_calls():
    first, second = torch.randn(COUNT, device="xla"), torch.randn(COUNT, device="xla")
    assert_frequency(first * second > 0, 0.5)
    assert_frequency(first[1:] * first[:-1] > 0, 0.5)


@pytest.mark.parametrize(
    "dropout", [functional.dropout, lambda x, p: torch.native_dropout(x, p, True)[0]]
)
def test_dropout_scales_what_it_keeps_and_masks_the_gradient_alike(dropout):
    x = torch.ones(COUNT, device="xla", requires_grad=True)
    y = dropout(x, 0.75)
    y.sum().backward()
    assert y.cpu().unique().tolist() == [0, 4]
    assert_frequency(y == 0, 0.75)
    assert torch.equal(x.grad.cpu(), y.cpu())
