"""Calls a model on placeholders, and captures the graph that computes its results."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from quickmatch import _C
from quickmatch._export.entry import Entry
from quickmatch._export.exported import Exported
from quickmatch._mode import mode
from quickmatch._placeholders import placeholder


def state_of(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters, buffers, and tensors that are plain attributes. A tied one has several names."""
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)
    for prefix, child in module.named_modules(remove_duplicate=False):
        for name, value in vars(child).items():
            if isinstance(value, Tensor):
                yield f"{prefix}.{name}".removeprefix("."), value


def _name(role: str, path: pytree.KeyPath) -> str:
    """Such as output.logits or input.0."""
    return ".".join([role, *(str(key).strip(".[]'") for key in path)])


def _require_plain(name: str, tensor: Tensor) -> None:
    is_8_bit_float = tensor.is_floating_point() and tensor.element_size() == 1
    if tensor.is_complex() or is_8_bit_float or tensor.layout != torch.strided:
        raise TypeError(
            f"cannot export {name}, a {tensor.layout} tensor of {tensor.dtype}: "
            "sparse, complex and 8-bit float tensors are not supported"
        )


class _Arguments:
    """The placeholders that stand for weights and inputs, which become the module's arguments."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.placeholders: list[Tensor] = []
        self.values: dict[str, Tensor] = {}
        self._weights: dict[int, Tensor] = {}

    def _add(self, entry: Entry, like: Tensor) -> Tensor:
        _require_plain(entry.name, like)
        self.entries.append(entry)
        self.placeholders.append(placeholder(like.shape, like.dtype))
        return self.placeholders[-1]

    def weight(self, name: str, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._weights:
            self._weights[id(tensor)] = self._add(Entry.of(name, "weight", tensor), tensor)
            # After a sync, only what depends on a placeholder is still pending.
            if tensor.numel() > 0 and not tensor.is_meta and not _C.is_pending(tensor):
                self.values[name] = tensor.detach().cpu()
        return self._weights[id(tensor)]

    def input(self, path: pytree.KeyPath, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        name = _name("input", path[1:])
        if value.numel() == 0:
            raise ValueError(f"cannot export for {name}, which has no elements")
        return self._add(Entry.of(name, "input", value), value)

    def require_unchanged_weights(self) -> None:
        for entry, tensor in zip(self.entries, self.placeholders, strict=True):
            if entry.role == "weight" and tensor._version > 0:
                raise RuntimeError(
                    f"cannot export a model that changes its own state, as this does to "
                    f"{entry.name}. If it is in training mode, call eval() first"
                )


def trace(model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Exported:
    function, exported = trace_function(model, args, kwargs)
    return dataclasses.replace(exported, stablehlo=function.stablehlo())


def trace_function(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    is_sample: bool = False,
) -> tuple[_C.Function, Exported]:
    """The export's text is left empty. A sample is not optimized for its sizes."""
    arguments = _Arguments()
    # With `torch.compiler.is_exporting()` true, libraries avoid reading tensors' values.
    from torch._export.utils import _compiling_state_context

    with mode("strict"), torch.inference_mode(False), torch.no_grad(), _compiling_state_context():
        state = dict(state_of(model)) if isinstance(model, nn.Module) else {}
        weights = {name: arguments.weight(name, tensor) for name, tensor in state.items()}
        args, kwargs = pytree.tree_map_with_path(arguments.input, (args, kwargs))
        if isinstance(model, nn.Module):
            returned = torch.func.functional_call(model, weights, args, kwargs, tie_weights=False)
        else:
            returned = model(*args, **kwargs)
        arguments.require_unchanged_weights()
        outputs = {
            _name("output", path): value.resolve_conj().resolve_neg()
            for path, value in pytree.tree_leaves_with_path(returned)
            if isinstance(value, Tensor)
        }
        if not outputs:
            raise ValueError(f"cannot export a model that returns no tensor, but {type(returned)}")
        for name, value in outputs.items():
            _require_plain(name, value)
        function, parameters, has_checks = _C.export_graph(
            list(outputs.values()), arguments.placeholders, is_sample
        )

    entries = []
    for index, parameter in enumerate(parameters):
        if isinstance(parameter, Tensor):
            name = f"constant:{index}"
            arguments.values[name] = parameter
            entries.append(Entry.of(name, "weight", parameter))
        else:
            entries.append(arguments.entries[parameter])
    results = tuple(Entry.of(name, "output", value) for name, value in outputs.items())
    if has_checks:
        results += (Entry("is_valid", "check", "bool", ()),)
    return function, Exported("", tuple(entries), results, arguments.values)
