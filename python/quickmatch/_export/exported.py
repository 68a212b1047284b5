"""An exported model, and its directory on disk. docs/pjrt.md describes the format."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from quickmatch._export import directory, mlir
from quickmatch._export.directory import MANIFEST, MODULE, WEIGHTS, path_of
from quickmatch._export.entry import Entry

MAX_SHAPES = 256  # for which a JAX function keeps its compiled code


@dataclasses.dataclass(frozen=True)
class Exported:
    stablehlo: str = dataclasses.field(repr=False)
    arguments: tuple[Entry, ...]
    results: tuple[Entry, ...]
    # CPU tensors. Weights that were placeholders, or on `meta`, are left out.
    weights: dict[str, Tensor] = dataclasses.field(repr=False)
    # The least and the greatest size of each dynamic dimension.
    dimensions: dict[str, tuple[int, int]] = dataclasses.field(default_factory=dict)

    @property
    def bytecode(self) -> bytes:
        """The module as a portable artifact of StableHLO. This needs jaxlib."""
        return mlir.bytecode(self.stablehlo)

    def at_shapes(self, *shapes: Sequence[int]) -> Self:
        """The same model with fixed shapes, for inputs of these. This needs jaxlib."""
        sizes: dict[Any, int] = {}
        inputs = [entry for entry in self.arguments if entry.role == "input"]
        for entry, shape in zip(inputs, shapes, strict=True):
            for name, size in zip(entry.shape, shape, strict=False):
                if name in self.dimensions:
                    sizes.setdefault(name, size)
            if tuple(shape) != (wanted := tuple(sizes.get(each, each) for each in entry.shape)):
                raise ValueError(f"{entry.name} must be {list(wanted)}, but is {list(shape)}")
        for name, (low, high) in self.dimensions.items():
            if not low <= sizes[name] <= high:
                raise ValueError(f"the dimension {name} is {sizes[name]}, not from {low} to {high}")
        arguments = tuple(
            dataclasses.replace(entry, shape=tuple(sizes.get(each, each) for each in entry.shape))
            for entry in self.arguments
        )
        text, found = mlir.refine(self.stablehlo, [entry.shape for entry in arguments])
        results = (
            dataclasses.replace(a, shape=b) for a, b in zip(self.results, found, strict=True)
        )
        return type(self)(text, arguments, tuple(results), self.weights)

    def save(self, path: str | os.PathLike[str]) -> None:
        from safetensors.torch import save_file

        def fill(folder: Path) -> None:
            save_file(_unshared(self.weights), folder / WEIGHTS)
            (folder / MODULE).write_text(self.stablehlo)
            (folder / WEIGHTS).chmod((folder / MODULE).stat().st_mode)

        entries = {
            "arguments": [dataclasses.asdict(entry) for entry in self.arguments],
            "results": [dataclasses.asdict(entry) for entry in self.results],
            "dimensions": self.dimensions,
        }
        directory.write(Path(path), entries, fill)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        manifest, file = directory.read_manifest(Path(path)), path_of(Path(path), MANIFEST)
        try:
            arguments, results = (
                tuple(Entry(**{**entry, "shape": tuple(entry["shape"])}) for entry in manifest[key])
                for key in ("arguments", "results")
            )
            limits = manifest.get("dimensions", {})
            dimensions = {name: (low, high) for name, (low, high) in limits.items()}
            stablehlo = (file := path_of(Path(path), MODULE)).read_text()
            weights = load_file(file := path_of(Path(path), WEIGHTS))
        except (KeyError, TypeError, UnicodeError, SafetensorError) as error:
            raise ValueError(f"{file} is damaged: {error}") from error
        return cls(stablehlo, arguments, results, weights, dimensions)

    def to_jax(self, weights: Mapping[str, Tensor] | None = None) -> Callable[..., tuple[Any, ...]]:
        """A JAX function from the inputs, in order, to a tuple of the results.

        `weights`, such as a state dict, supplies or replaces weights by name. With dynamic
        dimensions, the function is compiled for each set of shapes that it is called with.
        """
        import numpy

        from quickmatch._export.jax_function import as_arrays, jax_function

        known = {**self.weights, **(weights or {})}
        for entry in self.arguments:
            if entry.role != "weight":
                continue
            if entry.name not in known:
                raise ValueError(f"{entry.name} was exported with no value: give it in `weights`")
            if (given := Entry.of(entry.name, "weight", known[entry.name])) != entry:
                raise ValueError(
                    f"{entry.name} must be {entry.dtype}{list(entry.shape)}, "
                    f"but is {given.dtype}{list(given.shape)}"
                )
        arrays = as_arrays(self.arguments, known)
        names = [entry.name for entry in self.arguments if entry.role == "input"]

        @functools.lru_cache(MAX_SHAPES)
        def function_for(*shapes: tuple[int, ...]) -> Callable[..., tuple[Any, ...]]:
            fixed = self.at_shapes(*shapes) if self.dimensions else self
            return jax_function(fixed.stablehlo, fixed.arguments, fixed.results, arrays)

        def function(*inputs: Any) -> tuple[Any, ...]:
            if len(inputs) != len(names):
                raise TypeError(
                    f"the model takes {len(names)} inputs ({', '.join(names)}), not {len(inputs)}"
                )
            return function_for(*map(numpy.shape, inputs))(*inputs)

        return function


def _unshared(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors takes only contiguous tensors, and no two on one storage."""
    seen: set[int] = set()
    result = {}
    for name, tensor in weights.items():
        address = tensor.untyped_storage().data_ptr()
        result[name] = (tensor.clone() if address in seen else tensor).contiguous()
        seen.add(address)
    return result
