"""Seeded random programs of views, writes, gradients and flushes agree with eager.

A program runs on both devices in lockstep, twice, with other scalars the second time. Its values
are small multiples of a quarter, so nearly all arithmetic is exact and any slip shows.
"""

import random

import pytest
import torch

import quickmatch

SHAPES = [(4, 4), (4, 4), (4, 4), (2, 2, 4), (4,), (), (0, 4)]
DTYPES = [torch.float32] * 8 + [torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool]

VIEWS = [
    lambda x: x.transpose(0, -1),
    lambda x: x[1],
    lambda x: x[..., 2],
    lambda x: x[1:],
    lambda x: x[:-1],
    lambda x: x[..., ::2],
    lambda x: x[..., 1::2],
    lambda x: x.view(-1),
    lambda x: x.view(2, -1),
    lambda x: x.diagonal(),
    lambda x: x.expand(4, *x.shape),
    lambda x: x.unfold(0, 2, 1),
    lambda x: x.chunk(2)[-1],
    lambda x: x.as_strided((2, 2), (1, 2)),
    lambda x: x.detach(),
    lambda x: x.view(torch.int32) if x.dtype == torch.int64 else x.unsqueeze(0),
]
FUNCTIONS = [
    lambda x, y, number: x + y,
    lambda x, y, number: x * y,
    lambda x, y, number: x * number,
    lambda x, y, number: torch.where(x > number, x, y),
    lambda x, y, number: x.sum(0),
    lambda x, y, number: x.clone(),
    lambda x, y, number: x.to(y.dtype) if y.dtype != torch.uint8 else x.flip(0),
    lambda x, y, number: torch.cat([x, y]),
    lambda x, y, number: x.sort(stable=True).values,
    lambda x, y, number: x.cummax(-1).values,  # a fallback
]
WRITES = [
    lambda x, y, number: x.add_(y),
    lambda x, y, number: x.add_(y, alpha=number),
    lambda x, y, number: x.mul_(number),
    lambda x, y, number: x.fill_(abs(number)),
    lambda x, y, number: x.copy_(y) if x.dtype != torch.uint8 else x.zero_(),
    lambda x, y, number: torch.maximum(y, y * number, out=x) if x.shape == y.shape else x.neg_(),
    lambda x, y, number: x.copysign_(y.abs()),
    lambda x, y, number: x.transpose_(0, -1),
]


def positions(tensor):
    """Where in its storage each element lies."""
    every = torch.arange(tensor.untyped_storage().nbytes())
    return every.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).flatten()


def significant_strides(tensor):
    moving = [
        stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1
    ]
    return moving if tensor.numel() else []


def eager_is_undefined(target, source):
    """Eager neither detects nor defines a write that overlaps its source, unless both are dense."""
    if target.untyped_storage().data_ptr() != source.untyped_storage().data_ptr():
        return False
    if target.dtype != source.dtype:
        return True
    dense = torch.ops.aten.is_non_overlapping_and_dense
    if (dense(target) and dense(source)) or target.is_set_to(source):
        return False
    return bool(set(positions(target).tolist()) & set(positions(source).tolist()))


class RandomScript:
    def __init__(self, seed, run):
        self.random, self.scalars = random.Random(seed), random.Random(f"{seed} {run}")
        self.data = torch.Generator().manual_seed(seed * 2 + run)
        self.with_gradients = self.random.random() < 0.3
        self.leaves, self.pairs = [], []

    def run(self):
        self.create()
        actions = [self.create, self.view, self.compute, self.write, self.drop, self.flush]
        for action in self.random.choices(
            actions, (1, 5, 3, 5, 1, 1), k=self.random.randint(3, 12)
        ):
            action()
        if self.with_gradients:
            self.differentiate()
        for pair in self.pairs:
            self.compare(*pair)

    def on_both(self, function, *pairs):
        """The two results, or None if eager raises, as the device then must."""
        try:
            expected = function(*(pair[0] for pair in pairs))
        except (RuntimeError, IndexError, TypeError) as error:
            with pytest.raises(type(error)):
                function(*(pair[1] for pair in pairs))
            return None
        actual = function(*(pair[1] for pair in pairs))
        if isinstance(expected, torch.Tensor):
            assert significant_strides(actual) == significant_strides(expected)
        return expected, actual

    def pick(self):
        return self.random.choice(self.pairs[-4:])

    def number(self):
        return self.scalars.choice(
            (-2, -1, 1, 2, 3) if self.random.random() < 0.5 else (0.5, 1.0, -2.0)
        )

    def keep(self, pair):
        if pair and pair[0].numel() <= 64:
            self.pairs.append(pair)

    def create(self):
        host = torch.randint(0, 5, self.random.choice(SHAPES), generator=self.data)
        host = host.to(torch.float32 if self.with_gradients else self.random.choice(DTYPES))
        pair = (host, host.to("xla"))
        if self.with_gradients:
            self.leaves.append([each.requires_grad_() for each in pair])
            pair = self.on_both(torch.clone, pair)
        self.keep(pair)

    def view(self):
        self.keep(self.on_both(self.random.choice(VIEWS), self.pick()))

    def compute(self):
        function, number = self.random.choice(FUNCTIONS), self.number()
        self.keep(self.on_both(lambda x, y: function(x, y, number), self.pick(), self.pick()))

    def write(self):
        function, number = self.random.choice(WRITES), self.number()
        target, source = self.pick(), self.pick()
        if eager_is_undefined(target[0], source[0]):
            source = self.on_both(torch.clone, source)
        self.on_both(lambda x, y: function(x, y, number), target, source)

    def drop(self):
        if len(self.pairs) > 1:
            self.pairs.pop(self.random.randrange(len(self.pairs)))

    def flush(self):
        if self.random.random() < 0.5:
            quickmatch.sync()
        else:
            self.compare(*self.pick())

    def differentiate(self):
        def gradients(output, *leaves):
            weights = torch.arange(float(output.numel())).view(output.shape).to(output.device)
            return torch.autograd.grad(output, leaves, weights, materialize_grads=True)

        for pair in zip(*self.on_both(gradients, self.pick(), *self.leaves) or (), strict=True):
            self.compare(*pair)

    @staticmethod
    def compare(expected, actual):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert actual.requires_grad == expected.requires_grad
        actual, expected = actual.detach().cpu(), expected.detach()
        if not torch.equal(actual, expected):
            torch.testing.assert_close(actual, expected, equal_nan=True)


def run_programs(seeds):
    for seed in seeds:
        for run in range(2):
            try:
                RandomScript(seed, run).run()
                quickmatch.sync()
            except BaseException as error:
                error.add_note(f"in random program {seed}, run {run}")
                raise


def test_a_few_hundred_random_programs():
    run_programs(range(300))


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 100_000, 10_000))
def test_a_hundred_thousand_random_programs(first):
    run_programs(range(first, first + 10_000))
