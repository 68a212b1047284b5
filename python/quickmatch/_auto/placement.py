"""Decides which tensors go to the device."""

import gc
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.utils._device
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from quickmatch import _C, _sites

DEVICE = torch.device("xla", 0)
HOST = torch.device("cpu")

Handler = Callable[[Callable[..., Any], Any, dict[str, Any]], Any]


class _Thread(threading.local):
    prefers_host = False  # as while a DataLoader fetches


class _State:
    is_enabled = False
    maps_cuda = False  # the machine has no GPU, so the device stands in
    # The program has moved something to CUDA, so from now on it says what goes where.
    is_explicit = False
    prefers_host = False  # as in a forked child
    needs_device = False  # the program holds a generator of the device, or expects a GPU
    has_bailed_out = False  # see `bailout`
    unused_layer = 0  # the id of the layer with the largest parameter, until that has been used
    thread = _Thread()

    def takes_cpu_tensors(self) -> bool:
        prefers_host = self.prefers_host or self.thread.prefers_host or self.has_bailed_out
        return not (self.is_explicit or prefers_host)


state = _State()


def is_programs(frame: FrameType | None) -> bool:
    """Whether the program itself made a call, and not a library, which means what it says."""
    while frame and frame.f_globals.get("__name__", "").startswith(_MESSENGERS):
        frame = frame.f_back
    if frame is None:
        return False
    # With -m, the program may be an installed package.
    main = getattr(sys.modules["__main__"], "__package__", None)
    package = frame.f_globals.get("__package__") or ""
    is_main = bool(main) and package.partition(".")[0] == str(main).partition(".")[0]
    return is_main or _sites.is_users(frame.f_code.co_filename)


# These modules only pass a call on.
_MESSENGERS = ("quickmatch._", "torch.overrides", "torch._tensor", "torch.nn.modules.module")


def is_cuda(device: Any) -> bool:
    if isinstance(device, int):
        return state.maps_cuda and not isinstance(device, bool)
    return state.maps_cuda and str(device).startswith("cuda")


def become_explicit() -> None:
    """The tensors that went to the device unasked are, to the program, still on the CPU."""
    if not state.is_explicit:
        state.is_explicit, state.has_bailed_out = True, False
        for each in gc.get_objects():
            if type(each) in (Tensor, torch.nn.Parameter) and each.is_xla and not each.is_sparse:
                each.untyped_storage()._is_for_cpu = True


def is_for_cuda(tensor: Tensor) -> bool:
    if not (state.is_explicit and tensor.device.type == "xla"):
        return False
    return tensor.is_sparse or not hasattr(tensor.untyped_storage(), "_is_for_cpu")


def place_for(device: Any) -> Any:
    """Where a tensor goes for which a call has named this device."""
    if is_cuda(device):
        become_explicit()
        return DEVICE
    if state.has_bailed_out and str(device).startswith("xla"):
        return HOST
    is_cpu = str(device).startswith("cpu")
    return (
        DEVICE if is_cpu and state.takes_cpu_tensors() and is_programs(sys._getframe()) else device
    )


def keep_on_host(tensor: Tensor) -> Tensor:
    """For a tensor whose memory something else can see."""
    if tensor.layout is torch.strided:
        tensor.untyped_storage()._stays_on_host = True  # type: ignore[attr-defined]
    return tensor


def adopt(parameter: Tensor) -> bool:
    """Moves a host parameter to the device for good, if nothing else can see its memory."""
    if not state.takes_cpu_tensors() or parameter.layout is not torch.strided:
        return False
    storage: Any = parameter.untyped_storage()
    is_alone = torch._C._storage_Use_Count(storage._cdata) <= 2  # the tensor and `storage`
    if not is_alone or hasattr(storage, "_stays_on_host") or storage.is_shared():
        return False
    if parameter._use_count() > 1:  # a graph expects its gradient on the host
        return False
    move(parameter, DEVICE)
    return True


def move(tensor: Tensor, device: torch.device) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.data = tensor.to(device)
        if tensor.is_leaf and tensor.grad is not None:
            tensor.grad.data = tensor.grad.to(device)


def _is_empty(sizes: Any) -> bool:
    return isinstance(sizes, tuple | list) and not sizes


def _belongs_on_the_host(function: Any, data: Any, kwargs: dict[str, Any]) -> bool:
    """For a call that makes a CPU tensor from `data`, which is its values or its sizes."""
    generator = kwargs.get("generator")
    # A single number, such as a step count or a seed, is most often read at once.
    is_number = isinstance(data, int | float) if function in _FROM_DATA else _is_empty(data)
    return (
        not state.takes_cpu_tensors()
        or (is_number and not kwargs.get("requires_grad"))
        or (generator is not None and generator.device.type == "cpu")
        or (function in _SHARING and not isinstance(data, _VALUES))
        or kwargs.get("out") is not None
    )


