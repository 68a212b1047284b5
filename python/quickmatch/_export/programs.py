"""Exports what `torch.export` has captured, with its dynamic dimensions.

Graphs here have fixed shapes. So a program with dynamic ones is traced at several sizes, and the
engine finds the one StableHLO module of which all those graphs are instances.
"""

import copy
import dataclasses
import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from quickmatch import _C
from quickmatch._export.entry import Entry
from quickmatch._export.exported import Exported
from quickmatch._export.tracing import state_of, trace, trace_function

MAX_SIZE = 1 << 15  # of a dimension for which the program gives no limit
MIN_ROUNDED_SIZE = 8  # if the program rounds sizes, which from smaller ones may come to 0 or 1
RANDOM_SAMPLES = 6

Ranges = dict[Any, tuple[int, int]]


def on_device(program: ExportedProgram) -> torch.nn.Module:
    """A copy of the program's module, with every `device=` argument rewritten to xla."""

    def moved(value: Any) -> Any:
        return torch.device("xla", 0) if isinstance(value, torch.device) else value

    shared = program.module()  # it shares its tensors and subgraphs with the program
    module = copy.deepcopy(shared, {id(tensor): tensor for _, tensor in state_of(shared)})
    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            for node in part.graph.nodes:
                node.args, node.kwargs = pytree.tree_map(moved, (node.args, node.kwargs))
            part.recompile()
    return module


def _symbolic_sizes(values: Any) -> Iterator[Any]:
    for value in pytree.tree_leaves(values):
        for size in value.shape if isinstance(value, Tensor) else [value]:
            if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
                yield size.node.expr


def _samples(ranges: Ranges, is_polynomial: bool) -> list[dict[Any, int]]:
    """Sizes to trace at. Primes match no other size by chance, but would hide a rounding."""
    import sympy

    def candidates(low: int, high: int) -> list[int]:
        primes = list(sympy.primerange(max(low, 5), high + 1)) if is_polynomial else []
        return primes if len(primes) > 2 else list(range(max(low, 2), high + 1))

    generator = random.Random(0)
    sizes = {symbol: candidates(*limits) for symbol, limits in ranges.items()}

    def draw() -> dict[Any, int]:
        sample: dict[Any, int] = {}
        for symbol, each in sizes.items():
            unused = [size for size in each[:48] if size not in sample.values()]
            sample[symbol] = generator.choice(unused or each)
        return sample

    ends = [{**draw(), symbol: each[end]} for symbol, each in sizes.items() for end in (0, -1)]
    return [draw() for _ in range(RANDOM_SAMPLES)] + ends


def _dynamic(module: torch.nn.Module, program: ExportedProgram, fakes: list[Any]) -> Exported:
    sizes = _symbolic_sizes([node.meta.get("val") for node in program.graph.nodes])
    is_polynomial = all(size.is_polynomial() for size in sizes)
    ranges: Ranges = {}
    for size in _symbolic_sizes(fakes):
        if not size.is_symbol or any(isinstance(each, torch.SymInt) for each in fakes):
            raise NotImplementedError(
                "cannot export a dynamic integer, or a dimension that is derived from another"
            )
        limits = program.range_constraints[size]
        high = (
            int(limits.upper) if limits.upper.is_Integer else max(MAX_SIZE, 2 * int(limits.lower))
        )
        low = 1 if limits.lower <= 2 else int(limits.lower)  # torch.export counts 1 as 2
        ranges[size] = (low if is_polynomial else min(max(low, MIN_ROUNDED_SIZE), high), high)
    examples, structure = pytree.tree_flatten(program.example_inputs)

    def shape_of(fake: Tensor, values: dict[Any, Any]) -> tuple[Any, ...]:
        exprs = (n.node.expr if isinstance(n, torch.SymInt) else n for n in fake.shape)
        return tuple(values[each] if each in values else int(each) for each in exprs)

    def trace_at(sample: dict[Any, int]) -> tuple[_C.Function, Exported]:
        inputs = [
            torch.empty(shape_of(fake, sample), dtype=x.dtype, device="meta")
            if isinstance(x, Tensor)
            else x
            for x, fake in zip(examples, fakes, strict=True)
        ]
        args, kwargs = structure.unflatten(inputs)
        return trace_function(module, args, kwargs, is_sample=True)

    samples = _samples(ranges, is_polynomial)
    function, first = trace_at(samples[0])
    functions, results = [function], list(first.results)
    for sample in samples[1:]:
        function, other = trace_at(sample)
        functions.append(function)
        results = [_merged(a, b) for a, b in zip(results, other.results, strict=True)]
        for name, value in first.weights.items():
            if name.startswith("constant:") and not torch.equal(
                value, other.weights.get(name, value[None])
            ):
                raise NotImplementedError("cannot export a constant that depends on a dynamic size")
    try:
        text = _C.dynamic_stablehlo(functions)
    except RuntimeError as error:
        raise NotImplementedError(f"cannot export with dynamic dimensions: {error}") from None

    names = {symbol: f"d{index}" for index, symbol in enumerate(ranges)}
    shapes = (shape_of(fake, names) for fake in fakes if isinstance(fake, Tensor))
    arguments = (
        dataclasses.replace(each, shape=next(shapes)) if each.role == "input" else each
        for each in first.arguments
    )
    dimensions = {names[symbol]: limits for symbol, limits in ranges.items()}
    return Exported(text, tuple(arguments), tuple(results), first.weights, dimensions)


def _merged(first: Entry, second: Entry) -> Entry:
    pairs = zip(first.shape, second.shape, strict=True)
    return dataclasses.replace(first, shape=tuple(a if a == b else None for a, b in pairs))


def trace_program(program: ExportedProgram, examples: Any = None) -> Exported:
    """`examples` are arguments and keyword arguments, at whose shapes the program is then fixed."""
    is_input = [spec.kind.name == "USER_INPUT" for spec in program.graph_signature.input_specs]
    nodes = zip(program.graph.find_nodes(op="placeholder"), is_input, strict=True)
    fakes = [node.meta.get("val") for node, is_chosen in nodes if is_chosen]
    if examples is None and any(True for _ in _symbolic_sizes(fakes)):
        return _dynamic(on_device(program), program, fakes)
    return trace(on_device(program), *examples or program.example_inputs)
