"""Where compiling would not pay, PyTorch's kernels run."""

import random

import pytest
import torch

import quickmatch
from support import assert_as_eager, count

FUNCTIONS = [torch.sin, torch.cos, torch.tanh, torch.sigmoid, torch.neg, lambda x: x * 1.5]


def random_chain(device, length=3000, size=100):
    pick, x = random.Random(0).choice, torch.linspace(0, 1, size).to(device)
    for _ in range(length):
        x = pick(FUNCTIONS)(x)
    return x.cpu()


def test_a_long_graph_that_runs_once_is_not_compiled():
    quickmatch.metrics.clear()
    with quickmatch.explain() as report:
        results = [random_chain("xla") for _ in range(2)]
    assert all(torch.equal(each, random_chain("cpu")) for each in results)
    assert count("CompilationsPostponed") == 1
    assert count("KernelsCompiled") + count("KernelsLoaded") == 0
    assert {call.reason for call in report.library_calls} == {
        "its graph has not yet run enough to repay compiling"
    }


def test_a_long_graph_that_repeats_itself_is_compiled_at_once():
    def program(device):
        x = torch.linspace(0, 1, 100).to(device)
        for _ in range(1500):
            x = x.sin() + 1
        return x

    quickmatch.metrics.clear()
    assert_as_eager(program)
    assert count("CompilationsPostponed") == 0


def growing_means(device, ends):
    x = torch.randn(400, 7).to(device)
    return [x[:end].mean(0).cpu() for end in ends]


def test_a_small_call_whose_shape_keeps_changing_runs_at_once():
    quickmatch.metrics.clear()
    assert_as_eager(lambda device: growing_means(device, range(2, 202)))
    assert count("SmallCallsRunAtOnce") >= 150
    assert quickmatch.metrics.library_calls() == {}

    quickmatch.metrics.clear()
    growing_means("xla", [300] * 5)
    assert count("xla::mean") >= 4  # a shape that settles is compiled again

    quickmatch.metrics.clear()
    with quickmatch.mode("strict"):
        growing_means("xla", range(301, 350))
    assert count("SmallCallsRunAtOnce") == 0


@pytest.mark.parametrize(
    ("size", "mode", "falls_back"),
    [(100, "compile", False), (50_000, "compile", True), (50_000, "strict", False)],
)
def test_a_large_call_takes_pytorchs_kernel_where_that_is_faster(size, mode, falls_back):
    def program(device):
        x = torch.randint(5, (size,)).to(device)
        return (x + 1).pow(x) - 1

    with quickmatch.mode(mode), quickmatch.explain() as report:
        assert_as_eager(program)
    assert [call.operation for call in report.library_calls] == [
        "aten::pow.Tensor_Tensor"
    ] * falls_back
    assert len(report.cuts) == 1


def test_an_export_keeps_the_lowering_of_such_a_call():
    x = quickmatch.placeholder((50_000,), torch.int64)
    assert "multiply" in quickmatch.dump.stablehlo(x.pow(x))


def test_calls_that_run_at_once_take_lists_numbers_and_conjugates():
    def program(device):
        x = torch.randn(602, 3, dtype=torch.complex64).to(device)
        rows, results = torch.tensor([1, 0]).to(device), []
        for end in range(2, 602):
            results.append(torch.add(x[:end], 2, alpha=3).cpu())
            results.append(x[:end].conj().mm(x[:3]).cpu())
            results.append(x[:end][rows].cpu())
            results += [each.cpu() for each in x.real[:end].max(0)]
        return results

    quickmatch.metrics.clear()
    assert_as_eager(program)
    assert count("SmallCallsRunAtOnce") > 3 * 600  # more than three of the four calls could give
