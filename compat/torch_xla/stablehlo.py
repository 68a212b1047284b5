"""StableHLO for the programs that `torch.export` makes."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from quickmatch import _export
from quickmatch._export.tracing import state_of
from torch_xla import _unsupported

__getattr__ = _unsupported.missing_names(__name__)

Path = str | os.PathLike[str]


@dataclasses.dataclass
class StableHLOExportOptions:
    """The module is always saved as text, and its weights are always its arguments."""

    include_human_readable_text: bool = True
    override_tracing_arguments: tuple[Any, ...] | None = None
    override_tracing_kwargs: Mapping[str, Any] | None = None
    save_weights: bool = True
    inline_all_constant: bool = True
    export_weights: bool = True
    custom_ops_allowed_in_graph: set[str] = dataclasses.field(default_factory=set)
    export_node_metadata: bool = False

    def __post_init__(self) -> None:
        for name in ("custom_ops_allowed_in_graph", "export_node_metadata"):
            if getattr(self, name):
                raise NotImplementedError(f"Quickmatch does not support {name}")


def _require_forward(method_name: str | None) -> None:
    if method_name not in (None, "forward"):
        raise KeyError(f"the program has only the method 'forward', and no {method_name!r}")


class StableHLOGraphModule:
    """An exported program. Calling it runs it on the xla device, or in JAX if it was loaded."""

    def __init__(
        self, program: ExportedProgram, options: StableHLOExportOptions | None = None
    ) -> None:
        if not isinstance(program, ExportedProgram):
            raise TypeError(f"expected what torch.export.export returns, but got {type(program)}")
        options = self._options = options or StableHLOExportOptions()
        args, kwargs = options.override_tracing_arguments, options.override_tracing_kwargs
        self._examples = (args or (), dict(kwargs or {})) if args or kwargs else None
        if program.example_inputs is None and self._examples is None:
            raise ValueError("the program has lost its example inputs, which give the shapes")
        self._program = program

    @classmethod
    def load(cls, directory_path: Path) -> Self:
        loaded = cls.__new__(cls)
        loaded._options = StableHLOExportOptions()
        loaded._exported = _export.Exported.load(directory_path)
        return loaded

    @functools.cached_property
    def _exported(self) -> _export.Exported:
        """Made on demand, since a program that cannot be exported may still be called."""
        return _export.trace_program(self._program, self._examples)

    @functools.cached_property
    def _run(self) -> Any:
        if not hasattr(self, "_program"):
            from quickmatch._export.jax_function import on_tensors

            return on_tensors(self._exported.to_jax())
        module = _export.on_device(self._program)
        state = {name: tensor.detach().to("xla") for name, tensor in state_of(module)}

        @torch.no_grad()
        def run(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = pytree.tree_map_only(Tensor, lambda x: x.to("xla"), (args, kwargs))
            results = torch.func.functional_call(module, state, args, kwargs, tie_weights=False)
            return pytree.tree_map_only(Tensor, Tensor.cpu, results)

        return run

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the results as CPU tensors."""
        return self._run(*args, **kwargs)

    def evaluate(self, method_name: str | None, args: Any) -> Any:
        _require_forward(method_name)
        return self(*args)

    def get_stablehlo_text(self, method_name: str | None = None) -> str:
        _require_forward(method_name)
        return self._exported.stablehlo

    def get_stablehlo_bytecode(self, method_name: str | None = None) -> bytes:
        _require_forward(method_name)
        return self._exported.bytecode

    def save(self, directory_path: Path, options: StableHLOExportOptions | None = None) -> None:
        """Writes what `quickmatch.export` writes, which is not PyTorch/XLA's bundle."""
        exported, options = self._exported, options or self._options
        if not (options.save_weights and options.export_weights):
            constants = {k: v for k, v in exported.weights.items() if k.startswith("constant:")}
            exported = dataclasses.replace(exported, weights=constants)
        exported.save(directory_path)


def exported_program_to_stablehlo(
    exported_model: ExportedProgram, options: StableHLOExportOptions | None = None
) -> StableHLOGraphModule:
    return StableHLOGraphModule(exported_model, options)


def save_as_stablehlo(
    exported_model: ExportedProgram,
    stablehlo_dir: Path,
    options: StableHLOExportOptions | None = None,
) -> None:
    StableHLOGraphModule(exported_model, options).save(stablehlo_dir)


def save_torch_model_as_stablehlo(
    torchmodel: torch.nn.Module,
    args: tuple[Any, ...],
    path: Path,
    options: StableHLOExportOptions | None = None,
) -> None:
    save_as_stablehlo(torch.export.export(torchmodel, args), path, options)
