"""PyTorch's own test databases, against eager. The sweep forks, so it gets a fresh process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from conformance.oracle import assert_agrees


def sweep(*arguments):
    result = subprocess.run(
        [sys.executable, "-m", "tests.conformance", *arguments],
        cwd=Path(__file__).parent.parent,
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    print(result.stdout)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "fault",
    [
        lambda y: y * 1.0001,
        lambda y: y.double(),
        lambda y: y.t().contiguous().t(),
        lambda y: y.masked_fill(y > 50, torch.nan),
    ],
)
def test_the_comparison_notices_a_small_fault(fault):
    def program(place):
        y = place(torch.arange(6.0).view(2, 3)).exp()
        return fault(y) if place.device == "xla" else y

    with pytest.raises(AssertionError):
        assert_agrees(program, strides=True)


def test_a_slice_of_the_entries_agrees_with_eager():
    sweep("--samples=2", "--every=11")


@pytest.mark.slow
def test_every_entry_agrees_with_eager():
    sweep()
