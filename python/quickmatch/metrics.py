"""Counters and timings for the whole process. docs/device.md lists them."""

from typing import NamedTuple

from quickmatch import _C


class Timing(NamedTuple):
    calls: int
    nanoseconds: float
    samples: list[tuple[float, float]]  # the latest, as (seconds since the epoch, nanoseconds)


def counters() -> dict[str, int]:
    """The counters that are not zero."""
    return _C.counters()


def library_calls() -> dict[str, int]:
    """The fallbacks: how often each operator ran PyTorch's CPU kernel instead of being compiled."""
    return {
        name: count
        for name, count in counters().items()
        if "::" in name and not name.startswith("xla::")
    }


def timings() -> dict[str, Timing]:
    return {name: Timing(*data) for name, data in _C.metrics().items()}


def clear() -> None:
    _C.clear_counters()
    _C.clear_metrics()
