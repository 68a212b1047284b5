"""Moves all of a running program's tensors to the host, with their aliasing."""

import collections
import gc
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from quickmatch import _C
from quickmatch._auto.placement import DEVICE, HOST, keep_on_host


def _device_tensors() -> list[Tensor]:
    queue = [each for each in gc.get_objects() if issubclass(type(each), Tensor)]
    found: dict[int, Tensor] = {}
    for each in queue:
        if id(each) not in found and each.is_xla:
            found[id(each)] = each
            held = (each._base, each.grad if each.is_leaf or each.retains_grad else None)
            queue += [tensor for tensor in held if tensor is not None]
    return list(found.values())


def _is_spent(node: Any) -> bool:
    """Whether a tensor that the node has saved is freed or overwritten."""
    try:
        for raw_name in (name for name in dir(node) if name.startswith("_raw_saved_")):
            raw = getattr(node, raw_name)
            # A hook could do anything, such as recompute a checkpoint.
            if not any(each.unpack_hook for each in (raw if isinstance(raw, tuple) else [raw])):
                name = raw_name.removeprefix("_raw")
                getattr(node, name if hasattr(type(node), name) else "saved_tensors")
    except RuntimeError:
        return True
    return False


def _awaits_backward(tensor: Tensor) -> bool:
    nodes = [tensor.grad_fn] if tensor.grad_fn else []
    seen = set(nodes)
    for node in nodes:
        if _is_spent(node):
            return False
        parents = {parent for parent, _ in node.next_functions if parent} - seen
        seen |= parents
        nodes += parents
    return bool(nodes)


def _can_move(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return is_plain and not (is_wrapped or tensor.is_conj() or tensor.is_neg())


def _move_aliases(tensors: list[Tensor]) -> None:
    storage: Any = tensors[0].untyped_storage()
    is_private = torch._C._storage_Use_Count(storage._cdata) == len(tensors) + 1
    whole = torch.empty(0, dtype=torch.uint8, device=DEVICE).set_(storage)
    # Otherwise a NumPy array may share it, and must go on doing so.
    memory = keep_on_host(whole.cpu() if is_private else _C.host_alias(whole)).untyped_storage()
    for tensor in tensors:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            place = tensor.storage_offset(), tensor.shape, tensor.stride()
            tensor.data = torch.empty(0, dtype=tensor.dtype, device=HOST).set_(memory, *place)


def move_all_to_host() -> bool:
    """Moves none, and returns False, if one cannot move now. That includes a tensor that a backward
    pass may yet start from, since its graph expects gradients on the device."""
    # Each of these holds tensors of the device that Python cannot see.
    if (
        torch.is_autocast_enabled("xla")
        or forward_ad._current_level >= 0
        or torch._C._current_graph_task_id() >= 0
        or torch.distributed.is_initialized()
    ):
        return False
    _C.sync()
    tensors = _device_tensors()
    if not all(map(_can_move, tensors)) or any(map(_awaits_backward, tensors)):
        return False
    aliases = collections.defaultdict(list)
    for tensor in tensors:
        aliases[tensor.untyped_storage()._cdata].append(tensor)
    if not all(_C.has_contents(group[0]) for group in aliases.values()):
        return False
    for group in aliases.values():
        _move_aliases(group)
    return True
