"""Reads allowed_fallbacks.txt and quick_checks.txt."""

import re
from collections.abc import Iterator
from pathlib import Path

import torch

from quickmatch_autoload import TORCH_RELEASE
from scripts.releases import RELEASES

SPARSE = "it takes or gives a sparse tensor"  # whether or not dense ones have a lowering
NO_LOWERING = "it has no lowering"
# The lists name this release's operators and samples. An older one lacks some of them.
IS_NEWEST_RELEASE = RELEASES[-1] == TORCH_RELEASE


def lines_of(name: str) -> Iterator[str]:
    for line in Path(__file__).with_name(name).read_text().splitlines():
        if line and not line.startswith("#"):
            yield line


def allowed_fallbacks() -> set[tuple[str, str]]:
    """Each operator that may fall back, paired with each reason for which it may."""
    allowed = set()
    if hasattr(torch.ops.aten, "cholesky"):  # only the older releases have it
        allowed = {("cholesky", NO_LOWERING), ("cholesky.out", NO_LOWERING)}
    for line in lines_of("allowed_fallbacks.txt"):
        if heading := re.fullmatch(r"\[(.*)\]", line):
            reason = heading[1]
        else:
            allowed |= {(operator, reason) for operator in line.split()}
    return allowed


def quick_checks() -> dict[str, list[str]]:
    """The labels of the chosen checks of each entry."""
    pairs = (line.split(": ") for line in lines_of("quick_checks.txt"))
    return {entry: labels.split(", ") for entry, labels in pairs}
