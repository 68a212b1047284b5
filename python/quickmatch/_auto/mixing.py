"""Calls a function on tensors of which some are on the host and some on the device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from quickmatch._auto.placement import DEVICE, HOST, state

# These take tensors on any devices, or would lose track of a copy.
_AS_THEY_ARE = {
    *("copy_", "expand_as", "view_as", "reshape_as", "type_as", "resize_as_", "is_same_size"),
    *("backward", "grad", "is_set_to", "_has_compatible_shallow_copy_type", "__deepcopy__"),
}
# The first argument decides where these run, since the others are often much smaller.
_BY_FIRST = {"__getitem__", "__setitem__", "__set__", "index_select"}
# The second argument of these is lengths or positions, which must be on the host.
_TAKE_LENGTHS = {
    *("_pack_padded_sequence", "_pad_packed_sequence", "tensor_split"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu"),
}
# These write to their running statistics without saying so.
_WRITE_UNSEEN = {"batch_norm", "instance_norm"}


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    if not torch.is_inference_mode_enabled():
        return tensor.to(device)
    with torch.inference_mode(False), torch.no_grad():
        return tensor.to(device)  # it needs a version counter


def _mapped(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Arguments nest only in lists and tuples, and a pytree would cost more than most calls."""
    if type(value) in (list, tuple):
        return type(value)([_mapped(change, each) for each in value])
    return change(value) if isinstance(value, Tensor) else value


def call_on(device: torch.device, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Copies the tensors that are elsewhere to `device`, and copies back those that are changed."""
    twins: dict[int, tuple[Tensor, Tensor]] = {}
    away = HOST if device is DEVICE else DEVICE

    def twin_of(tensor: Tensor) -> Tensor:
        if tensor.device == away and id(tensor) not in twins:
            twins[id(tensor)] = tensor, _copy(tensor, device)
        return twins[id(tensor)][1] if id(tensor) in twins else tensor

    name = getattr(function, "__name__", "")
    moved = _mapped(twin_of, args)
    options = {key: _mapped(twin_of, value) for key, value in kwargs.items()}
    if name in _TAKE_LENGTHS and len(args) > 1 and isinstance(args[1], Tensor):
        moved = (moved[0], args[1].cpu(), *moved[2:])
    versions = [twin._version for _, twin in twins.values()]
    result = function(*moved, **options)
    for (tensor, twin), version in zip(twins.values(), versions, strict=True):
        if twin._version != version:
            if tensor.shape != twin.shape:
                tensor.resize_(twin.shape)
            tensor.copy_(twin)
        elif name in _WRITE_UNSEEN and twin.dim() == 1 and not tensor.requires_grad:
            tensor.data.copy_(twin)
    originals = {id(twin): tensor for tensor, twin in twins.values()}
    return _mapped(lambda each: originals.get(id(each), each), result)


def call_mixed(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    if name in _AS_THEY_ARE:
        return function(*args, **kwargs)
    is_in_place = name.endswith("_") and not name.endswith("__")
    first = args[0] if args and (is_in_place or name in _BY_FIRST) else None
    target = kwargs.get("out", first[0] if isinstance(first, list | tuple) and first else first)
    is_on_host = target.is_cpu if isinstance(target, Tensor) else state.has_bailed_out
    return call_on(HOST if is_on_host else DEVICE, function, args, kwargs)


def takes_lengths(function: Callable[..., Any]) -> bool:
    return getattr(function, "__name__", "") in _TAKE_LENGTHS


def is_refusal(error: BaseException) -> bool:
    """Whether the device has refused the call itself, which eager may yet take."""
    text = str(error) if isinstance(error, RuntimeError | TypeError) else ""
    is_earlier_calls = "which was recorded" in text or isinstance(error, torch.OutOfMemoryError)
    return "xla" in text.lower() and not is_earlier_calls
