"""Patches of PyTorch: the device, autograd, optimizers and its other lists of devices."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import optimizer
from torch.utils import _foreach_utils

from quickmatch import _C, xla
from quickmatch._after_import import after_import
from quickmatch._patches.table import is_on_device, row, wraps


@row("torch.xla", "PyTorch looks for a device's functions in a module of the device's name.")
def register_device_module() -> None:
    torch._register_device_module("xla", xla)


@row(
    "torch.autograd.Variable._execution_engine",
    "Autograd runs a device's backward pass on a worker thread, and starts none for this device. "
    "Such a thread would also record a separate graph, and would not survive a fork.",
)
def run_backward_on_the_calling_thread() -> None:
    class Engine(torch._C._ImperativeEngine):
        def run_backward(self, tensors: Any, *args: Any, **kwargs: Any) -> Any:
            # Fake tensors can be on the xla device in a process that has never used it.
            ours = _C.device_was_used() or any(is_on_device(root) for root in tensors)
            threaded = torch._C._is_multithreading_enabled()
            torch._C._set_multithreading_enabled(threaded and not ours)
            try:
                return super().run_backward(tensors, *args, **kwargs)
            finally:
                torch._C._set_multithreading_enabled(threaded)

    torch.autograd.Variable._execution_engine = Engine()


def _add_to_device_list(getter: str) -> None:
    for module in (_foreach_utils, optimizer):
        wraps(module, getter)(lambda original: [*original(), "xla"])


@row(
    "torch.utils._foreach_utils._get_foreach_kernels_supported_devices",
    "Optimizers and gradient clipping use foreach kernels only on a fixed list of devices.",
)
def allow_foreach_kernels() -> None:
    _add_to_device_list("_get_foreach_kernels_supported_devices")


@row(
    "torch.utils._foreach_utils._get_fused_kernels_supported_devices",
    "Optimizers accept `fused=True` only on a fixed list of devices.",
)
def allow_fused_optimizers() -> None:
    _add_to_device_list("_get_fused_kernels_supported_devices")


@row(
    "torch.norm",
    "On a device that it does not list, it takes an old path that refuses some of its arguments.",
)
def take_norms_as_on_the_cpu() -> None:
    @wraps(torch, "norm")
    def _(original: Callable[..., Tensor], input: Any, *args: Any, **kwargs: Any) -> Tensor:
        is_ours = is_on_device(input) and not torch.overrides.has_torch_function_unary(input)
        return (_norm if is_ours else original)(input, *args, **kwargs)


def _norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Any = None,
    keepdim: bool = False,
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Any:
    dims = [dim] if isinstance(dim, int | torch.SymInt) else dim
    options: dict[str, Any] = {"dtype": dtype} if out is None else {"dtype": dtype, "out": out}
    if not isinstance(p, str):
        return torch.linalg.vector_norm(input, 2 if p is None else p, dims, keepdim, **options)
    if p == "fro" and (dims is None or len(dims) <= 2):
        return torch.linalg.vector_norm(input, 2, dims, keepdim, **options)
    dims = list(range(input.dim())) if dims is None else dims
    return torch.linalg.matrix_norm(input, p, dims, keepdim, **options)


@row("torch.Tensor.type", "It does not know the names that it gives to this device's tensors.")
def cast_by_type_names() -> None:
    @wraps(Tensor, "type")
    def _(original: Callable[..., Any], self: Tensor, *args: Any, **kwargs: Any) -> Any:
        name = args[0] if args else kwargs.get("dtype")
        if not (isinstance(name, str) and name.startswith("torch.xla.")):
            return original(self, *args, **kwargs)
        like = original(torch.empty(0, device="cpu"), name.replace(".xla", ""))
        return self.to("xla", like.dtype)


@row("torch.Tensor.new", "It makes sparse tensors, as SparseAdam asks, on a fixed list of devices.")
def construct_like_sparse_tensors() -> None:
    @wraps(Tensor, "new")
    def _(original: Callable[..., Tensor], self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not (self.device.type == "xla" and self.is_sparse):
            return original(self, *args, **kwargs)
        if args and isinstance(args[0], Tensor):
            return torch.sparse_coo_tensor(*args, **kwargs, check_invariants=False)
        return original(self.new_empty(0, device="cpu"), *args, **kwargs).to(self.device)


@row(
    "torch.nn.attention.flex_attention",
    "It runs, and follows autocast, only on a fixed list of devices.",
)
def allow_flex_attention() -> None:
    def patch(module: Any) -> None:
        wraps(module, "_validate_device")(
            lambda original, query, *rest: None if query.is_xla else original(query, *rest)
        )
        operator = module.flex_attention_hop
        key: Any = torch._C._parse_dispatch_key("AutocastXLA")

        @operator.py_impl(key)
        def _(*arguments: Any) -> Any:
            narrow = torch.get_autocast_dtype("xla")
            inputs = [x if x.dtype == torch.float64 else x.to(narrow) for x in arguments[:3]]
            with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
                return operator(*inputs, *arguments[3:])

    after_import("torch.nn.attention.flex_attention", patch)


@row(
    "torch.set_flush_denormal",
    "It changes the processor's mode at once, and pending operations would see the change.",
)
def flush_before_denormals_change() -> None:
    @wraps(torch, "set_flush_denormal")
    def _(original: Callable[[bool], bool], mode: bool) -> bool:
        _C.sync()
        return original(mode)
