"""Patches of PyTorch: its operators for loops and branches."""

from collections.abc import Callable
from typing import Any

import torch

from quickmatch import _loops
from quickmatch._after_import import after_import
from quickmatch._patches.table import row

_XLA = torch._C._parse_dispatch_key("XLA")


@row("torch.cond", "It reads its predicate on the host, which is a graph break.")
def keep_branches_in_the_graph() -> None:
    def cond(
        predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Any
    ) -> Any:
        return _loops.cond(predicate, lambda: if_true(*operands), lambda: if_false(*operands))

    after_import("torch._higher_order_ops.cond", lambda module: module.cond_op.py_impl(_XLA)(cond))


@row("torch.while_loop", "It reads its condition on the host in each iteration.")
def keep_while_loops_in_the_graph() -> None:
    def while_loop(
        condition: Callable[..., Any], body: Callable[..., Any], carry: Any, rest: Any, **_: Any
    ) -> Any:
        return _loops.while_loop(
            lambda *state: condition(*state, *rest), lambda *state: body(*state, *rest), carry
        )

    after_import(
        "torch._higher_order_ops.while_loop",
        lambda module: module.while_loop_op.py_impl(_XLA)(while_loop),
    )


@row("torch._higher_order_ops.scan", "It records its body once for each step.")
def keep_scans_in_the_graph() -> None:
    def patch(module: Any) -> None:
        @module.scan_op.py_impl(_XLA)
        def _(
            body: Callable[..., Any], init: Any, xs: Any, rest: Any, *args: Any, **kwargs: Any
        ) -> Any:
            if not xs or len(xs[0]) == 0 or any(args) or any(kwargs.values()):  # it mutates inputs
                return module.scan_op_dense(body, init, xs, rest, *args, **kwargs)

            def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
                results = list(body(*carry, *x, *rest))
                return results[: len(carry)], results[len(carry) :]

            carry, ys = _loops.scan(step, list(init), list(xs))
            return (*carry, *ys)

    after_import("torch._higher_order_ops.scan", patch)
