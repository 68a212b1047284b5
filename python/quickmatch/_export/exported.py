"""An exported model, and its directory on disk. docs/pjrt.md describes the format."""

import dataclasses
import json
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from quickmatch._export.entry import Entry

FORMAT = "quickmatch-export"
VERSION = 1
MANIFEST, MODULE, WEIGHTS = "manifest.json", "module.mlir", "weights.safetensors"


@dataclasses.dataclass(frozen=True)
class Exported:
    stablehlo: str = dataclasses.field(repr=False)
    arguments: tuple[Entry, ...]
    results: tuple[Entry, ...]
    # CPU tensors. Weights that were placeholders, or on `meta`, are left out.
    weights: dict[str, Tensor] = dataclasses.field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        from safetensors.torch import save_file

        directory = Path(path)
        directory.mkdir(parents=True, exist_ok=True)
        manifest = {
            "format": FORMAT,
            "version": VERSION,
            "arguments": [dataclasses.asdict(entry) for entry in self.arguments],
            "results": [dataclasses.asdict(entry) for entry in self.results],
        }
        # An earlier export stays in place until the new one has been written in full.
        with tempfile.TemporaryDirectory(dir=directory) as scratch:
            save_file(_unshared(self.weights), Path(scratch, WEIGHTS))
            Path(scratch, MODULE).write_text(self.stablehlo)
            Path(scratch, MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
            Path(scratch, WEIGHTS).chmod(Path(scratch, MODULE).stat().st_mode)
            for name in (WEIGHTS, MODULE, MANIFEST):
                os.replace(Path(scratch, name), directory / name)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        from safetensors.torch import load_file

        directory = Path(path)
        try:
            manifest = json.loads((directory / MANIFEST).read_text())
            if manifest["format"] != FORMAT:
                raise KeyError("format")
            if manifest["version"] > VERSION:
                raise ValueError(
                    f"{directory} has version {manifest['version']} of the export format, but this "
                    f"Quickmatch reads only up to version {VERSION}: install a newer one"
                )
            arguments, results = (
                tuple(Entry(**{**entry, "shape": tuple(entry["shape"])}) for entry in manifest[key])
                for key in ("arguments", "results")
            )
        except (json.JSONDecodeError, KeyError, TypeError) as error:
            raise ValueError(f"{directory / MANIFEST} is not the manifest of an export") from error
        stablehlo = (directory / MODULE).read_text()
        return cls(stablehlo, arguments, results, load_file(directory / WEIGHTS))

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