def _create(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    named, data = kwargs.pop("device", None), args[0] if args else None
    if named is None:
        named = torch.utils._device.CURRENT_DEVICE
    if state.maps_cuda:
        kwargs.pop("pin_memory", None)
    place = DEVICE if named is None else place_for(named)
    if place is not DEVICE or is_cuda(named) or not _belongs_on_the_host(function, data, kwargs):
        return function(*args, **kwargs, device=place)
    if named is not None and not isinstance(data, Tensor):
        kwargs["device"] = named
    result = function(*args, **kwargs)
    is_alias = function in _SHARING and not isinstance(data, (Tensor, *_VALUES))
    return keep_on_host(result) if is_alias else result


def _to(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    tensor, *rest = args
    is_positional = bool(rest) and isinstance(rest[0], str | int | torch.device)
    named = rest[0] if is_positional else kwargs.get("device")
    if named is not None:
        if is_cuda(named):
            become_explicit()
            place = DEVICE
            if tensor.is_xla and not is_for_cuda(tensor) and len(rest) < 4:
                kwargs["copy"] = True
        else:  # a move from the CPU to the CPU is none, and keeps the tensor's aliases
            place = place_for(named) if tensor.is_xla or state.has_bailed_out else named
        if is_positional:
            rest[0] = place
        else:
            kwargs["device"] = place
    return function(tensor, *rest, **kwargs)


def _cpu(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return _to(Tensor.to, (args[0], HOST), kwargs)


def _cuda(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if not state.maps_cuda:
        return function(*args, **kwargs)
    kwargs.pop("device", None)
    return _to(Tensor.to, (args[0], "cuda"), kwargs)


def _type(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    tensor, kind = args[0], args[1] if len(args) > 1 else kwargs.get("dtype")
    if kind is None and tensor.is_xla and not tensor.is_sparse and is_programs(sys._getframe()):
        return function(tensor).replace(".xla", ".cuda" if is_for_cuda(tensor) else "")
    if kind is None or isinstance(kind, torch.dtype):
        return function(*args, **kwargs)
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    if "sparse" in name or ("cuda" in name and not state.maps_cuda):
        return function(*args, **kwargs)
    dtype = function(torch.empty(0, device=HOST), name.replace(".cuda", "")).dtype
    return _to(Tensor.to, (tensor, "cuda" if "cuda" in name else HOST, dtype), {})


def _pin(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return args[0].clone() if state.maps_cuda else function(args[0].cpu(), *args[1:], **kwargs)


def _share(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if args[0].is_xla:
        move(args[0], HOST)
    return function(*args, **kwargs)


def _numpy(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return function(keep_on_host(args[0]), *args[1:], **kwargs)


_addressed: Any = WeakIdKeyDictionary()


def _address(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The program may pass the address to C, so it is a real one while the tensor lives."""
    tensor = args[0]
    if not tensor.is_xla or not is_programs(sys._getframe()):
        return function(tensor)
    _addressed[tensor] = _C.host_alias(tensor)
    return function(_addressed[tensor])


def _describe(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> str:
    text = function(*args, **kwargs)
    if not args[0].is_xla:
        return text
    if is_for_cuda(args[0]):
        return text.replace("device='xla:0'", "device='cuda:0'")
    # Without the suffix that names the device, the other suffixes wrap differently.
    twin = args[0].detach().cpu()
    if args[0].grad_fn is None:
        return function(twin.requires_grad_(args[0].requires_grad), **kwargs)
    name = f"grad_fn=<{type(args[0].grad_fn).__name__}>"
    return function(twin.requires_grad_(), **kwargs).replace("requires_grad=True", name)


def _is_cuda(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
    return function(*args) or (is_for_cuda(args[0]) and is_programs(sys._getframe()))


_VALUES = (int, float, list, tuple)
_SHARING = {torch.as_tensor, torch.asarray}
_FROM_DATA = {torch.tensor, torch.scalar_tensor, *_SHARING}

HANDLERS: dict[Any, Handler] = {
    **dict.fromkeys(torch.utils._device._device_constructors(), _create),
    Tensor.to: _to,
    Tensor.cpu: _cpu,
    Tensor.cuda: _cuda,
    Tensor.type: _type,
    Tensor.pin_memory: _pin,
    Tensor.numpy: _numpy,
    Tensor.data_ptr: _address,
    vars(torch._C.TensorBase)["is_cuda"].__get__: _is_cuda,
    Tensor.share_memory_: _share,
    Tensor.__repr__: _describe,
}
