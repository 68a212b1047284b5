"""Recurrent layers are recorded by kernels of our own, with one call for many steps."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import quickmatch
from support import assert_as_eager, count

KINDS = [nn.LSTM, nn.GRU, nn.RNN]
OPTIONS = [
    {},
    {"num_layers": 2, "bidirectional": True, "batch_first": True},
    {"num_layers": 2, "bias": False, "dropout": 1.0},
]
LAYERS = [(kind, each) for kind in KINDS for each in OPTIONS]
LAYERS += [(nn.LSTM, {"proj_size": 3}), (nn.RNN, {"nonlinearity": "relu"})]


def gradients(module):
    return [each.grad for each in module.parameters()]


@pytest.mark.parametrize(("kind", "options"), LAYERS, ids=str)
@pytest.mark.parametrize("mode", ["strict", "check"])
def test_results_and_gradients(kind, options, mode):
    def program(device):
        layer = kind(5, 6, **options).to(device)
        x = torch.randn(19, 18, 5).to(device).requires_grad_()
        first, state = layer(x)
        second, state = layer(x, state)
        (first.square().sum() + tree_leaves(state)[-1].sum()).backward()
        strides = torch.tensor(second.stride())
        return [strides, second, *tree_leaves(state), x.grad, *gradients(layer)]

    with quickmatch.mode(mode):
        assert_as_eager(program, atol=1e-4, rtol=1e-5)  # the gradients sum hundreds of terms


@pytest.mark.parametrize(("kind", "options"), LAYERS, ids=str)
def test_packed_sequences(kind, options):
    def program(device):
        layer = kind(5, 6, **options).to(device)
        x = torch.randn(35, 4, 5).to(device).requires_grad_()
        packed = pack_padded_sequence(x, [2, 35, 16, 17], enforce_sorted=False)
        output, state = layer(packed, layer(packed)[1])
        padded, _ = pad_packed_sequence(output)
        (padded.square().sum() + tree_leaves(state)[-1].sin().sum()).backward()
        return [padded, *tree_leaves(state), x.grad, *gradients(layer)]

    assert_as_eager(program)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
@pytest.mark.parametrize("bias", [True, False])
def test_cells_in_a_python_loop(kind, bias):
    def program(device):
        cell, state = kind(5, 6, bias).to(device), None
        for x in torch.randn(3, 4, 5).to(device):
            state = cell(x, state)
        tree_leaves(state)[0].square().sum().backward()
        return [*tree_leaves(state), *gradients(cell)]

    quickmatch.metrics.clear()
    assert_as_eager(program)
    assert count("xla::_thnn_fused_lstm_cell") + count("xla::_thnn_fused_gru_cell") == 3


@pytest.mark.parametrize("kind", KINDS)
def test_second_derivatives(kind):
    def program(device):
        layer = kind(3, 4).double().to(device)
        x = torch.randn(3, 2, 3).double().to(device).requires_grad_()
        (slope,) = torch.autograd.grad(layer(x)[0].sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [*layer.parameters()])

    assert_as_eager(program)


@pytest.mark.parametrize("kind", KINDS)
def test_other_lengths_plan_no_new_recurrence(kind):
    layer = kind(3, 4).to("xla")

    def train(lengths):
        packed = pack_padded_sequence(torch.ones(max(lengths), 3, 3, device="xla"), lengths)
        with quickmatch.explain() as report:
            layer(packed)[0].data.sum().backward()
        compiled = {each.graph for each in report.compilations}
        graphs = [totals.graph for totals in report.graphs if totals.number in compiled]
        return sum("_recurrent_steps" in call.name for graph in graphs for call in graph.calls)

    assert train([48, 20, 3]) > 0
    assert train([80, 41, 40]) == 0


@pytest.mark.parametrize("kind", KINDS)
def test_sixteen_steps_are_one_call(kind):
    layer, x = kind(3, 4).to("xla"), torch.ones(40, 2, 3, device="xla")
    quickmatch.metrics.clear()
    with torch.inference_mode():
        layer(x)
    assert count("xla::quickmatch::_recurrent_steps") == 3
    assert count("xla::mm") + count("xla::addmm") == 1  # all the inputs are projected at once


@pytest.mark.parametrize("kind", KINDS)
def test_bfloat16_is_as_close_to_float64_as_eager_is(kind):
    torch.manual_seed(0)
    layer, x = kind(8, 16).bfloat16(), torch.randn(40, 6, 8).bfloat16()

    def run(device, dtype):
        own = copy.deepcopy(layer).to(device, dtype)
        output = own(x.to(device, dtype))[0]
        output.square().sum().backward()
        assert output.dtype == dtype
        slopes = torch.cat([each.flatten() for each in gradients(own)])
        return [each.detach().cpu().double() for each in (output, slopes)]

    results = run("cpu", torch.float64), run("cpu", torch.bfloat16), run("xla", torch.bfloat16)
    for exact, eager, ours in zip(*results, strict=True):
        assert (ours - exact).norm() <= 1.5 * (eager - exact).norm()


@pytest.mark.parametrize("kind", KINDS)
def test_a_dispatch_mode_sees_every_product(kind):
    layer, x = kind(3, 4, bias=False).to("xla"), torch.ones(7, 2, 3, device="xla")
    with FlopCounterMode(display=False) as flops:
        layer(x)
    assert flops.get_total_flops() == 2 * 7 * 2 * sum(map(torch.numel, layer.parameters()))


@pytest.mark.parametrize("kind", KINDS)
def test_transforms_take_pytorchs_own_way(kind):
    def program(device):
        layer, x = kind(3, 4).double().to(device), torch.randn(3, 2, 3).double().to(device)
        return torch.func.jvp(lambda x: layer(x)[0], (x,), (x,))

    assert_as_eager(program)
