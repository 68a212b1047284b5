"""What the mode cannot see: backward passes, threads, loaders, files and other compilers."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.data._utils import fetch

from quickmatch import _C, _patches
from quickmatch._after_import import after_import
from quickmatch._auto import mode
from quickmatch._auto.placement import HOST, is_cuda, keep_on_host, move, state
from quickmatch._patches.table import wraps

# Functions that no mode sees or that take a model apart, by module and name.
_TOOLS = (
    ("torch.export", "export"),
    ("torch.nested", "nested_tensor"),
    ("torch.onnx", "export"),
    ("torch.jit", "trace"),
    ("torch.jit", "ScriptModule._call_impl"),
    ("torch.jit._recursive", "create_script_module"),
    ("torch.ao.quantization", "quantize_dynamic"),
    ("torch.quantization", "quantize_dynamic"),
)


def install() -> None:
    _patches.storages.tag_storages_as_cpu.apply(lambda: True)
    wraps(torch, "from_numpy")(lambda original, array: keep_on_host(original(array)))
    _follow_into_backward_and_threads()
    _keep_other_processes_on_the_host()
    _load_data_on_the_host()
    _follow_autocast()
    _leave_other_compilers_the_host()


def _on_host(values: Any) -> Any:
    with mode.paused():
        return tree_map_only(Tensor, lambda each: each.cpu() if each.is_xla else each, values)


def _follow_into_backward_and_threads() -> None:
    @wraps(torch.autograd, "_engine_run_backward")
    def _(original: Callable[..., Any], roots: Any, slopes: Any, *args: Any, **kwargs: Any) -> Any:
        if state.has_bailed_out and all(getattr(root, "is_cpu", False) for root in roots):
            return original(roots, slopes, *args, **kwargs)
        with mode.paused():
            slopes = tuple(
                slope.to(root.device) if isinstance(root, Tensor) and slope is not None else slope
                for root, slope in zip(roots, slopes, strict=True)
            )
        with mode.ensured():
            return original(roots, slopes, *args, **kwargs)

    @wraps(threading.Thread, "_bootstrap_inner")
    def _(original: Callable[..., None], self: threading.Thread) -> None:
        with mode.ensured():
            original(self)


def _keep_other_processes_on_the_host() -> None:
    os.register_at_fork(after_in_child=lambda: setattr(state, "prefers_host", True))
    reductions = torch.multiprocessing.reductions

    def reduce(tensor: Tensor) -> Any:
        with mode.paused():
            if tensor.device.type == "xla":
                move(tensor, HOST)  # eager too moves it, to memory that both processes share
            return reductions.reduce_tensor(tensor)

    ForkingPickler.register(Tensor, reduce)
    ForkingPickler.register(nn.Parameter, reduce)


@contextlib.contextmanager
def _preferring_the_host() -> Iterator[None]:
    outer, state.thread.prefers_host = state.thread.prefers_host, True
    try:
        yield
    finally:
        state.thread.prefers_host = outer


def _load_data_on_the_host() -> None:
    """A dataset makes many small calls, for which even the mode's own cost counts."""

    @wraps(fetch._MapDatasetFetcher, "fetch")
    def _(original: Callable[..., Any], self: Any, indices: Any) -> Any:
        if not hasattr(self, "mixes_devices"):
            try:
                with mode.paused():
                    return original(self, indices)
            except (RuntimeError, TypeError, AssertionError) as error:
                if not any(name in str(error).lower() for name in ("xla", "cuda")):
                    raise
                self.mixes_devices = True
        with _preferring_the_host():
            return original(self, indices)

    @wraps(fetch._IterableDatasetFetcher, "fetch")
    def _(original: Callable[..., Any], self: Any, indices: Any) -> Any:
        with _preferring_the_host():
            return original(self, indices)

    @wraps(torch.utils.data.TensorDataset, "__init__")
    def _(original: Callable[..., None], self: Any, *tensors: Tensor) -> None:
        original(self, *tensors)
        if state.takes_cpu_tensors():  # one gather on the host beats a view for each sample
            self.tensors = tuple(map(_host_alias, tensors))

    @wraps(torch.utils.data.dataloader._MultiProcessingDataLoaderIter, "__init__")
    def _(original: Callable[..., None], *args: Any) -> None:
        _C.sync()  # or each worker would compute what is pending
        original(*args)


def _host_alias(tensor: Any) -> Any:
    with mode.paused():
        is_plain = (
            type(tensor) is Tensor
            and tensor.device.type == "xla"
            and tensor.layout is torch.strided
        )
        return _C.host_alias(tensor) if is_plain and not tensor.requires_grad else tensor


def _follow_autocast() -> None:
    autocast: Any = torch.autocast
    start, enter, leave = autocast.__init__, autocast.__enter__, autocast.__exit__

    @wraps(autocast, "__init__")
    def _(
        original: Any, self: Any, device_type: Any, dtype: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if isinstance(device_type, str) and is_cuda(device_type):
            device_type, dtype = "xla", dtype or torch.get_autocast_dtype("cuda")
        original(self, device_type, dtype, *args, **kwargs)
        # Any tensor may be on either side, so both get the same setting.
        self._twin = None
        if not state.is_explicit and (other := {"cpu": "xla", "xla": "cpu"}.get(device_type)):
            self._twin = object.__new__(autocast)
            start(self._twin, other, self.fast_dtype, self._enabled, self._cache_enabled)

    @wraps(autocast, "__enter__")
    def _(original: Callable[..., Any], self: Any) -> Any:
        if getattr(self, "_twin", None):
            enter(self._twin)
        return original(self)

    @wraps(autocast, "__exit__")
    def _(original: Callable[..., Any], self: Any, *error: Any) -> Any:
        result = original(self, *error)
        if getattr(self, "_twin", None):
            leave(self._twin, *error)
        return result

    @wraps(torch.amp.GradScaler, "__init__")
    def _(original: Any, self: Any, device: str = "cuda", *args: Any, **kwargs: Any) -> None:
        original(self, "xla" if is_cuda(device) or device == "cpu" else device, *args, **kwargs)


def _on_the_host(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Any model among the arguments moves to the host, and stays there."""
    with mode.paused():
        for model in (each for each in (*args, *kwargs.values()) if isinstance(each, nn.Module)):
            for tensor in (*model.parameters(), *model.buffers()):
                if tensor.device.type == "xla":
                    move(tensor, HOST)
                keep_on_host(tensor)
        args, kwargs = _on_host((args, kwargs))
        return original(*args, **kwargs)


def _leave_other_compilers_the_host() -> None:
    @wraps(torch, "compile")
    def _(original: Callable[..., Any], model: Any = None, **options: Any) -> Any:
        """The device compiles everything already. A module still gets its wrapper's names."""
        if sys._getframe(2).f_globals.get("__name__", "").startswith("torch."):
            return mode.paused()(original(model, **options))  # as torch.cond traces its branches
        return (
            functools.partial(torch.compile, **options)
            if model is None
            else torch.compiler.disable(model)
        )

    wraps(nn.Module, "compile")(lambda *args, **kwargs: None)
    for module, name in _TOOLS:
        after_import(module, functools.partial(_run_on_the_host, name))


def _run_on_the_host(path: str, owner: Any) -> None:
    *outer, name = path.split(".")
    owner = getattr(owner, outer[0], None) if outer else owner
    if hasattr(owner, name):  # the newest PyTorch lacks some
        wraps(owner, name)(_on_the_host)
