"""StableHLO for the programs that `torch.export` makes."""

import copy
import functools
import os
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from quickmatch import _export
from quickmatch._export.tracing import state_of
from torch_xla import _unsupported

__getattr__ = _unsupported.missing_names(__name__)


def _on_device(program: ExportedProgram) -> torch.nn.Module:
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


class StableHLOGraphModule:
    """A program at the shapes of its example inputs. Calling it runs it on the xla device."""

    def __init__(self, program: ExportedProgram) -> None:
        if not isinstance(program, ExportedProgram):
            raise TypeError(f"expected what torch.export.export returns, but got {type(program)}")
        if program.example_inputs is None:
            raise ValueError("the program has lost its example inputs, which give the shapes")
        self._module = _on_device(program)
        self._examples = program.example_inputs
        self._state: dict[str, Tensor] | None = None

    @functools.cached_property
    def _exported(self) -> _export.Exported:
        """Made on demand, since a program that cannot be exported may still be called."""
        return _export.trace(self._module, *self._examples)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the program on the device, and returns its results as CPU tensors."""
        if self._state is None:
            state = state_of(self._module)
            self._state = {name: tensor.detach().to("xla") for name, tensor in state}
        args, kwargs = pytree.tree_map_only(Tensor, lambda x: x.to("xla"), (args, kwargs))
        with torch.no_grad():
            results = torch.func.functional_call(
                self._module, self._state, args, kwargs, tie_weights=False
            )
        return pytree.tree_map_only(Tensor, Tensor.cpu, results)

    def get_stablehlo_text(self, method_name: str | None = None) -> str:
        if method_name not in (None, "forward"):
            raise KeyError(f"the program has only the method 'forward', and no {method_name!r}")
        return self._exported.stablehlo

    def save(self, directory_path: str | os.PathLike[str]) -> None:
        """Writes what `quickmatch.export` writes, which is not PyTorch/XLA's bundle."""
        self._exported.save(directory_path)


def exported_program_to_stablehlo(exported_model: ExportedProgram) -> StableHLOGraphModule:
    return StableHLOGraphModule(exported_model)
