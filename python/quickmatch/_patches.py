"""The table of everything that Quickmatch changes in other libraries.

Each `@_patch` below is a row: its target, its reason, and the function that applies it. A new row
needs a program in tests/device/patch_programs.py that fails without it. The tests run that program
with and without the patch, so they also show when a library's new release has made a row needless.
"""

import collections
import copy
import dataclasses
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.optim import optimizer
from torch.utils import _foreach_utils
from torch.utils._pytree import tree_leaves
from torch.utils.dlpack import DLDeviceType

from quickmatch import _C, _benchmark, _compile, _subclass_replay, xla
from quickmatch._after_import import after_import


@dataclasses.dataclass
class Patch:
    target: str
    reason: str
    apply: Callable[..., None]
    on_import: bool  # if not, the feature that needs the patch calls `apply`


PATCHES: dict[str, Patch] = {}


def apply_on_import() -> None:
    for patch in PATCHES.values():
        if patch.on_import:
            patch.apply()


def _patch(
    target: str, reason: str, on_import: bool = True
) -> Callable[[Callable[..., None]], Patch]:
    def add_row(apply: Callable[..., None]) -> Patch:
        PATCHES[apply.__name__] = Patch(target, reason, apply, on_import)
        return PATCHES[apply.__name__]

    return add_row


