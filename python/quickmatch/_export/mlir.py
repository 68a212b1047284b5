"""What needs StableHLO's own tools, which come with jaxlib."""

import functools
from collections.abc import Sequence
from typing import Any


@functools.cache
def _stablehlo() -> Any:
    from jaxlib.mlir.dialects import stablehlo

    stablehlo.register_stablehlo_passes()
    return stablehlo


def bytecode(text: str) -> bytes:
    """A portable artifact for the installed version of StableHLO, which later versions read."""
    return _stablehlo().serialize_portable_artifact_str(text, _stablehlo().get_current_version())


def refine(text: str, shapes: Sequence[Sequence[Any]]) -> tuple[str, list[tuple[int, ...]]]:
    """A module with dynamic shapes, for arguments of these. Returns it and its results' shapes."""
    from jax.interpreters.mlir import make_ir_context
    from jaxlib.mlir import ir, passmanager

    _stablehlo()
    with make_ir_context(), ir.Location.unknown():
        module: Any = ir.Module.parse(text)
        pairs = zip(shapes, module.body.operations[0].type.inputs, strict=True)
        types = ",".join(str(ir.RankedTensorType.get(a, b.element_type)) for a, b in pairs)
        passes = (
            f"stablehlo-refine-arguments{{types='{types}'}},stablehlo-refine-shapes,"
            "func.func(stablehlo-canonicalize-dynamism)"
        )
        passmanager.PassManager.parse(f"builtin.module({passes})").run(module.operation)
        return str(module), [tuple(each.shape) for each in module.body.operations[0].type.results]
