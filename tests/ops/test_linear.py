"""`linear` has an autograd node of our own, which must do all that PyTorch's chain of them does."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from support import assert_as_eager


def operands(device, shape=(2, 3, 4), wanted=(True, True, True)):
    tensors = [torch.randn(each).to(device) for each in (shape, (5, 4), (5,))]
    return [tensor.requires_grad_(wants) for tensor, wants in zip(tensors, wanted, strict=True)]


@pytest.mark.parametrize("shape", [(3, 4), (2, 3, 4), (2, 0, 3, 4)])
def test_any_of_the_gradients_and_theirs_in_turn(shape):
    def program(device):
        results = []
        for wanted in itertools.product([False, True], repeat=3):
            tensors = operands(device, shape, wanted)
            if inputs := [each for each in tensors if each.requires_grad]:
                loss = F.linear(*tensors).pow(3).sum() + F.linear(*tensors[:2]).sum()
                first = torch.autograd.grad(loss, inputs, create_graph=True)
                second = torch.autograd.grad(sum(each.square().sum() for each in first), inputs)
                results += [
                    each.detach() / each.detach().abs().sum().add(1) for each in (*first, *second)
                ]
        return results

    assert_as_eager(program)


@pytest.mark.parametrize("frozen", [0, 1])
def test_only_what_a_gradient_needs_is_saved(frozen):
    def program(device):
        tensors = operands(device, wanted=(frozen != 0, frozen != 1, True))
        result = F.linear(*tensors)
        tensors[1 - frozen].detach().zero_()
        result.relu_().sum().backward(retain_graph=True)
        tensors[frozen].zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()
        return tensors[1 - frozen].grad

    assert_as_eager(program)


def test_a_mode_sees_the_products_even_if_it_starts_after_a_checkpoint():
    def program(device):
        tensors = operands(device)
        result = checkpoint(lambda *each: F.linear(*each).sin(), *tensors, use_reentrant=False)
        with FlopCounterMode(display=False) as counter:
            result.sum().backward()
        return [torch.tensor(counter.get_total_flops()), *(each.grad for each in tensors)]

    assert_as_eager(program)


def test_forward_and_batched_gradients():
    def program(device):
        tensors = tuple(operands(device))
        jacobian = torch.autograd.functional.jacobian
        by_rows = torch.func.vmap(lambda scale: F.linear(*tensors) * scale)(tensors[2])
        return [
            *jacobian(F.linear, tensors, vectorize=True),
            *jacobian(F.linear, tensors, vectorize=True, strategy="forward-mode"),
            *torch.autograd.grad(by_rows.sum(), tensors),
        ]

    assert_as_eager(program)


@pytest.mark.slow
def test_compiled_autograd():
    def program(device):
        tensors = operands(device)
        loss = F.linear(*tensors).square().sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="quickmatch")):
            loss.backward()
        return [each.grad for each in tensors]

    assert_as_eager(program)
