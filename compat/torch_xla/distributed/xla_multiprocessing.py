"""Runs a function on each device of this host."""

import fcntl
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from quickmatch import distributed
from quickmatch.distributed.launcher import Ranks

Result = TypeVar("Result")


def spawn(
    fn: Callable[..., object],
    args: Sequence[Any] = (),
    nprocs: int | None = None,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> Ranks | None:
    return distributed.launch(
        fn, args, processes=nprocs, start_method=start_method, join=join, daemon=daemon
    )


def launch(
    fn: Callable[..., object],
    args: Sequence[Any] = (),
    start_method: str = "spawn",
    debug_single_process: bool = False,
) -> None:
    spawn(fn, args, 1 if debug_single_process else None, start_method=start_method)


class MpModelWrapper:
    """Holds a model that is built once, before the ranks start."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def to(self, device: torch.device | str) -> nn.Module:
        return self._model.to(device)


class MpSerialExecutor:
    """Lets one rank of a host at a time run a function, such as a download.

    The lock is on the /proc directory of the ranks' parent. So it also holds between ranks that
    each made the executor while importing the script, is freed if a rank dies, and leaves no file.
    """

    def run(self, fn: Callable[[], Result]) -> Result:
        if distributed.local_world_size() == 1:
            return fn()
        parent = os.open(f"/proc/{os.getppid()}", os.O_RDONLY)
        try:
            fcntl.flock(parent, fcntl.LOCK_EX)
            return fn()
        finally:
            os.close(parent)
