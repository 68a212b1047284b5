"""ZeRO stage 1: each rank updates a share of the weights, and holds only that share's state."""

import collections
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim.optimizer import ParamsT

from quickmatch.distributed import zero_state
from quickmatch.distributed.buckets import fingerprint, form_buckets, pack, unpack
from quickmatch.distributed.group import Group, wide_dtype
from quickmatch.distributed.zero_state import StateDict

# These optimizers update each element independently, so a parameter may be split anywhere.
ELEMENTWISE = (
    optim.ASGD,
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
    optim.SGD,
)


class _Piece:
    """The elements of one parameter that this rank updates.

    The base optimizer sees them as the parameter `shard`. Between steps, `shard` holds values only
    if it is a master copy in another dtype.
    """

    def __init__(self, parameter: Tensor, start: int, stop: int, dtype: torch.dtype) -> None:
        self.parameter, self.start, self.stop = parameter, start, stop
        shape = zero_state.piece_shape(parameter.shape, start, stop)
        self.shard = nn.Parameter(parameter.new_empty(shape, dtype=dtype))
        self.has_master = False
        if parameter.requires_grad and dtype != parameter.dtype:
            self.fill()

    def weights(self) -> Tensor:
        return self.parameter.detach().reshape(-1)[self.start : self.stop].view(self.shard.shape)

    def fill(self) -> None:
        weights, master = self.weights(), self.shard.data
        if self.has_master:
            # Weights that were changed from outside, as by load_state_dict, replace the masters.
            master.copy_(torch.where(master.to(weights.dtype) == weights, master, weights))
        else:
            self.shard.data = weights.to(master.dtype, copy=True)
            self.has_master = master.dtype != weights.dtype

    def release(self) -> None:
        self.shard.grad = None
        if not self.has_master:
            self.shard.data = self.shard.new_empty(self.shard.shape)


@dataclass
class _Bucket:
    """Parameters that are flattened, concatenated and split into one chunk for each rank."""

    parameters: list[Tensor]
    counts: list[int]
    pieces: list[_Piece]


