"""Patches of PyTorch: storages, copying and saving."""

import collections
import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils.dlpack import DLDeviceType

from quickmatch import _C, _torch_releases
from quickmatch._patches.table import is_on_device, is_plain_device_tensor, row, wraps
from quickmatch_autoload import restore_storage


@row(
    "torch.Tensor.__deepcopy__",
    "It assumes that xla tensors have no storage and clones each one, so views stop sharing.",
)
def keep_views_shared_in_copies() -> None:
    @wraps(Tensor, "__deepcopy__")
    def _(original: Callable[..., Tensor], self: Tensor, memo: dict[Any, Any]) -> Tensor:
        is_new = id(self) not in memo
        if is_new and type(self) is not Tensor and is_plain_device_tensor(self) and self.is_leaf:
            memo[id(self)] = _copy_of_subclass(self, memo)
            return memo[id(self)]
        result = original(self, memo)
        if is_new and is_plain_device_tensor(self) and not (self.is_conj() or self.is_neg()):
            # The original's clone is then unreferenced, so it is never computed.
            storage = copy.deepcopy(self.untyped_storage(), memo)
            with torch.no_grad():
                result.set_(storage, self.storage_offset(), self.size(), self.stride())
        return result


def _copy_of_subclass(tensor: Tensor, memo: dict[Any, Any]) -> Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        result = copy.deepcopy(tensor.detach().as_subclass(Tensor), memo).as_subclass(type(tensor))
        result.requires_grad_(tensor.requires_grad).grad = copy.deepcopy(tensor.grad, memo)
    if state := torch._utils._get_obj_state(tensor):
        torch._utils._set_obj_state(result, copy.deepcopy(state, memo))
    return result


@row(
    "torch.UntypedStorage.__new__",
    "It has a fixed list of devices, and copying or loading a storage calls it.",
)
def construct_storages() -> None:
    @wraps(UntypedStorage, "__new__")
    def _(original: Callable[..., Any], cls: type, *args: Any, **kwargs: Any) -> UntypedStorage:
        device = kwargs.get("device")
        if not isinstance(device, str | torch.device) or torch.device(device).type != "xla":
            return original(cls, *args, **kwargs)
        if args and not isinstance(args[0], int):
            return original(cls, *args).to(device=torch.device(device))
        return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()

    _torch_releases.collate_on_the_device()


@row(
    "torch.serialization._package_registry",
    "`torch.save` has no location tag for an xla storage, and `map_location` cannot restore one.",
)
def tag_and_restore_storages() -> None:
    def tag(storage: Any) -> str | None:
        return "xla:0" if storage.device.type == "xla" else None

    torch.serialization.register_package(29, tag, restore_storage)


_conditions_for_cpu_tags: list[Callable[[], bool]] = []


@row(
    "torch.serialization._package_registry",
    "`xm.save` must write a checkpoint that loads on the CPU. Tagging the storages, instead of "
    "converting the tensors, works inside any object, keeps views and tied weights, and copies "
    "only one storage at a time.",
    on_import=False,
)
def tag_storages_as_cpu(condition: Callable[[], bool]) -> None:
    _conditions_for_cpu_tags.append(condition)
    if len(_conditions_for_cpu_tags) > 1:
        return

    def is_active() -> bool:
        return any(each() for each in _conditions_for_cpu_tags)

    def tag(storage: Any) -> str | None:
        return "cpu" if is_active() and storage.device.type == "xla" else None

    torch.serialization.register_package(28, tag, lambda storage, location: None)

    @wraps(Tensor, "_reduce_ex_internal")
    def _(original: Callable[..., Any], self: Tensor, protocol: int) -> Any:
        # A wrapper, such as a DTensor, saves its device apart from its storages.
        if is_active() and is_on_device(self) and is_traceable_wrapper_subclass(self):
            return self.detach().cpu().requires_grad_(self.requires_grad).__reduce_ex__(protocol)
        return original(self, protocol)


@row(
    "torch.Tensor._reduce_ex_internal",
    "It pickles a CPU copy of each xla tensor, so `torch.save` would separate views of a storage.",
)
def pickle_tensors_as_views() -> None:
    @wraps(Tensor, "_reduce_ex_internal")
    def _(original: Callable[..., Any], self: Tensor, protocol: int) -> Any:
        if not is_plain_device_tensor(self):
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


@row(
    "torch.UntypedStorage._byteswap",
    "It dereferences the storage's data pointer, which on this device is only an identifier.",
)
def swap_bytes_on_the_host() -> None:
    @wraps(UntypedStorage, "_byteswap")
    def _(original: Callable[..., None], self: UntypedStorage, element_size: int) -> None:
        host = self.cpu() if self.device.type == "xla" else self
        original(host, element_size)
        if host is not self:
            self.copy_(host)


def _alias(tensor: Tensor) -> Tensor:
    """It has the tensor's flags too, for which PyTorch's own checks then raise."""
    with torch._C.DisableTorchFunction():
        return _C.host_alias(tensor).requires_grad_(tensor.requires_grad)


@row("torch.Tensor.numpy", "It reads only CPU tensors, and NumPy and matplotlib call it.")
def share_with_numpy() -> None:
    @wraps(Tensor, "numpy")
    def _(original: Callable[..., Any], self: Tensor, **options: Any) -> Any:
        return original(_alias(self) if is_plain_device_tensor(self) else self, **options)


@row(
    "torch.Tensor.__dlpack__ and __dlpack_device__",
    "They look for PyTorch/XLA's modules that share memory with CUDA, and fail obscurely.",
)
def follow_dlpack() -> None:
    @wraps(Tensor, "__dlpack_device__")
    def _(original: Callable[..., Any], self: Tensor) -> Any:
        return (DLDeviceType.kDLCPU, 0) if is_on_device(self) else original(self)

    @wraps(Tensor, "__dlpack__")
    def _(original: Callable[..., Any], self: Tensor, **options: Any) -> Any:
        return original(_alias(self) if is_on_device(self) else self, **options)
