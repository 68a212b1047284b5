"""quickmatch.ops.linear_sum_assignment, against SciPy."""

import math

import pytest
import scipy.optimize
import torch

import quickmatch
from examples import matching_loss
from quickmatch.ops import linear_sum_assignment
from support import count, graphs_run

DEVICES = ["cpu", "xla"]


def random_costs(generator, matrices):
    """A batch of one shape. Half the batches are full of ties, and half have forbidden pairs."""
    rows, columns, has_ties, has_gaps = (
        torch.randint(limit, (), generator=generator).item() for limit in (30, 30, 2, 2)
    )
    costs = torch.randn(matrices, rows + 1, columns + 1, generator=generator, dtype=torch.float64)
    gaps = torch.rand(costs.shape, generator=generator) < has_gaps * torch.rand(
        matrices, 1, 1, generator=generator
    )
    return (costs.round() if has_ties else costs).masked_fill(gaps, math.inf)


def least_cost(matrix, maximize):
    try:
        return matrix[scipy.optimize.linear_sum_assignment(matrix, maximize)].sum().item()
    except ValueError:
        return None


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batches", [12, pytest.param(250, marks=pytest.mark.slow)])
def test_the_cost_is_scipys(device, batches):
    generator = torch.Generator().manual_seed(batches)
    for index in range(batches):
        maximize = index % 2 == 1
        costs = random_costs(generator, 50) * (-1 if maximize else 1)
        expected = [least_cost(matrix, maximize) for matrix in costs]
        is_feasible = torch.tensor([cost is not None for cost in expected])
        for matrix in costs[~is_feasible]:
            with pytest.raises(ValueError, match="infeasible"):
                linear_sum_assignment(matrix.to(device), maximize)[0].cpu()

        costs, expected = costs[is_feasible], [cost for cost in expected if cost is not None]
        rows, columns = (x.cpu() for x in linear_sum_assignment(costs.to(device), maximize))
        assert rows.shape == columns.shape == (len(costs), min(costs.shape[1:]))
        assert (rows.diff() > 0).all()
        assert (columns.sort().values.diff() > 0).all()
        totals = costs[torch.arange(len(costs))[:, None], rows, columns].sum(1)
        assert totals.tolist() == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8])
def test_any_real_type_and_strides(device, dtype):
    cost = torch.tensor([[4, 2, 9], [1, 0, 7], [5, 5, 6], [8, 8, 1]], dtype=dtype, device=device)
    assert [x.tolist() for x in linear_sum_assignment(cost)] == [[0, 1, 3], [1, 0, 2]]
    assert [x.tolist() for x in linear_sum_assignment(cost.T, True)] == [[0, 1, 2], [3, 2, 0]]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 2, 2), (2, 0, 5)])
def test_empty_matrices_have_no_pairs(device, shape):
    for indices in linear_sum_assignment(torch.zeros(shape, device=device)):
        assert indices.cpu().shape == (*shape[:-2], min(shape[-2:]))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_an_invalid_entry_raises_and_spares_the_weights(device, bad):
    cost, weight = torch.rand(3, 4, 4), torch.ones(4, device=device)
    cost[2, 1, 1] = bad
    with pytest.raises(ValueError, match="cost matrix 2 has an invalid entry"):
        weight += linear_sum_assignment(cost.to(device))[1].sum(0)
        quickmatch.sync()
    assert weight.tolist() == [1] * 4


@pytest.mark.parametrize("device", DEVICES)
def test_a_vector_is_refused_at_the_call(device):
    with pytest.raises(ValueError, match=r"expected a matrix.*\[3\]"):
        linear_sum_assignment(torch.zeros(3, device=device))


def test_the_matching_loss_trains_as_eager_in_one_graph_a_step():
    expected = matching_loss.train(8, "cpu")
    graphs, compiled = graphs_run(), count("UncachedCompile")
    with quickmatch.mode("strict"):
        assert matching_loss.train(8, "xla") == pytest.approx(expected, rel=1e-3)
    assert graphs_run() - graphs == 8
    assert count("UncachedCompile") - compiled <= 2
    assert expected[-1] < expected[0]
