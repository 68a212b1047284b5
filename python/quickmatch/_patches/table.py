"""A row of the table of patches, and what the rows share."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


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


def row(target: str, reason: str, on_import: bool = True) -> Callable[[Callable[..., None]], Patch]:
    def add_row(apply: Callable[..., None]) -> Patch:
        PATCHES[apply.__name__] = Patch(target, reason, apply, on_import)
        return PATCHES[apply.__name__]

    return add_row


def wraps(owner: object, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces `owner.name` with a function that takes the original as its first argument."""

    def install(replacement: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, patched)

    return install


def is_on_device(value: object) -> bool:
    return isinstance(value, Tensor) and value.device.type == "xla"


def is_plain_device_tensor(tensor: Tensor) -> bool:
    is_dense = tensor.device.type == "xla" and tensor.layout is torch.strided
    return is_dense and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
