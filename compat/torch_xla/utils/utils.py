"""Synthetic data for benchmarks."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch_xla import _unsupported

__getattr__ = _unsupported.missing_names(__name__)


class SampleGenerator:
    """A loader that gives the same batch `sample_count` times."""

    def __init__(self, data: Any, sample_count: int) -> None:
        self._data, self._sample_count = data, sample_count

    def __iter__(self) -> Iterator[Any]:
        return itertools.repeat(self._data, self._sample_count)

    def __len__(self) -> int:
        return self._sample_count
