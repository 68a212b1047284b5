"""Finds the tensors that a function takes from outside, and calls it with others in their place."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from quickmatch._placeholders import placeholder


class Substitution:
    """Stands in for the outside tensors of `closure`, and if it is open, for any others."""

    def __init__(self, closure: Sequence[Tensor] = (), stand_ins: Sequence[Tensor] = ()) -> None:
        self.closure, self.stand_ins = list(closure), list(stand_ins)
        self._by_id = {id(old): new for old, new in zip(closure, stand_ins, strict=True)}
        self.is_open = False

    def note_inside(self, values: Iterable[Any]) -> None:
        if self.is_open:
            self._by_id.update((id(each), each) for each in values if isinstance(each, Tensor))

    def __call__(self, tensor: Tensor) -> Tensor:
        if self.is_open and id(tensor) not in self._by_id and tensor.device.type == "xla":
            if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
                raise TypeError(f"a {type(tensor).__name__} has no placeholder")
            stand_in = placeholder(tensor.shape, tensor.dtype, tensor.stride())
            self._by_id.update({id(tensor): stand_in, id(stand_in): stand_in})
            self.closure.append(tensor)
            self.stand_ins.append(stand_in)
        return self._by_id.get(id(tensor), tensor)


class _Current(threading.local):
    substitution: Substitution | None = None  # of the innermost body that is being traced


_current = _Current()


class _Mode(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (substitution := _current.substitution) is None:
            return function(*args, **kwargs or {})
        with suspended():
            args, kwargs = tree_map_only(Tensor, substitution, (args, kwargs or {}))
            result = function(*args, **kwargs)
        substitution.note_inside(tree_leaves(result))
        return result


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Hides a loop's own placeholders from the body that it is nested in."""
    outer, _current.substitution = _current.substitution, None
    try:
        yield
    finally:
        _current.substitution = outer


@contextlib.contextmanager
def substituting(substitution: Substitution) -> Iterator[None]:
    with suspended(), _Mode():
        _current.substitution = substitution
        yield


def resolved(tensors: Iterable[Tensor]) -> list[Tensor]:
    """These tensors, as the body that is being traced, if any, sees them."""
    substitution = _current.substitution or Substitution()
    with suspended():
        return list(map(substitution, tensors))
