"""`nn.LSTM` is recorded by a kernel of our own, with one call for each cell."""

import pytest
import torch
from torch import nn

import quickmatch
from support import assert_as_eager, count

OPTIONS = [
    {},
    {"num_layers": 2, "bidirectional": True, "batch_first": True},
    {"num_layers": 2, "bias": False, "dropout": 1.0},
    {"proj_size": 3},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("mode", ["strict", "check"])
def test_results_and_gradients(options, mode):
    def program(device):
        lstm = nn.LSTM(5, 6, **options).to(device)
        x = torch.randn(4, 3, 5).to(device).requires_grad_()
        first, state = lstm(x)
        second, (hidden, cell) = lstm(x, state)
        (first.square().sum() + cell.sum()).backward()
        strides = torch.tensor(second.stride())
        return [strides, second, hidden, cell, x.grad, *(each.grad for each in lstm.parameters())]

    with quickmatch.mode(mode):
        assert_as_eager(program)


def test_second_derivatives():
    def program(device):
        lstm = nn.LSTM(3, 4).double().to(device)
        x = torch.randn(3, 2, 3).double().to(device).requires_grad_()
        (slope,) = torch.autograd.grad(lstm(x)[0].sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [*lstm.parameters()])

    assert_as_eager(program)


def test_a_time_step_is_one_product_and_one_cell():
    lstm, x = nn.LSTM(3, 4).to("xla"), torch.ones(7, 2, 3, device="xla")
    quickmatch.metrics.clear()
    with torch.inference_mode():
        lstm(x)
    assert count("xla::_thnn_fused_lstm_cell") == 7
    assert count("xla::mm") + count("xla::addmm") == 7 + 1  # all the inputs are projected at once


def test_transforms_take_pytorchs_own_way():
    def program(device):
        lstm, x = nn.LSTM(3, 4).double().to(device), torch.randn(3, 2, 3).double().to(device)
        return torch.func.jvp(lambda x: lstm(x)[0], (x,), (x,))

    assert_as_eager(program)
