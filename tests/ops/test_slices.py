"""A slice costs what it holds, wherever it lies."""

import random

import pytest
import torch

import quickmatch
from support import assert_as_eager, count, hidden

WRITES = {
    "element": lambda x, i: x.view(-1)[7 * i : 7 * i + 1].fill_(i),
    "row": lambda x, i: x[i].copy_(x[0] + i),
    "column": lambda x, i: x[:, i % 6].mul_(2),
    "block": lambda x, i: x[i : i + 3, 1:4].add_(1),
    "transposed": lambda x, i: x[i : i + 2].transpose(0, 2).copy_(x[:2].transpose(0, 2).sin()),
    "unaligned run": lambda x, i: x.view(-1)[(24 if i < 5 else 5) * i :][:24].neg_(),
    "from another row": lambda x, i: x[i + 1].add_(x[i]),
    "broadcast read": lambda x, i: x[:2].add_(x[i + 2].expand(2, -1, -1)),
    "another dtype": lambda x, i: (x.add_(1), x.view(torch.int16)[i].bitwise_xor_(3)),
    "as bools": lambda x, i: (x.mul_(2), x.view(torch.bool)[i, :, ::4].fill_(True)),
    "as complex": lambda x, i: x.view(torch.complex64)[i].mul_(1j),
    "fallback": lambda x, i: x[i, ::2].erfinv_(),
}


@pytest.mark.parametrize("name", WRITES)
def test_writes_at_changing_offsets_stop_compiling(name):
    def program(device):
        x = torch.rand(20, 6, 4).to(device)
        quickmatch.metrics.clear()
        for step in range(1, 17):
            WRITES[name](x, step)
            quickmatch.sync()
        return x

    assert_as_eager(program)
    assert count("UncachedCompile") <= 3


def test_random_slices_of_one_tensor():
    def program(device):
        pick = random.Random(0).randrange
        x, sums = torch.randn(12, 10).to(device), []
        for _ in range(200):
            rows, columns = 1 + pick(2), 5 * (1 + pick(2))

            def part(rows=rows, columns=columns):
                return x.narrow(0, pick(13 - rows), rows).narrow(1, pick(11 - columns), columns)

            part().copy_(part().cos())
            sums.append(part().sum())
            quickmatch.sync()
        return x, sums

    assert_as_eager(program)


def test_a_moving_write_before_a_failure_stands_and_one_after_it_does_not():
    log, table = torch.zeros(50, 4, device="xla"), torch.ones(3, device="xla")
    for step in range(1, 6):
        log[step] = 1.0
        picked = table[hidden(torch.tensor([step // 5 * 9], device="xla"))]
        log[step + 20] = 2.0
        if step < 5:
            quickmatch.sync()
    with pytest.raises(IndexError):
        picked.cpu()
    assert log[:, 0].cpu().nonzero().flatten().tolist() == [1, 2, 3, 4, 5, 21, 22, 23, 24]


@pytest.mark.parametrize("order", [range(40), [3, 3, 5, 3, 9, 9, 5]], ids=["apart", "repeated"])
@pytest.mark.parametrize("dense_first", [False, True])
def test_gradients_of_many_slices_keep_even_the_signs_of_zeros(order, dense_first):
    def program(device):
        x = torch.randn(4, 40, 32).to(device).requires_grad_()
        slopes = (torch.randint(-1, 2, (41, 4, 32)) * -0.0 + torch.eye(4, 32) * -1).to(device)
        loss = sum((x[:, index] * slopes[index]).sum() for index in order)
        (grad,) = torch.autograd.grad(loss + (x * -0.0).sum() if dense_first else loss, x)
        return grad, grad.signbit()

    assert_as_eager(program)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.uint8, torch.bool]
)
@pytest.mark.parametrize("length", [31, 64, 1000])
def test_reversed_and_interleaved_rows(dtype, length):
    def program(device):
        x = torch.randint(2 if dtype == torch.bool else 100, (3, 12 * length)).to(device, dtype)
        steps = [x[:, step - 1 :: step] + x[:, ::step] for step in (2, 3, 4)]
        return *steps, x[:, :length].flip(1), x.flip(0, 1).sum(1), x[:, 1::2].sum(0)

    assert_as_eager(program, rtol=0, atol=0)
