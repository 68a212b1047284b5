"""On a machine with no GPU, the device answers the program's own calls to `torch.cuda`.

Libraries still find that there is no GPU, since they would go on to load its kernels.
"""

import contextlib
import functools
import types
from typing import Any

import torch

from quickmatch import _C, backends, xla
from quickmatch._auto import mode
from quickmatch._auto.placement import DEVICE, become_explicit, is_cuda, state
from quickmatch._auto.stand_ins import show_the_program, tensor_types
from quickmatch_autoload import restore_storage


def _of_the_device(function: Any) -> Any:
    return functools.wraps(function)(lambda device=None: function())


def _stand_ins(is_available: bool) -> dict[str, Any]:
    properties = types.SimpleNamespace(
        name="Quickmatch", total_memory=_C.memory_limit(), major=0, minor=0
    )
    answers = {
        "current_device": 0,
        "set_device": None,
        "is_bf16_supported": True,
        "get_device_capability": (properties.major, properties.minor),
        "get_device_properties": properties,
        **({"is_available": True, "device_count": 1} if is_available else {}),
    }
    same = "synchronize current_stream get_rng_state memory_allocated max_memory_allocated"
    return {
        **{name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()},
        **{name: _of_the_device(getattr(xla, name)) for name in same.split()},
        **{name: getattr(xla, name) for name in ("Event", "Stream", "stream", "empty_cache")},
        **tensor_types("torch.cuda"),
        "reset_peak_memory_stats": _of_the_device(xla.reset_peak_memory_stats),
        "memory_reserved": _of_the_device(xla.memory_allocated),
        "max_memory_reserved": _of_the_device(xla.max_memory_allocated),
        "get_device_name": _of_the_device(backends.description),
        "set_rng_state": lambda new_state, device=None: xla.set_rng_state(new_state),
        "device": lambda device: contextlib.nullcontext(),
    }


def _restore(storage: Any, location: str) -> Any:
    if not is_cuda(location):
        return None
    with mode.paused():
        become_explicit()
        return restore_storage(storage, str(DEVICE))


def install(is_available: bool) -> None:
    state.maps_cuda = backends.device_type() == "CUDA" or not _has_gpu()
    if not state.maps_cuda:
        return
    state.needs_device = is_available
    show_the_program(torch.cuda, _stand_ins(is_available))
    torch.serialization.register_package(19, lambda storage: None, _restore)


def _has_gpu() -> bool:
    """This asks NVML, which unlike CUDA itself survives a fork."""
    return torch.cuda.device_count() > 0
