"""Types that no mode sees being called. The program gets stand-ins, and libraries the originals."""

import sys
import types
from typing import Any

import torch

from quickmatch._auto import mode
from quickmatch._auto.placement import DEVICE, is_cuda, is_for_cuda, is_programs, state

_ELEMENTS = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


def show_the_program(module: types.ModuleType, members: dict[str, Any]) -> None:
    def member(name: str) -> property:
        return property(
            lambda _: members[name] if is_programs(sys._getframe(1)) else vars(module)[name],
            lambda _, value: vars(module).update({name: value}),
        )

    module.__class__ = type("module", (type(module),), {name: member(name) for name in members})


def tensor_types(module: str) -> dict[str, type]:
    """Such as torch.FloatTensor, or with the module torch.cuda, torch.cuda.FloatTensor."""
    on_cuda = module == "torch.cuda"

    class TensorType(type):
        def __instancecheck__(cls: Any, value: Any) -> bool:
            is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
            return is_dense and value.dtype == cls.dtype and is_for_cuda(value) == on_cuda

        def __call__(cls: Any, *args: Any, **kwargs: Any) -> Any:
            is_alias = len(args) == 1 and isinstance(args[0], cls)
            if is_alias:
                return args[0][...]
            with mode.paused():
                made = vars(torch)[cls.__name__](*args, **kwargs)
            return made.cuda() if on_cuda else made

    def tensor_type(name: str) -> type:
        members = {"__module__": module, "is_cuda": on_cuda, "dtype": vars(torch)[name].dtype}
        return TensorType(name, (), members)

    return {f"{each}Tensor": tensor_type(f"{each}Tensor") for each in _ELEMENTS}


def _set_default_tensor_type(kind: Any) -> None:
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    vars(torch)["set_default_tensor_type"](name.replace(".cuda", ""))
    torch.set_default_device("cuda" if "cuda" in name else None)


def install() -> None:
    original: Any = torch.Generator

    class GeneratorType(type):
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, original)

        def __call__(cls, device: Any = "cpu") -> Any:
            generator = original(DEVICE if is_cuda(device) else device)
            state.needs_device |= generator.device.type == "xla"
            return generator

    members = {
        **tensor_types("torch"),
        "Generator": GeneratorType("Generator", (), {"__module__": "torch"}),
        "set_default_tensor_type": _set_default_tensor_type,
    }
    show_the_program(torch, members)
