"""docs/operators.md says what the code does. Run this file as a script to rewrite that page."""

import textwrap
from pathlib import Path

import torch
import torchgen
import yaml

import quickmatch

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"

TEMPLATE = """\
# Operators

<!-- Written by `python tests/test_operator_table.py`. -->

Every dense operator that runs on the CPU runs on `xla`. Most are compiled. The rest are *library
calls*: PyTorch's CPU kernel runs in the middle of the graph, on the device's own memory. So do
compiled operators on complex, float8 and wide unsigned types, and on a few unusual arguments.
The `aten::` counters name the library calls that a program made, and `QUICKMATCH_MODE=strict`
turns them into errors. [conformance.md](conformance.md) compares the results with eager's.

## Core ATen

{compiled} of the {total} Core ATen operators ({share:.1%}) run without a library call.

| How | Count | Operators |
|---|---|---|
{rows}

## All lowerings

Each name stands for its overloads and its in-place, `out=` and `_foreach_` forms. Operators that
PyTorch writes in terms of these, such as `linear`, `stack` and `rms_norm`, are compiled too.

{lowered}
"""

LOWERED = "Lowered"
COMPOSITE = "Made of lowered operators, views and copies"
METADATA = "Views and metadata, which compute nothing"
LIBRARY = "Library calls"


def example_calls():
    """Arguments for the operators that have no lowering, so that we can watch what they do."""
    x = torch.rand(2, 4, device="xla")
    whole, image, device = x.long(), x.view(1, 1, 2, 4), {"device": "xla"}
    calls = {
        "arange.start_step": (0, 4, 1, device),
        "empty.memory_format": ([2], device),
        "empty_strided": ([2], [1], device),
        "full": ([2], 1.0, device),
        "scalar_tensor": (1.0, device),
        "rand": ([2], device),
        "randn": ([2], device),
        "randperm": (4, device),
        "avg_pool1d": (x, [2]),
        "adaptive_avg_pool1d": (x, [2]),
        "constant_pad_nd": (x, [1, 1]),
        "copy": (x, x),
        "div.Scalar_mode": (x, 2, {"rounding_mode": "floor"}),
        "_embedding_bag": (x, whole[0], whole[0, :1]),
        "_fft_r2c": (x, [1], 0, True),
        "_fft_c2r": (x.cfloat(), [1], 0, 6),
        "index_put": (x, [whole[0]], x[0]),
        "masked_scatter": (x, x > 0, x),
        "_native_batch_norm_legit_no_training": (x, x[0], x[0], x[0], x[0], 0.1, 0.1),
        "_local_scalar_dense": (x[0, 0],),
        "resize_": (x.clone(), [4]),
        "select_scatter": (x, x[0], 0, 0),
        "slice_scatter": (x, x),
        "topk": (x, 2),
        "upsample_bilinear2d.vec": (image, [3, 5], False, None),
        "upsample_nearest2d.vec": (image, [3, 5], None),
        "var.dim": (x, [1]),
        "full_like": (x, 1),
        "fill.Scalar": (x, 1),
    }
    for name in ("add", "sub", "mul", "div", "fmod", "remainder"):
        calls[f"{name}.Scalar"] = (x, 2)
    for name in ("and", "or", "xor"):
        calls[f"bitwise_{name}.Scalar"] = (whole, 2)
    for name in ("_pdist_forward", "_to_copy", "clone", "isinf", "mean", "nonzero", "sort"):
        calls[name] = (x,)
    return calls


def core_operators():
    schemas = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(schemas.read_text(), yaml.CSafeLoader)
    tagged = [(entry["func"].partition("(")[0], entry.get("tags", [])) for entry in entries]
    return sorted(name for name, tags in tagged if tags == "core" or "core" in list(tags))


def classify(name, lowered, calls):
    base, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, base), overload or "default")
    if name in lowered:
        return LOWERED
    if operator.is_view or name.startswith("sym_"):
        return METADATA
    args = calls[name]
    args, kwargs = (args[:-1], args[-1]) if isinstance(args[-1], dict) else (args, {})
    quickmatch.sync()
    quickmatch._C.clear_counters()
    _kept_alive = operator(*args, **kwargs)
    quickmatch.sync()
    called = any(counter.startswith("aten::") for counter in quickmatch._C.counters())
    return LIBRARY if called else COMPOSITE


def lowered_operators():
    served = quickmatch._C.lowered_operations().values()
    return {name.removeprefix("aten::") for name in set().union(*served)}


def core_groups():
    lowered, calls = lowered_operators(), example_calls()
    groups = {how: [] for how in (LOWERED, COMPOSITE, METADATA, LIBRARY)}
    for name in core_operators():
        groups[classify(name, lowered, calls)].append(name)
    return groups


def listed(names):
    return ", ".join(f"`{name}`" for name in names)


def page():
    groups = core_groups()
    total = sum(map(len, groups.values()))
    compiled = total - len(groups[LIBRARY])
    bases = {name.partition(".")[0] for name in lowered_operators()}
    bases = {name for name in bases if not (name.endswith("_") and name[:-1] in bases)}
    return TEMPLATE.format(
        compiled=compiled,
        total=total,
        share=compiled / total,
        rows="\n".join(
            f"| {how} | {len(names)} | {listed(names)} |" for how, names in groups.items()
        ),
        lowered=textwrap.fill(listed(sorted(bases)), 100),
    )


def test_page_is_current():
    assert PAGE.read_text() == page(), "run: python tests/test_operator_table.py"


def test_nine_in_ten_core_operators_are_compiled():
    groups = core_groups()
    computing = sum(len(names) for how, names in groups.items() if how != METADATA)
    assert len(groups[LIBRARY]) <= 0.1 * computing


if __name__ == "__main__":
    PAGE.write_text(page())