class ZeroOptimizer(optim.Optimizer):
    """Averages the gradients over `group`, and steps `optimizer_class(..., **defaults)` in shards.

    `max_norm` clips the averaged gradients as `clip_grad_norm_` does. Their squared norm is also
    summed over `norm_group`, the ranks that hold other parts of the model. `dtype` is the dtype of
    the update: by default float32 for half types, and otherwise the parameter's own. A parameter
    is split between ranks only if the optimizer is `elementwise`, which is detected for PyTorch's
    optimizers. Otherwise each parameter belongs to one rank.
    """

    def __init__(
        self,
        params: ParamsT,
        optimizer_class: Callable[..., optim.Optimizer],
        *,
        max_norm: float | None = None,
        dtype: torch.dtype | None = None,
        elementwise: bool | None = None,
        group: Group | None = None,
        norm_group: Group | None = None,
        **defaults: Any,
    ) -> None:
        if optimizer_class is optim.LBFGS:
            raise ValueError("LBFGS couples all parameters, so its state cannot be sharded")
        if max_norm is not None and not max_norm > 0:
            raise ValueError(f"max_norm must be above 0, but it is {max_norm}")
        if dtype is not None and not dtype.is_floating_point:
            raise TypeError(f"the optimizer's dtype must be a floating type, but it is {dtype}")
        self.optimizer_class, self.max_norm, self.dtype = optimizer_class, max_norm, dtype
        self.elementwise = optimizer_class in ELEMENTWISE if elementwise is None else elementwise
        self.group, self.norm_group = group or Group(), norm_group
        self.grad_norm: Tensor | None = None  # of the last step, before clipping
        self._base: optim.Optimizer | None = None
        self._buckets: list[_Bucket] = []
        self._pieces: dict[Tensor, _Piece] = {}
        self._owned: collections.Counter[tuple[bool, int]] = collections.Counter()
        super().__init__(params, defaults)
        self._start()

    @property
    def base_optimizer(self) -> optim.Optimizer:
        """The optimizer of this rank's shards."""
        if self._base is None:
            raise RuntimeError("the parameters have not been sharded yet")
        return self._base

    def _start(self) -> None:
        self._base = self.optimizer_class(self._shard(self.param_groups), **self.defaults)
        self.defaults = dict(self._base.defaults)  # schedulers look for momentum here
        _copy_settings(self._base.param_groups, self.param_groups)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self._base is not None:
            self._base.add_param_group(self._shard(self.param_groups[-1:])[0])

    def _shard(self, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Assigns the parameters to ranks, and returns the groups with this rank's shards."""
        parameters = [parameter for each in groups for parameter in each["params"]]
        for members in form_buckets(
            parameters, lambda p: (p.device, p.dtype, p.requires_grad), lambda p: p.nbytes
        ):
            bucket = self._split_evenly(members) if self.elementwise else self._keep_whole(members)
            start = sum(bucket.counts[: self.group.index])
            stop = start + bucket.counts[self.group.index]
            for parameter in bucket.parameters:
                first, last = max(start, 0), min(stop, parameter.numel())
                if first < last:
                    piece = _Piece(parameter, first, last, self._dtype_for(parameter))
                    bucket.pieces.append(self._pieces.setdefault(parameter, piece))
                start, stop = start - parameter.numel(), stop - parameter.numel()
            self._buckets.append(bucket)
        return [
            {
                **_settings(each),
                "params": [self._pieces[p].shard for p in each["params"] if p in self._pieces],
            }
            for each in groups
        ]

    def _dtype_for(self, parameter: Tensor) -> torch.dtype:
        if self.dtype is None or parameter.is_complex():
            return wide_dtype(parameter.dtype)
        return self.dtype

    def _split_evenly(self, parameters: list[Tensor]) -> _Bucket:
        share, rest = divmod(sum(p.numel() for p in parameters), self.group.size)
        return _Bucket(parameters, [share + (i < rest) for i in range(self.group.size)], [])

    def _keep_whole(self, parameters: list[Tensor]) -> _Bucket:
        """Gives each parameter, the largest first, to the rank with the fewest elements so far."""
        shares: list[list[Tensor]] = [[] for _ in range(self.group.size)]
        trained = parameters[0].requires_grad
        for parameter in sorted(parameters, key=lambda p: -p.numel()):
            owner = min(range(self.group.size), key=lambda index: self._owned[trained, index])
            self._owned[trained, owner] += parameter.numel()
            shares[owner].append(parameter)
        counts = [sum(p.numel() for p in share) for share in shares]
        return _Bucket([p for share in shares for p in share], counts, [])

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        base = self.base_optimizer
        _copy_settings(self.param_groups, base.param_groups)
        buckets = [b for b in self._buckets if any(p.grad is not None for p in b.parameters)]
        if not buckets:
            return loss
        missing = [p.grad is None for bucket in self._buckets for p in bucket.parameters]
        note = f"in a ZeRO step, the gradients {fingerprint(missing)}"

        gradients = [self._mean_gradient(bucket, note) for bucket in buckets]
        if self.max_norm is not None:
            gradients = self._clipped(gradients, self.max_norm)
        try:
            for bucket, flat in zip(buckets, gradients, strict=True):
                parts = unpack(flat, [piece.shard for piece in bucket.pieces])
                for piece, part in zip(bucket.pieces, parts, strict=True):
                    if piece.parameter.grad is not None:
                        piece.fill()
                        piece.shard.grad = part.to(piece.shard.dtype)
            base.step(**options)
            weights = [self._all_weights(bucket, note) for bucket in buckets]
        finally:
            for piece in self._pieces.values():
                piece.release()
        for bucket, flat in zip(buckets, weights, strict=True):
            for parameter, new in zip(
                bucket.parameters, unpack(flat, bucket.parameters), strict=True
            ):
                if parameter.grad is not None:
                    parameter.copy_(new)
        _copy_settings(base.param_groups, self.param_groups)
        return loss

    def _mean_gradient(self, bucket: _Bucket, note: str) -> Tensor:
        flat = pack([torch.zeros_like(p) if p.grad is None else p.grad for p in bucket.parameters])
        return self.group.reduce_scatter(flat, "sum", bucket.counts, note) / self.group.size

    def _clipped(self, gradients: list[Tensor], max_norm: float) -> list[Tensor]:
        squared = functools.reduce(torch.add, [each.abs().square().sum() for each in gradients])
        for ranks in filter(None, (self.group, self.norm_group)):
            squared = ranks.all_reduce(squared, "sum", "in a ZeRO step")
        self.grad_norm = squared.sqrt()
        factor = (max_norm / (self.grad_norm + 1e-6)).clamp(max=1)
        return [each * factor for each in gradients]

    def _all_weights(self, bucket: _Bucket, note: str) -> Tensor:
        like = bucket.parameters[0]
        own = [
            piece.weights() if piece.shard.grad is None else piece.shard.to(like.dtype)
            for piece in bucket.pieces
        ]
        return self.group.all_gather(pack(own or [like.new_empty(0)]), bucket.counts, note)

    def _parameters(self) -> list[Tensor]:
        return [parameter for each in self.param_groups for parameter in each["params"]]

    def state_dict(self) -> StateDict:
        """This rank's shard. `consolidate` joins those of all ranks."""
        return self.shard_state()

    def shard_state(self) -> StateDict:
        state = self.base_optimizer.state
        result = {**super().state_dict(), **zero_state.empty_shard()}
        for index, parameter in enumerate(self._parameters()):
            piece = self._pieces.get(parameter)
            start, stop = (piece.start, piece.stop) if piece else (0, 0)
            result["shape_info"][index] = {"shape": [*parameter.shape], "range": [start, stop]}
            if piece and state.get(piece.shard):
                result["base_state"][index] = state[piece.shard]
            if piece and piece.has_master:
                result["sharded_master_weights"][index] = piece.shard.detach()
        return result

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Takes this rank's shard, a consolidated state, or an ordinary optimizer's."""
        self.prepare_load([state_dict])()

    def prepare_load(self, state_dicts: list[StateDict]) -> Callable[[], None]:
        """Finds this rank's share among `state_dicts`, and returns a function that loads it.

        If the state does not match the parameters, this raises and changes nothing.
        """
        parameters = self._parameters()
        shapes = [parameter.shape for parameter in parameters]
        shards = [zero_state.as_shard(each, shapes) for each in state_dicts]
        groups = shards[0]["param_groups"]
        sizes = [[len(each["params"]) for each in all] for all in (groups, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(f"the saved groups have {sizes[0]} parameters, and these {sizes[1]}")
        shares = {
            piece: zero_state.assemble(shards, index, piece.start, piece.stop)
            for index, parameter in enumerate(parameters)
            if (piece := self._pieces.get(parameter))
        }
        return functools.partial(self._load, groups, shares)

    def _load(
        self, groups: list[dict[str, Any]], shares: dict[_Piece, tuple[StateDict, Tensor | None]]
    ) -> None:
        super().load_state_dict({"state": {}, "param_groups": groups})
        base = self.base_optimizer
        _copy_settings(self.param_groups, base.param_groups)
        states = {piece.shard: state for piece, (state, _) in shares.items() if state}
        shards = [shard for each in base.param_groups for shard in each["params"]]
        numbered = {index: states[shard] for index, shard in enumerate(shards) if shard in states}
        base.load_state_dict({**base.state_dict(), "state": numbered})
        for piece, (_, master) in shares.items():
            if master is not None and piece.shard.dtype != piece.parameter.dtype:
                piece.shard.data, piece.has_master = master.to(piece.shard.data), True
            elif piece.has_master:
                piece.shard.data = piece.weights().to(piece.shard.dtype)


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _copy_settings(sources: list[dict[str, Any]], targets: list[dict[str, Any]]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.update(_settings(source))
