"""Synthetic data, and small conveniences."""

import functools
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch_xla import _containers, _unsupported

__getattr__ = _unsupported.missing_names(__name__)


class SampleGenerator:
    """A loader that gives the same batch `sample_count` times."""

    def __init__(self, data: Any, sample_count: int) -> None:
        self._data, self._sample_count = data, sample_count

    def __iter__(self) -> Iterator[Any]:
        return itertools.repeat(self._data, self._sample_count)

    def __len__(self) -> int:
        return self._sample_count


class FnDataGenerator:
    """A loader of `count` pairs `(x, func(x))`, with `x = gen_tensor(batch_size, *dims)`."""

    def __init__(
        self,
        func: Callable[[Any], Any],
        batch_size: int,
        gen_tensor: Callable[..., Any],
        dims: Sequence[int] | None = None,
        count: int = 1,
    ) -> None:
        self._make = functools.partial(gen_tensor, batch_size, *dims or [1])
        self._target, self._count = func, count

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        for _ in range(self._count):
            yield (x := self._make()), self._target(x)

    def __len__(self) -> int:
        return self._count


def as_list(t: Any) -> Any:
    return t if isinstance(t, tuple | list) else [t]


def getenv_as(name: str, type: Callable[[Any], Any], defval: Any = None) -> Any:
    if name not in os.environ:
        return defval
    return type(int(os.environ[name]) if type is bool else os.environ[name])


def check_env_flag(name: str, default: str = "") -> bool:
    text = os.environ.get(name, default)
    return int(text) > 0 if text.isdecimal() else text == "true"


def for_each_instance_rewrite(
    value: Any, select_fn: Callable[[Any], bool], fn: Callable[[Any], Any]
) -> Any:
    """A copy of nested containers, with `fn` applied to whatever `select_fn` chooses."""
    return _containers.map_selected(select_fn, fn, value)


def for_each_instance(value: Any, select_fn: Callable[[Any], bool], fn: Callable[..., Any]) -> None:
    _containers.map_selected(select_fn, lambda each: (fn(each), each)[1], value)


def eprint(*args: Any, **kwargs: Any) -> None:
    print(*args, file=sys.stderr, **kwargs)


def get_print_fn(debug: bool | None = None) -> Callable[..., None]:
    is_on = getenv_as("DEBUG", bool) if debug is None else debug
    return eprint if is_on else lambda *args, **kwargs: None


class TimedScope:
    """Prints `msg` and the block's time, unless `set_error` is called in it."""

    def __init__(self, msg: str = "", printfn: Callable[..., None] | None = eprint) -> None:
        self._message, self._print, self._error = msg, printfn or get_print_fn(), None

    def __enter__(self) -> "TimedScope":
        self._start = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        if self._error is None:
            self._print(f"{self._message}{1e3 * (time.perf_counter() - self._start):.3f}ms")

    def set_error(self, error: Any) -> None:
        self._error = error
