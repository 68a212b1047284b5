"""Saves a checkpoint every so many steps, each in a folder named by its step."""

import collections
import copy
import os
import shutil
import signal
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from quickmatch import distributed
from torch_xla.core import xla_model
from torch_xla.experimental.distributed_checkpoint.planners import SPMDLoadPlanner


class CheckpointManager:
    """With `chkpt_on_preemption`, SIGTERM asks for a checkpoint, and does not end the process.

    `max_to_keep` of 0 keeps all. A folder counts only once its checkpoint is whole.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        save_interval: int,
        max_to_keep: int | None = 0,
        max_pending_async: int = 1,
        num_of_threads: int = 1,
        process_group: Any = None,
        chkpt_on_preemption: bool = True,
    ) -> None:
        if min(save_interval, max_pending_async) < 1 or (max_to_keep or 0) < 0:
            raise ValueError(
                "save_interval and max_pending_async must be positive, and max_to_keep not negative"
            )
        if "://" in os.fspath(path):
            raise ValueError(f"{path} is a URL, but checkpoints go to a folder: mount it")
        self.base_path, self.save_interval, self.max_to_keep = path, save_interval, max_to_keep
        self._max_pending, self._threads, self._group = (
            max_pending_async,
            num_of_threads,
            process_group,
        )
        self._writer = ThreadPoolExecutor(1, "checkpoints")
        self._pending: collections.deque[Future[None]] = collections.deque()
        self._was_signalled, self._preempted_step = False, -1
        if chkpt_on_preemption and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_was_signalled", True))

    def _folder(self, step: int) -> Path:
        return Path(self.base_path) / str(step)

    def all_steps(self) -> list[int]:
        names = (each.parent.name for each in Path(self.base_path).glob("*/.metadata"))
        return sorted(int(name) for name in names if name.isdecimal())

    def reached_preemption(self, step: int) -> bool:
        """Whether this is the first step, on any rank, since SIGTERM."""
        is_signalled = self._was_signalled
        if distributed.world_size() > 1:
            is_signalled = bool(distributed.all_reduce(torch.tensor(is_signalled), "or"))
        if is_signalled and self._preempted_step < 0:
            self._preempted_step = step
        return step == self._preempted_step

    def should_save(self, step: int) -> bool:
        return self.reached_preemption(step) or step % self.save_interval == 0

    def _write(self, step: int, state_dict: dict[str, Any]) -> None:
        dcp.save(
            state_dict,
            storage_writer=dcp.FileSystemWriter(self._folder(step), thread_count=self._threads),
            process_group=self._group,
            no_dist=distributed.world_size() == 1,
        )
        if self.max_to_keep and distributed.rank() == 0:
            others = [each for each in self.all_steps() if each != step]
            for old in others[: max(0, len(others) + 1 - self.max_to_keep)]:
                (self._folder(old) / ".metadata").unlink()
                shutil.rmtree(self._folder(old))

    def save(self, step: int, state_dict: dict[str, Any], force: bool = False) -> bool:
        if is_due := force or self.should_save(step):
            self.join()
            self._write(step, state_dict)
        return is_due

    def save_async(self, step: int, state_dict: dict[str, Any], force: bool = False) -> bool:
        """Copies the state to the host, and writes it on another thread. Several ranks wait."""
        if distributed.world_size() > 1:
            return self.save(step, state_dict, force)
        if is_due := force or self.should_save(step):
            while len(self._pending) >= self._max_pending:
                self._pending.popleft().result()
            snapshot = copy.deepcopy(xla_model._maybe_convert_to_cpu(state_dict))
            self._pending.append(self._writer.submit(self._write, step, snapshot))
        return is_due

    def restore(self, step: int, state_dict: dict[str, Any]) -> None:
        """Loads in place. Call `load_state_dict` afterwards, for what is not a tensor."""
        self.join()
        if step not in (steps := self.all_steps()):
            raise FileNotFoundError(f"{self.base_path} has checkpoints of {steps}, not of {step}")
        dcp.load(
            state_dict,
            checkpoint_id=self._folder(step),
            planner=SPMDLoadPlanner(),
            process_group=self._group,
            no_dist=distributed.world_size() == 1,
        )

    def join(self) -> None:
        """Waits for the checkpoints that are being written, and raises their errors."""
        while self._pending:
            self._pending.popleft().result()
