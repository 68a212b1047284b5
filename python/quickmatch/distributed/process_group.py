"""The `xla` backend of torch.distributed. Importing this registers it, and `xla://`.

A call on device tensors is only recorded, so its Work is complete at once, and reading the result
runs the graph. A call on CPU tensors runs the pending operations, and waits.
"""

# The stubs overload each method for conveniences that torch.distributed does not use.
# mypy: disable-error-code="override"

import functools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Backend, _create_work_from_future

from quickmatch import _C, _torch_releases
from quickmatch.distributed import job
from quickmatch.distributed.buckets import all_reduce_, broadcast_, pack, unpack
from quickmatch.distributed.collectives import barrier
from quickmatch.distributed.group import Group

_OPS = {
    "SUM": "sum",
    "AVG": "sum",
    "PRODUCT": "mul",
    "MIN": "min",
    "MAX": "max",
    "BAND": "and",
    "BOR": "or",
    "BXOR": "xor",
}


def _done(result: Any) -> dist.Work:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


@torch.no_grad()
def _fill(outputs: Sequence[Tensor], flat: Tensor) -> dist.Work:
    if (room := sum(_counts(outputs))) != flat.numel():
        raise ValueError(f"the output has {room} elements, and the result has {flat.numel()}")
    for output, part in zip(outputs, unpack(flat, outputs), strict=True):
        output.copy_(part)
    return _done(list(outputs))


