"""A group of ranks, and the primitive collectives from which all the others are built."""

import operator
from collections.abc import Iterable, Sequence
from datetime import timedelta
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from quickmatch.distributed import job

OPS = ("sum", "mul", "min", "max", "and", "or", "xor")
_DEFAULT_SECONDS = 1800.0  # torch.compile cannot trace a timedelta
DEFAULT_TIMEOUT = timedelta(seconds=_DEFAULT_SECONDS)

# Gloo cannot reduce these dtypes, so they are converted first.
_REDUCED_AS = {torch.bool: torch.uint8, torch.int16: torch.int32}
_ON_BOOLEANS = {"sum": "or", "mul": "and"}
_HALVES = (torch.bfloat16, torch.float16)
_FLOATS = (*_HALVES, torch.float32, torch.float64)
_INTEGERS = (*_REDUCED_AS, torch.uint8, torch.int8, torch.int32, torch.int64)


_library = torch.library.Library("quickmatch_distributed", "DEF")
_library.define(
    "collective(Tensor flat, str name, int[] ranks, float timeout, str op, str note, int root,"
    " int[] starts, int[] sends, int[] receives) -> Tensor"
)


def _collective(
    flat: Tensor,
    name: str,
    ranks: Sequence[int],
    timeout: float,
    op: str,
    note: str,
    root: int,
    *parts: Sequence[int],
) -> Tensor:
    """An operator, so that torch.compile can keep it in its graph."""
    to, limit = job.join().communicator(tuple(ranks)), timedelta(seconds=timeout)
    if name == "all_reduce":
        return to.all_reduce(flat, op, note, limit)
    if name == "broadcast":
        return to.broadcast(flat, root, note, limit)
    if name in ("send", "recv"):
        return to.message(flat, name == "send", root, note, limit)
    return to.exchange(name, flat, parts[0], parts[1], parts[2], op, note, limit)


def _fake_collective(flat: Tensor, name: str, *arguments: Any) -> Tensor:
    op, receives = arguments[2], arguments[-1]
    if not receives:
        return flat.new_empty(0 if name == "send" else flat.shape)
    if op:
        return flat.new_empty(receives[0], dtype=wide_dtype(flat.dtype))
    return flat.new_empty(sum(receives))


_library.impl("collective", _collective, "CompositeExplicitAutograd")
_library.impl("collective", _fake_collective, "Meta")


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in _HALVES else dtype


def check_op(op: str, dtype: torch.dtype) -> None:
    if op not in OPS:
        raise ValueError(f"the reduction must be one of {', '.join(OPS)}, but it is {op!r}")
    is_arithmetic = op in ("sum", "mul", "min", "max")
    if not (
        dtype in _INTEGERS
        or (dtype in _FLOATS and is_arithmetic)
        or (dtype in (torch.complex64, torch.complex128) and op == "sum")
    ):
        raise TypeError(f"the reduction {op!r} is not defined for {dtype}")


