"""An exported model, and its directory on disk. docs/pjrt.md describes the format."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from quickmatch._export import directory
from quickmatch._export.directory import MANIFEST, MODULE, WEIGHTS, path_of
from quickmatch._export.entry import Entry


@dataclasses.dataclass(frozen=True)
class Exported:
    stablehlo: str = dataclasses.field(repr=False)
    arguments: tuple[Entry, ...]
    results: tuple[Entry, ...]
    # CPU tensors. Weights that were placeholders, or on `meta`, are left out.
    weights: dict[str, Tensor] = dataclasses.field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        from safetensors.torch import save_file

        def fill(folder: Path) -> None:
            save_file(_unshared(self.weights), folder / WEIGHTS)
            (folder / MODULE).write_text(self.stablehlo)
            (folder / WEIGHTS).chmod((folder / MODULE).stat().st_mode)

        entries = {
            "arguments": [dataclasses.asdict(entry) for entry in self.arguments],
            "results": [dataclasses.asdict(entry) for entry in self.results],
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
            stablehlo = (file := path_of(Path(path), MODULE)).read_text()
            weights = load_file(file := path_of(Path(path), WEIGHTS))
        except (KeyError, TypeError, UnicodeError, SafetensorError) as error:
            raise ValueError(f"{file} is damaged: {error}") from error
        return cls(stablehlo, arguments, results, weights)

    def to_jax(self, weights: Mapping[str, Tensor] | None = None) -> Callable[..., tuple[Any, ...]]:
        """A JAX function from the inputs, in order, to a tuple of the results.

        `weights`, such as a state dict, supplies or replaces weights by name.
        """
        from quickmatch._export.jax_function import jax_function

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
        return jax_function(self.stablehlo, self.arguments, self.results, known)


def _unshared(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors takes only contiguous tensors, and no two on one storage."""
    seen: set[int] = set()
    result = {}
    for name, tensor in weights.items():
        address = tensor.untyped_storage().data_ptr()
        result[name] = (tensor.clone() if address in seen else tensor).contiguous()
        seen.add(address)
    return result
