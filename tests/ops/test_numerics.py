"""Fast algorithms give the direct answer, and PyTorch's flags for numerics are honoured."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import quickmatch
from support import assert_as_eager, count


def with_a_special_value(shape, special):
    x = torch.randint(1, 4, shape).float()
    x[0, 3, 1, 2] = special
    return x


@pytest.mark.parametrize("special", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("where", ["input", "weight", "gradient"])
def test_a_convolution_and_its_gradients_are_infinite_only_where_the_direct_sum_is(where, special):
    def program(device):
        shapes = {"input": (2, 32, 18, 18), "weight": (32, 32, 3, 3), "gradient": (2, 32, 16, 16)}
        x, weight, grad = (
            with_a_special_value(shape, special if name == where else 1).to(device)
            for name, shape in shapes.items()
        )
        y = F.conv2d(x.requires_grad_(), weight.requires_grad_())
        x_grad, weight_grad = torch.autograd.grad(y, (x, weight), grad)
        return y, x_grad[..., 2:-2, 2:-2], weight_grad  # at the border, padding may meet the weight

    assert_as_eager(program, rtol=0, atol=0)


def test_a_half_precision_language_model_is_not_prepacked_for_its_prompt():
    layer, head = (torch.ones(rows, 512).bfloat16().to("xla") / 512 for rows in (512, 40_000))
    prompt = torch.ones(64, 512).bfloat16().to("xla")
    F.linear(prompt, prompt).cpu()  # the first use of a dot instruction checks it on a sample
    before = count("WeightsPrepacked")
    assert F.linear(F.linear(prompt, layer)[-1:], head).unique().tolist() == [1]
    assert count("WeightsPrepacked") == before
    assert F.linear(prompt, layer).unique().tolist() == [1]
    assert count("WeightsPrepacked") == before + 1


def test_a_convolution_of_huge_values_is_finite_and_later_calls_are_not_slowed():
    weight = torch.full((32, 32, 3, 3), 2.0**-12).to("xla")
    for value, packings in ((1.0, 1), (2.0**127, 1), (2.0, 0)):
        before = count("WeightsPrepacked")
        y = F.conv2d(torch.full((2, 32, 16, 16), value).to("xla"), weight)
        assert y.unique().tolist() == [value * 2.0**-12 * 288]
        assert count("WeightsPrepacked") - before == packings


def test_a_step_whose_convolution_is_done_again_updates_its_weights_once():
    def program(device):
        conv, steps = nn.Conv2d(32, 32, 3).to(device), torch.zeros(1000).to(device)
        steps[3] += 1
        conv(with_a_special_value((2, 32, 18, 18), torch.inf).to(device)).sum().backward()
        torch.optim.SGD([conv.bias], 0.5).step()
        return steps, conv.bias

    assert_as_eager(program)


def test_deterministic_results_do_not_depend_on_the_number_of_threads():
    def gradients(threads):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 24, 3), nn.BatchNorm2d(24), nn.Flatten(2), nn.Linear(900, 40)
        model = nn.Sequential(*layers, nn.TransformerEncoderLayer(40, 2, 700, 0.0)).to("xla")
        # Each number of threads has a graph of its own, as in another process.
        markers = [torch.ones(threads, device="xla") * 2]
        model(torch.randn(5, 3, 32, 32).to("xla")).square().mean().backward()
        quickmatch.sync()
        del markers
        return [each.grad.cpu() for each in model.parameters()]

    threads = torch.get_num_threads()
    torch.use_deterministic_algorithms(True)
    try:
        results = [gradients(each) for each in (1, 3, 32)]
    finally:
        torch.use_deterministic_algorithms(False)
        torch.set_num_threads(threads)
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_a_plugins_matmul_may_use_tf32_only_if_the_flag_was_set_at_its_call():
    x = torch.ones(8, 8).to("xla")
    exact = x @ x
    torch.backends.cuda.matmul.allow_tf32 = True
    relaxed = x @ x
    torch.backends.cuda.matmul.allow_tf32 = False
    assert "precision = [HIGH, HIGH]" in quickmatch.dump.stablehlo([relaxed])
    assert "HIGH," not in quickmatch.dump.stablehlo([exact, relaxed])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32])
def test_a_histogram_is_compiled_and_counts_its_edges_as_eager_does(dtype):
    values = torch.cat([torch.arange(-3, 12), torch.rand(500) * 9]).to(dtype)
    expected = torch.histc(values.double() if dtype == torch.int32 else values, 6, -1, 8)
    with quickmatch.mode("strict"):
        assert torch.equal(torch.histc(values.to("xla"), 6, -1, 8).cpu(), expected.to(dtype))


@pytest.mark.parametrize("order", [(3, 0, 1, 2), (1, 0, 2, 3), (0, 1, 2, 3)])
def test_pooling_one_volume_gives_eagers_strides(order):
    def program(device):
        volume = torch.randn(4, 4, 4, 4).to(device).permute(order).requires_grad_()
        pooled, indices = F.max_pool3d(volume, 2, return_indices=True)
        (grad,) = torch.autograd.grad(pooled, volume, pooled)
        return [(x, x.stride()) for x in (pooled, indices, grad)]

    assert_as_eager(program)


def test_a_float64_power_of_two_is_exact_at_integers_and_right_at_its_limits():
    whole = torch.arange(-1080, 1030, dtype=torch.float64)
    assert_as_eager(lambda device: whole.to(device).exp2(), rtol=0, atol=0)
    special = torch.tensor(
        [torch.nan, torch.inf, -torch.inf, 1e300, -1e300, 1023.9999], dtype=float
    )
    x = torch.cat([whole[60:] + torch.rand_like(whole[60:]), special])
    assert_as_eager(lambda device: x.to(device).exp2(), rtol=5e-16, atol=0)


@pytest.mark.parametrize("bits", [20, 49, 50, 51, 53, 62])
def test_int64_division_is_exact_on_both_sides_of_float64s_precision(bits):
    divisors = torch.randint(1, 2 ** (bits // 2), (4096,)) * (2 * torch.randint(2, (4096,)) - 1)
    multiples = torch.randint(-(2**bits), 2**bits, (4096,)) // divisors * divisors
    dividends = multiples + torch.randint(-1, 2, (4096,))

    def program(device):
        a, b = dividends.to(device), divisors.to(device)
        return a // b, a % b, a.div(b, rounding_mode="trunc"), b.fmod(a | 1)

    assert_as_eager(program)
