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
    growing_means("xla", [300] * 100)
    assert count("xla::mean") >= 30  # a shape that settles is compiled again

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


def train_on_graphs(device, sizes, width=12):
    first, second = (torch.nn.Linear(width, width).to(device) for _ in range(2))
    parameters = [*first.parameters(), *second.parameters()]
    optimizer, losses = torch.optim.SGD(parameters, lr=0.01, momentum=0.5), []
    for nodes in sizes:
        x = first(torch.randn(nodes, width).to(device)).tanh()
        source, target = torch.randint(nodes, (2, 3 * nodes + 1)).to(device)
        loss = second(torch.zeros_like(x).index_add_(0, target, x[source])).square().mean()
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.item())  # so the optimizer is still pending when the next step begins
        optimizer.step()
    return torch.tensor(losses), [each.detach() for each in parameters]


def test_a_small_training_step_of_ever_new_sizes_is_not_planned():
    assert_as_eager(lambda device: train_on_graphs(device, range(40, 100)))
    quickmatch.metrics.clear()
    assert_as_eager(lambda device: train_on_graphs(device, range(100, 150)))
    assert count("UncachedCompile") <= 5  # of 50 steps
    assert count("xla::add") >= 4 * 49  # the optimizer's shapes are steady, so it is compiled


def test_sizes_that_come_back_are_compiled():
    sizes = range(40, 90)
    train_on_graphs("xla", [*sizes] * 4, width=13)
    quickmatch.metrics.clear()
    train_on_graphs("xla", sizes, width=13)
    assert count("SmallCallsRunAtOnce") == 0
    assert count("CachedCompile") >= len(sizes) - 2


def test_a_small_call_does_not_break_a_large_graph():
    x, large = torch.randn(400, 11).to("xla"), torch.randn(2_000_000).to("xla")
    quickmatch.metrics.clear()
    for end in range(2, 100):
        ((large * 2).sum() + x[:end].sum()).item()
    assert count("SmallCallsRunAtOnce") == 0
    assert count("CachedCompile") + count("UncachedCompile") == 98


def test_calls_that_run_at_once_write_to_views_and_resize_their_outputs():
    def program(device):
        x, out = torch.randn(300, 5).to(device), torch.empty(0, device=device)
        results = []
        for end in range(2, 150):
            before = x[1].clone()
            x[:end].mul_(0.5).add_(x[150 : 150 + end])
            torch.cumsum(x[:end], 0, out=out.resize_(0))
            results += [before.cpu(), out.cpu().clone()]
        return x, results

    quickmatch.metrics.clear()
    assert_as_eager(program)
    assert count("SmallCallsRunAtOnce") > 2 * 148  # more than two of the three calls could give


def test_a_list_that_keeps_growing_is_stacked_at_once():
    def program(device):
        x, losses, means = torch.randn(19).to(device), [], []
        for step in range(100):
            losses.append((x * step).sum())
            means.append(torch.stack(losses).mean().cpu())
        return means

    quickmatch.metrics.clear()
    assert_as_eager(program)
    assert count("UncachedCompile") < 50