def _counts(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


class _Receipt(dist.Work):
    """A receive is recorded when it is waited for, since the graph stops there until it is done."""

    def __init__(self, posted: "deque[_Receipt]", receive: Callable[[], None], source: int) -> None:
        super().__init__()
        self._posted, self._receive, self._source = posted, receive, source
        posted.append(self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        while any(each is self for each in self._posted):  # messages arrive in the order of posting
            self._posted.popleft()._receive()
        return True

    def is_completed(self) -> bool:
        return self.wait()

    def source_rank(self) -> int:
        return self._source

    _source_rank = source_rank


class _Backend(Backend):
    """PyTorch keeps a group's name and capabilities in its backends, so it needs one."""

    def getBackendName(self) -> str:
        return "xla"


@_torch_releases.with_old_collective_names
class ProcessGroupXla(dist.ProcessGroup):
    def __init__(self, store: dist.Store, group: Group) -> None:
        place = group.index, group.size
        self._backend = _torch_releases.start_process_group(self, store, _Backend, *place)
        self._group = group
        self._receipts: dict[tuple[int, int], deque[_Receipt]] = defaultdict(deque)
        self._set_default_backend(self.BackendType.CUSTOM)
        for device in ("cpu", "xla"):
            self._register_backend(torch.device(device), self.BackendType.CUSTOM, self._backend)

    def getBackendName(self) -> str:
        return "xla"

    def _reduction(self, options: Any) -> tuple[str, float]:
        name = options.reduceOp.op.name if options else "SUM"
        if name == "PREMUL_SUM":
            return "sum", float(options.reduceOp.__getstate__()[1])
        if name not in _OPS:
            raise NotImplementedError(f"the xla backend does not have the reduction {name}")
        return _OPS[name], 1 / self._group.size if name == "AVG" else 1

    def _at(self, index: int, count: int) -> list[int]:
        return [count * (each == index) for each in range(self._group.size)]

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        all_reduce_(tensors, *self._reduction(opts), self._group)
        return _done(tensors)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        is_root = opts.rootRank == self._group.index
        self.allreduce(tensors if is_root else [t.detach().clone() for t in tensors], opts)
        return _done(tensors)

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        broadcast_(tensors, self._group.ranks[opts.rootRank if opts else 0], self._group)
        return _done(tensors)

    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        for parts, own in zip(outputs, inputs, strict=True):
            _fill(parts, self._group.all_gather(own, _counts(parts), "into a list"))
        return _done([part for parts in outputs for part in parts])

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        return self.allgather([list(parts) for parts in zip(*outputs, strict=True)], inputs)

    def all_gather_single(self, output: Tensor, own: Tensor, opts: Any = None) -> dist.Work:
        counts = [own.numel()] * self._group.size
        return _fill([output], self._group.all_gather(own, counts, str([own.numel()])))

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        for output, own in zip(outputs, inputs, strict=True):
            self.all_gather_single(output, own)
        return _done(outputs)

    def _reduce_chunks(
        self, output: Tensor, flat: Tensor, counts: list[int], opts: Any
    ) -> dist.Work:
        op, scale = self._reduction(opts)
        result = self._group.reduce_scatter(flat, op, counts, str([sum(counts)]))
        return _fill([output], result * scale if scale != 1 else result)

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> dist.Work:
        for output, parts in zip(outputs, inputs, strict=True):
            self._reduce_chunks(output, pack(parts), _counts(parts), opts)
        return _done(outputs)

    def reduce_scatter_single(self, output: Tensor, whole: Tensor, opts: Any = None) -> dist.Work:
        return self._reduce_chunks(output, whole, self._chunk_sizes(whole.reshape(-1), []), opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        for output, whole in zip(outputs, inputs, strict=True):
            self.reduce_scatter_single(output, whole, opts)
        return _done(outputs)

    def _chunk_sizes(self, tensor: Tensor, rows: Sequence[int]) -> list[int]:
        """The number of elements for each rank. If `rows` is empty, the shares are equal."""
        rows = rows or [len(tensor) // self._group.size] * self._group.size
        if sum(rows) != len(tensor):
            raise ValueError(f"{len(tensor)} rows do not split into {list(rows)}")
        return [count * math.prod(tensor.shape[1:]) for count in rows]

    def all_to_all_single(
        self, output: Tensor, own: Tensor, receives: list[int], sends: list[int], opts: Any = None
    ) -> dist.Work:
        sizes = self._chunk_sizes(own, sends), self._chunk_sizes(output, receives)
        return _fill([output], self._group.all_to_all(own, *sizes, "by rows"))

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> dist.Work:
        sizes = _counts(inputs), _counts(outputs)
        return _fill(outputs, self._group.all_to_all(pack(inputs), *sizes, "from a list"))

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> dist.Work:
        (own,), root = inputs, opts.rootRank
        parts = outputs[0] if root == self._group.index else []
        sizes = self._at(root, own.numel()), _counts(parts) or self._at(root, 0)
        return _fill(parts, self._group.all_to_all(own, *sizes, f"to {root}", "gather"))

    def gather_single(self, output: Tensor, own: Tensor, opts: Any) -> dist.Work:
        is_root = opts.rootRank == self._group.index
        counts = [own.numel() * is_root] * self._group.size
        sends = self._at(opts.rootRank, own.numel())
        flat = self._group.all_to_all(own, sends, counts, f"to {opts.rootRank}", "gather")
        return _fill([output], flat)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> dist.Work:
        (own,), root = outputs, opts.rootRank
        parts = inputs[0] if root == self._group.index else []
        sizes = _counts(parts) or self._at(root, 0), self._at(root, own.numel())
        flat = pack(parts or [own.new_empty(0)])
        return _fill(outputs, self._group.all_to_all(flat, *sizes, f"from {root}", "scatter"))

    def barrier(self, opts: Any = None) -> dist.Work:
        barrier(self._group)
        return _done([])

    def send(self, tensors: list[Tensor], target: int, tag: int = 0) -> dist.Work:
        message = self._messages_with(target, tag)
        for tensor in tensors:
            message(tensor, True)
            if tensor.is_cpu:
                _C.run_pending_collectives()
        return _done(tensors)

    def recv(self, tensors: list[Tensor], source: int, tag: int = 0) -> dist.Work:
        message = self._messages_with(source, tag)

        def receive() -> None:
            for tensor in tensors:
                _fill([tensor], message(tensor, False))

        return _Receipt(self._receipts[source, tag], receive, source)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> dist.Work:
        raise NotImplementedError("the xla backend needs to know the source of a message")

    def _messages_with(self, index: int, tag: int) -> Callable[[Tensor, bool], Tensor]:
        """All groups' messages use the whole job's connections, which are made at its start."""
        if index == self._group.index:
            raise ValueError("a rank cannot send to itself")
        everyone = Group(timeout=self._group.timeout)
        return functools.partial(
            everyone.message, peer=self._group.ranks[index], channel=f"{self.group_name} {tag}"
        )


def _create(options: Any, _: object) -> ProcessGroupXla:
    ranks = options.global_ranks_in_group
    if not ranks and options.group_size > 1:  # the default group
        place = options.group_rank, options.group_size
        own = job.join() if job.is_rank() else job.join(options.store, *place)
        if place != (own.rank, own.size):
            raise ValueError(
                f"this process is rank {own.rank} of {own.size}, and not {place[0]} of {place[1]}"
            )
        everyone = Group(timeout=options.timeout)
        barrier(everyone)
        own.communicator(everyone.ranks).open_mailbox()
    members = ranks or (None if options.group_size > 1 else [job.rank()])
    return ProcessGroupXla(options.store, Group(members, options.timeout))


def ensure_default() -> None:
    """Starts the default process group, unless the program has."""
    if not dist.is_initialized():
        dist.init_process_group("xla", init_method="xla://")


dist.Backend.register_backend("xla", _create, extended_api=True, devices=["xla", "cpu"])
dist.register_rendezvous_handler("xla", job.rendezvous)