def _wraps(owner: object, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces `owner.name` with a function that takes the original as its first argument."""

    def install(replacement: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, patched)

    return install


def _is_on_device(value: object) -> bool:
    return isinstance(value, Tensor) and value.device.type == "xla"


def _is_plain_device_tensor(tensor: Tensor) -> bool:
    return tensor.is_xla and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__  # type: ignore[attr-defined]


# PyTorch: the device, autograd and optimizers


@_patch("torch.xla", "PyTorch looks for a device's functions in a module of the device's name.")
def register_device_module() -> None:
    torch._register_device_module("xla", xla)


@_patch(
    "torch.autograd.Variable._execution_engine",
    "Autograd runs a device's backward pass on a worker thread, and starts none for this device. "
    "Such a thread would also record a separate graph, and would not survive a fork.",
)
def run_backward_on_the_calling_thread() -> None:
    class Engine(torch._C._ImperativeEngine):
        def run_backward(self, tensors: Any, *args: Any, **kwargs: Any) -> Any:
            # Fake tensors can be on the xla device in a process that has never used it.
            ours = _C.device_was_used() or any(_is_on_device(root) for root in tensors)
            threaded = torch._C._is_multithreading_enabled()
            torch._C._set_multithreading_enabled(threaded and not ours)
            try:
                return super().run_backward(tensors, *args, **kwargs)
            finally:
                torch._C._set_multithreading_enabled(threaded)

    torch.autograd.Variable._execution_engine = Engine()


def _add_to_device_list(getter: str) -> None:
    for module in (_foreach_utils, optimizer):
        _wraps(module, getter)(lambda original: [*original(), "xla"])


@_patch(
    "torch.utils._foreach_utils._get_foreach_kernels_supported_devices",
    "Optimizers and gradient clipping use foreach kernels only on a fixed list of devices.",
)
def allow_foreach_kernels() -> None:
    _add_to_device_list("_get_foreach_kernels_supported_devices")


@_patch(
    "torch.utils._foreach_utils._get_fused_kernels_supported_devices",
    "Optimizers accept `fused=True` only on a fixed list of devices.",
)
def allow_fused_optimizers() -> None:
    _add_to_device_list("_get_fused_kernels_supported_devices")


# PyTorch: storages, copying and saving


@_patch(
    "torch.Tensor.__deepcopy__",
    "It assumes that xla tensors have no storage and clones each one, so views stop sharing.",
)
def keep_views_shared_in_copies() -> None:
    @_wraps(Tensor, "__deepcopy__")
    def _(original: Callable[..., Tensor], self: Tensor, memo: dict[Any, Any]) -> Tensor:
        is_new = id(self) not in memo
        result = original(self, memo)
        if is_new and _is_plain_device_tensor(self) and not (self.is_conj() or self.is_neg()):
            # The original's clone is then unreferenced, so it is never computed.
            storage = copy.deepcopy(self.untyped_storage(), memo)
            with torch.no_grad():
                result.set_(storage, self.storage_offset(), self.size(), self.stride())
        return result


@_patch(
    "torch.UntypedStorage.__new__",
    "It has a fixed list of devices, and copying or loading a storage calls it.",
)
def construct_storages() -> None:
    @_wraps(UntypedStorage, "__new__")
    def _(original: Callable[..., Any], cls: type, *args: Any, **kwargs: Any) -> UntypedStorage:
        device = kwargs.get("device")
        if not isinstance(device, str | torch.device) or torch.device(device).type != "xla":
            return original(cls, *args, **kwargs)
        if args and not isinstance(args[0], int):
            return original(cls, *args).to(device=torch.device(device))
        return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()


@_patch(
    "torch.serialization._package_registry",
    "`torch.save` has no location tag for an xla storage, and `map_location` cannot restore one.",
)
def tag_and_restore_storages() -> None:
    def tag(storage: Any) -> str | None:
        return "xla:0" if storage.device.type == "xla" else None

    def restore(storage: Any, location: str) -> Any:
        if location.partition(":")[0] != "xla":
            return None
        return storage.to(device=torch.device(location))

    torch.serialization.register_package(29, tag, restore)


@_patch(
    "torch.serialization._package_registry",
    "`xm.save` must write a checkpoint that loads on the CPU. Tagging the storages, instead of "
    "converting the tensors, works inside any object, keeps views and tied weights, and copies "
    "only one storage at a time.",
    on_import=False,
)
def tag_storages_as_cpu(is_active: Callable[[], bool]) -> None:
    def tag(storage: Any) -> str | None:
        return "cpu" if is_active() and storage.device.type == "xla" else None

    torch.serialization.register_package(28, tag, lambda storage, location: None)


@_patch(
    "torch.Tensor._reduce_ex_internal",
    "It pickles a CPU copy of each xla tensor, so `torch.save` would separate views of a storage.",
)
def pickle_tensors_as_views() -> None:
    @_wraps(Tensor, "_reduce_ex_internal")
    def _(original: Callable[..., Any], self: Tensor, protocol: int) -> Any:
        if not _is_plain_device_tensor(self):
            return original(self, protocol)
        torch.utils.hooks.warn_if_has_hooks(self)
        hooks: dict[int, Any] = collections.OrderedDict()
        view = (self.storage_offset(), tuple(self.size()), self.stride(), self.requires_grad, hooks)
        lazy_bits = torch._utils.get_tensor_metadata(self)
        if self.dtype in torch.storage._new_dtypes():
            as_bytes = torch.TypedStorage(
                wrap_storage=self.untyped_storage(), dtype=torch.uint8, _internal=True
            )
            return torch._utils._rebuild_tensor_v3, (as_bytes, *view, self.dtype, lazy_bits)
        return torch._utils._rebuild_tensor_v2, (self._typed_storage(), *view, lazy_bits)


@_patch(
    "torch.UntypedStorage._byteswap",
    "It dereferences the storage's data pointer, which on this device is only an identifier.",
)
def swap_bytes_on_the_host() -> None:
    @_wraps(UntypedStorage, "_byteswap")
    def _(original: Callable[..., None], self: UntypedStorage, element_size: int) -> None:
        host = self.cpu() if self.device.type == "xla" else self
        original(host, element_size)
        if host is not self:
            self.copy_(host)


@_patch(
    "torch.Tensor.__dlpack__ and __dlpack_device__",
    "They look for PyTorch/XLA's modules that share memory with CUDA, and fail obscurely.",
)
def follow_dlpack() -> None:
    @_wraps(Tensor, "__dlpack_device__")
    def _(original: Callable[..., Any], self: Tensor) -> Any:
        return (DLDeviceType.kDLExtDev, 0) if _is_on_device(self) else original(self)

    @_wraps(Tensor, "__dlpack__")
    def _(original: Callable[..., Any], self: Tensor, **options: Any) -> Any:
        if not _is_on_device(self):
            return original(self, **options)
        if options.get("dl_device") != (DLDeviceType.kDLCPU, 0) or options.get("copy") is False:
            raise BufferError("a tensor on the xla device cannot share its memory: call .cpu()")
        return original(self.cpu(), **{**options, "copy": True})  # which also marks it as a copy


# PyTorch: torch.compile


@_patch(
    "torch._dynamo.backends.registry",
    "Dynamo finds the `quickmatch` backend by its entry point only if pip installed Quickmatch.",
)
def register_compile_backend() -> None:
    def register(registry: Any) -> None:
        # If Dynamo knows the name, it has found our entry point, and may be loading it right now.
        if "quickmatch" not in registry._BACKENDS:
            registry.register_backend(_compile.backend, name="quickmatch")

    after_import("torch._dynamo.backends.registry", register)


@_patch(
    "torch._TorchCompileInductorWrapper.__call__",
    "Inductor, the default backend of `torch.compile`, has no code generator for this device.",
)
def replace_inductor_on_the_device() -> None:
    @_wraps(torch._TorchCompileInductorWrapper, "__call__")
    def _(original: Callable[..., Any], self: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
        if any(_is_on_device(value) for value in values):
            return _compile.backend(module, *args)
        return original(self, module, *args, **kwargs)


@_patch(
    "torch._inductor.runtime.benchmarking",
    "Inductor's benchmarker has no timer that makes a lazy device compute the results.",
)
def register_inductor_timer() -> None:
    after_import(
        "torch._inductor.runtime.benchmarking",
        lambda timers: timers.register_benchmarker("xla", _benchmark.for_inductor, override=True),
    )


# Processes and ranks


@_patch(
    "torch.multiprocessing.reductions.reduce_storage",
    "Queues, pools and a DataLoader's workers pass a storage by moving it to shared memory.",
)
def copy_storages_to_other_processes() -> None:
    def reduce(storage: UntypedStorage) -> Any:
        if storage.device.type == "xla":
            return _storage_on_device, (storage.cpu(),)
        return torch.multiprocessing.reductions.reduce_storage(storage)

    ForkingPickler.register(UntypedStorage, reduce)


def _storage_on_device(storage: UntypedStorage) -> Any:
    return storage.to(device=torch.device("xla"))


@_patch(
    "torch.UntypedStorage.share_memory_ and is_shared",
    "They take any device's memory to be shared, so another process's updates would be lost.",
)
def refuse_to_share_memory() -> None:
    _wraps(UntypedStorage, "is_shared")(
        lambda original, self: self.device.type != "xla" and original(self)
    )

    @_wraps(UntypedStorage, "share_memory_")
    def _(original: Callable[..., Any], self: UntypedStorage) -> Any:
        if self.device.type == "xla":
            raise RuntimeError(
                "processes cannot share a tensor on the xla device: share it on the CPU, or train "
                "with quickmatch.distributed"
            )
        return original(self)


@_patch("os.fork", "A child would wait for ever for a graph that a parent's thread was running.")
def finish_graphs_before_fork() -> None:
    os.register_at_fork(before=_C.before_fork, after_in_parent=_C.after_fork)


@_patch("os.fork", "A child has none of its parent's OpenMP threads, and would wait for them.")
def use_one_thread_after_fork() -> None:
    def in_child() -> None:
        if _C.device_was_used():
            torch.set_num_threads(1)

    os.register_at_fork(after_in_child=in_child)


@_patch(
    "sys.excepthook",
    "A rank that dies of an exception must tell the other ranks why.",
    on_import=False,
)
def report_uncaught_exceptions(report: Callable[[BaseException], None]) -> None:
    @_wraps(sys, "excepthook")
    def _(original: Callable[..., None], kind: type, error: BaseException, trace: Any) -> None:
        if not hasattr(sys, "ps1"):  # an interactive session survives its exceptions
            report(error)
        original(kind, error, trace)


@_patch(
    "torch.distributed.rendezvous._rendezvous_handlers",
    "Scripts under `launch` often set MASTER_PORT themselves, and `env://` would then wait for a "
    "store that nobody serves.",
    on_import=False,
)
def replace_env_rendezvous(handler: Callable[..., Any]) -> None:
    sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers["env"] = handler


# Hugging Face


@_patch(
    "kernels._internals.layer.kernelize._validate_device_type",
    "transformers asks the `kernels` package for faster layers whenever a model is loaded or "
    "changes mode, and `kernels` raises on a device that it does not list. It has no layers for "
    "this device, so the model keeps its own.",
)
def pass_hub_kernels_device_check() -> None:
    def patch(module: Any) -> None:
        if hasattr(module, "_validate_device_type"):
            _wraps(module, "_validate_device_type")(
                lambda original, name: None if name == "xla" else original(name)
            )

    after_import("kernels._internals.layer.kernelize", patch)


@_patch(
    "accelerate.state.PartialState",
    "Except on TPUs, accelerate reads its local rank from the environment. Without LOCAL_RANK, a "
    "single process is not the main process, and `accelerator.print` prints nothing.",
    on_import=False,
)
def give_accelerate_a_local_rank(local_rank: int) -> None:
    if "accelerate.state" in sys.modules:
        os.environ.setdefault("LOCAL_RANK", str(local_rank))


@_patch(
    "transformers.generation.continuous_batching.continuous_api.ContinuousBatchingManager",
    "It has paged attention only for GPUs, and takes this device's memory for a GPU's own.",
)
def page_continuous_batches() -> None:
    def patch(module: Any) -> None:
        manager = module.ContinuousBatchingManager
        if not hasattr(manager, "switch_to_cb_friendly_attn"):  # another release of transformers
            return

        def integration() -> Any:
            return importlib.import_module("quickmatch._continuous_batching")

        @_wraps(manager, "switch_to_cb_friendly_attn")
        def _(original: Callable[..., None], self: Any, model: Any, *args: Any) -> None:
            if model.device.type != "xla" or model.config._attn_implementation != "sdpa":
                return original(self, model, *args)
            model.set_attn_implementation(integration().ATTENTION)
            self._original_attn_impl = "sdpa"

        @_wraps(manager, "__init__")
        def _(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            if self.model.device.type == "xla":
                given = inspect.signature(original).bind(self, *args, **kwargs).arguments
                requested, hints = given["continuous_batching_config"], given.get("workload_hints")
                integration().size_cache(self, requested, hints)

    after_import("transformers.generation.continuous_batching.continuous_api", patch)


@_patch(
    "transformers.cli.serving.model_manager.set_torch_threads_for_serving",
    "`transformers serve` leaves PyTorch one thread on any device but the CPU, and this device's "
    "kernels run on those threads.",
)
def serve_with_all_threads() -> None:
    def patch(module: Any) -> None:
        if hasattr(module, "set_torch_threads_for_serving"):
            _wraps(module, "set_torch_threads_for_serving")(
                lambda original, device: None if device.type == "xla" else original(device)
            )

    after_import("transformers.cli.serving.model_manager", patch)


# Quantization


@_patch(
    "torchao.kernel.intmm.safe_int_mm",
    "It looks for fake tensors by printing its operand, which is a graph break in every layer, and "
    "it multiplies on the host unless the sizes are multiples of eight.",
)
def multiply_int8_on_the_device() -> None:
    def replace(intmm: Any) -> None:
        @_wraps(intmm, "safe_int_mm")
        def _(original: Callable[..., Tensor], input: Tensor, mat2: Tensor) -> Tensor:
            if input.device.type == "xla" and input.dtype == mat2.dtype == torch.int8:
                return torch._int_mm(input, mat2)
            return original(input, mat2)

    after_import("torchao.kernel.intmm", replace)


@_patch(
    "torchao.quantization.Int8Tensor and IntxUnpackedToInt8Tensor",
    "Their `F.linear` makes up to thirty calls from Python, which take longer than its kernels.",
)
def replay_quantized_linear_layers() -> None:
    def replace(quantization: Any) -> None:
        linear = torch.nn.functional.linear
        for name in ("Int8Tensor", "IntxUnpackedToInt8Tensor"):
            # Another release of torchao may lack these, and must still import.
            subclass = getattr(quantization, name, None)
            handlers = getattr(subclass, "_TORCH_FN_TABLE", {}).get(subclass, {})
            if linear in handlers:
                handlers[linear] = _subclass_replay.replaying(handlers[linear])

    after_import("torchao.quantization", replace)
