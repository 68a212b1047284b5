"""One argument or result of an exported module, as the manifest lists it."""

import dataclasses
from typing import Literal, Self

from torch import Tensor

Role = Literal["weight", "input", "output", "check"]


@dataclasses.dataclass(frozen=True)
class Entry:
    name: str
    role: Role
    dtype: str  # as NumPy and JAX name it
    # A dynamic size is the name of a dimension in an argument, and None in a result.
    shape: tuple[int | str | None, ...]

    @classmethod
    def of(cls, name: str, role: Role, tensor: Tensor) -> Self:
        return cls(name, role, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