class Group:
    """An ordered set of ranks, which must include the calling rank. By default, all ranks.

    A group is cheap, and ranks outside it need not create it. Each method records one collective,
    returns a new tensor, and is not differentiable. `note` describes the call: ranks compare
    their notes, and raise an error that quotes them if they differ.
    """

    def __init__(
        self, ranks: Iterable[int] | None = None, timeout: timedelta = DEFAULT_TIMEOUT
    ) -> None:
        everyone = range(job.world_size())
        self.ranks = tuple(everyone if ranks is None else map(operator.index, ranks))
        if len(set(self.ranks)) != len(self.ranks) or any(r not in everyone for r in self.ranks):
            raise ValueError(
                f"a group needs distinct ranks below {len(everyone)}, but got {list(self.ranks)}"
            )
        self.size = len(self.ranks)
        self.index = self.index_of(job.rank())
        self.timeout = timeout
        self._seconds = _DEFAULT_SECONDS if timeout is DEFAULT_TIMEOUT else timeout.total_seconds()

    def __repr__(self) -> str:
        return f"Group({list(self.ranks)})"

    def index_of(self, rank: int) -> int:
        if rank not in self.ranks:
            raise ValueError(f"rank {rank} is not in the group {list(self.ranks)}")
        return self.ranks.index(rank)

    def all_reduce(self, tensor: Tensor, op: str, note: str = "") -> Tensor:
        check_op(op, tensor.dtype)
        if tensor.is_complex():
            parts = torch.view_as_real(tensor.resolve_conj())
            return torch.view_as_complex(self.all_reduce(parts, op, note))
        if tensor.dtype == torch.bool:
            op = _ON_BOOLEANS.get(op, op)
        carried = tensor.to(_REDUCED_AS.get(tensor.dtype, tensor.dtype))
        note = note or str(list(tensor.shape))
        result = self._record("all_reduce", carried, note, op)
        return result.view(tensor.shape).to(tensor.dtype)

    def broadcast(self, tensor: Tensor, root: int, note: str = "") -> Tensor:
        index = self.index_of(root)
        note = f"{note or list(tensor.shape)} from rank {root}"
        # Only the root's value is worth computing.
        source = tensor if index == self.index else tensor.new_empty(tensor.shape)
        return self._record("broadcast", source, note, root=index).view(tensor.shape)

    def all_gather(self, tensor: Tensor, counts: Sequence[int], note: str) -> Tensor:
        """All ranks' elements, flat and in order. Rank i has `counts[i]` of them."""
        starts, sends = [0] * self.size, [tensor.numel()] * self.size
        return self._exchange("all_gather", tensor, starts, sends, counts, "", note)

    def reduce_scatter(self, tensor: Tensor, op: str, counts: Sequence[int], note: str) -> Tensor:
        """Rank i gets the reduction of the i-th chunk, `counts[i]` long, in `wide_dtype`."""
        check_op(op, tensor.dtype)
        receives = [counts[self.index]] * self.size
        starts = list(accumulate(counts[:-1], initial=0))
        result = self._exchange("reduce_scatter", tensor, starts, counts, receives, op, note)
        return result.to(wide_dtype(tensor.dtype))

    def all_to_all(
        self,
        tensor: Tensor,
        sends: Sequence[int],
        receives: Sequence[int],
        note: str,
        name: str = "all_to_all",
    ) -> Tensor:
        """Sends rank i the i-th chunk, of `sends[i]` elements, and gets `receives[i]` from it."""
        starts = list(accumulate(sends[:-1], initial=0))
        return self._exchange(name, tensor, starts, sends, receives, "", note)

    def message(self, tensor: Tensor, is_sent: bool, peer: int, channel: str) -> Tensor:
        """Sends `tensor` without waiting, or receives one like it, flat. It needs a mailbox."""
        source = tensor if is_sent else tensor.new_empty(tensor.shape)
        return self._record(
            "send" if is_sent else "recv", source, channel, root=self.index_of(peer)
        )

    def _exchange(
        self,
        name: str,
        tensor: Tensor,
        starts: Sequence[int],
        sends: Sequence[int],
        receives: Sequence[int],
        op: str,
        note: str,
    ) -> Tensor:
        if self.size == 1 and not sends[0] == receives[0] <= tensor.numel():
            raise ValueError(f"{name} would send {sends[0]} elements and receive {receives[0]}")
        result = self._record(name, tensor, note, op, parts=(starts, sends, receives))
        return result if self.size > 1 else result[: receives[0]]

    def _record(
        self,
        name: str,
        tensor: Tensor,
        note: str,
        op: str = "",
        root: int = 0,
        parts: Sequence[Sequence[int]] = ((), (), ()),
    ) -> Tensor:
        flat = tensor.detach().reshape(-1)
        if self.size == 1:
            return flat.clone()
        # A CPU tensor also goes through the device, to keep its order among pending collectives.
        on_device = flat.to("xla").resolve_conj().resolve_neg().contiguous()
        call = torch.ops.quickmatch_distributed.collective if is_compiling() else _collective
        result = call(on_device, name, self.ranks, self._seconds, op, note, root, *parts)
        return result.to(tensor.device)
