"""Runs one program on the CPU and on the device, and decides whether the answers agree."""

import enum
import math
from collections.abc import Callable

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import quickmatch

# The defaults of torch.testing.assert_close, as (rtol, atol).
TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
}
# A result outside those still passes if it is about as close to float64's answer as eager's is.
ERROR_RATIO = 3


class Compared(enum.Enum):
    """What a check that passed has compared with eager."""

    NOTHING = enum.auto()  # eager refuses a valid sample, or accepts an error input
    EXCEPTION = enum.auto()
    METADATA = enum.auto()  # shapes and types: the values are random or uninitialized
    VALUES = enum.auto()


class Place:
    """Copies arguments to a device, keeping their strides, offsets and shared storages."""

    def __init__(self, device, widen=False):
        self.device, self.widen = device, widen
        self.storages = {}

    def __call__(self, tree):
        return tree_map(self.leaf, tree, is_leaf=lambda item: isinstance(item, torch.Size))

    def dtype(self, dtype):
        return torch.float64 if self.widen and dtype in TOLERANCES else dtype

    def leaf(self, item):
        if isinstance(item, torch.Tensor):
            return self.tensor(item)
        if isinstance(item, torch.dtype):
            return self.dtype(item)
        if isinstance(item, (str, torch.device)) and str(item) == "cpu":
            return self.device
        return item

    def tensor(self, tensor):
        if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
            copy = tensor.detach().to(self.device, self.dtype(tensor.dtype), copy=True)
        else:
            key = tensor.untyped_storage()._cdata, tensor.dtype
            if key not in self.storages:
                whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
                moved = whole.to(self.device, self.dtype(tensor.dtype), copy=True)
                self.storages[key] = whole, moved
            _, moved = self.storages[key]
            copy = moved.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()
        return copy.requires_grad_(tensor.requires_grad)


class RandomnessDetector(TorchDispatchMode):
    found = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        before = torch.get_rng_state()
        result = func(*args, **(kwargs or {}))
        self.found |= not torch.equal(before, torch.get_rng_state())
        return result


def is_random(program):
    with RandomnessDetector() as detector:
        program(Place("cpu"))
    return detector.found


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def with_gradients(outputs, inputs, place, dtype):
    """The outputs, and the inputs' gradients for cotangents that are the same everywhere."""
    ends = [output for output in tensors_in(outputs) if output.requires_grad]
    starts = [tensor for tensor in tensors_in(inputs) if tensor.requires_grad]
    if not ends or not starts:
        return outputs
    cotangents = [
        torch.arange(1, end.numel() + 1).sin().view(end.shape).to(dtype).to(place.device, end.dtype)
        for end in ends
    ]
    return outputs, torch.autograd.grad(ends, starts, cotangents, allow_unused=True)


def describe(leaf):
    if not isinstance(leaf, torch.Tensor):
        return type(leaf)
    return leaf.dtype, tuple(leaf.shape), leaf.requires_grad


def significant_strides(tensor):
    if tensor.numel() == 0 or tensor.layout != torch.strided:
        return []
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def is_as_accurate(actual, eager, exact, elementwise):
    if not isinstance(exact, torch.Tensor) or actual.dtype not in TOLERANCES:
        return False
    rounded = exact.to(actual.dtype)
    settled = actual.isclose(eager, 0, 0, True) | actual.isclose(rounded, 0, 0, True)
    if settled.all():
        return True
    rtol, atol = TOLERANCES[actual.dtype]

    def largest(tensor):
        sizes = tensor.nan_to_num(0, 0, 0).abs()
        return sizes if elementwise else sizes.max()

    allowed = ERROR_RATIO * largest(eager - exact) + rtol * largest(exact) + atol
    return bool((settled | ((actual - exact).abs() <= allowed)).all())


def raised_by(program, device):
    try:
        program(Place(device))
        quickmatch.sync()
    except Exception as exception:
        return exception
    return None


def results_in_float64(program, count):
    try:
        return tree_leaves(program(Place("cpu", widen=True)))
    except Exception:
        return [None] * count


def assert_agrees(program, *, values=True, strides=False, elementwise=False):
    """Checks `program(place)`, and says what was compared. If eager raises, so must the device."""
    try:
        expected = tree_leaves(program(Place("cpu")))
    except Exception as refusal:
        actual = raised_by(program, "xla")
        assert type(actual) is type(refusal), f"{actual!r}, not {refusal!r}"
        return Compared.NOTHING
    results = tree_leaves(program(Place("xla")))
    quickmatch.sync()
    assert len(results) == len(expected), f"{len(results)} results, not {len(expected)}"

    exact = None
    for index, (result, eager) in enumerate(zip(results, expected, strict=True)):
        actual = result.cpu() if isinstance(result, torch.Tensor) else result
        assert describe(actual) == describe(eager), f"{describe(actual)}, not {describe(eager)}"
        if strides and isinstance(result, torch.Tensor):
            assert significant_strides(result) == significant_strides(eager), (
                f"result {index} has strides {result.stride()}, not {eager.stride()}"
            )
        if not values or eager is None:
            continue
        try:
            torch.testing.assert_close(actual, eager, equal_nan=True)
        except AssertionError as difference:
            if exact is None and is_random(program):
                values = False  # the device has its own random stream
                continue
            exact = exact or results_in_float64(program, len(results))
            if not is_as_accurate(actual, eager, exact[index], elementwise):
                raise AssertionError(f"result {index}: {difference}") from None
    return Compared.VALUES if values else Compared.METADATA


def assert_same_distribution(draw: Callable[[Place], object]) -> Compared:
    """The two-sample Kolmogorov-Smirnov test, for each tensor of independent draws."""
    for actual, eager in zip(*(tensors_in(draw(Place(on))) for on in ("xla", "cpu")), strict=True):
        assert describe(actual) == describe(eager), f"{describe(actual)}, not {describe(eager)}"
        # Rounding merges the values of a discrete distribution that differ in their last bits.
        first, second = (x.cpu().double().round(decimals=3).sort().values for x in (actual, eager))
        points = torch.cat([first, second])
        ranks = [torch.searchsorted(x, points, right=True) for x in (first, second)]
        distance = (ranks[0] - ranks[1]).abs().max().item() / len(first)
        # Two samples of one distribution exceed this about once in 100,000 tries.
        assert distance < 2.5 * math.sqrt(2 / len(first)), f"the distributions differ by {distance}"
    return Compared.VALUES
