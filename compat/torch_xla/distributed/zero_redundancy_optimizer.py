"""`quickmatch.distributed.ZeroOptimizer`, with PyTorch/XLA's arguments and defaults."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, ParamsT

from quickmatch.distributed import ZeroOptimizer
from quickmatch.distributed.group import wide_dtype
from torch_xla.core._replicas import Groups, own_group

# These choose how XLA lays out and combines collectives, and must not reach the base optimizer.
_TUNING = ("pin_layout", "bucket_cap_mb_all_gather", "bucket_cap_mb_reduce_scatter")


class ZeroRedundancyOptimizer(ZeroOptimizer):
    def __init__(
        self,
        params: ParamsT,
        optimizer_class: Callable[..., Optimizer],
        optimizer_dtype: torch.dtype | None = None,
        grad_clipping: bool = True,
        max_norm: float | None = None,
        sharding_groups: Groups = None,
        grad_norm_groups: Groups = None,
        lazy_init: bool = False,
        save_master_weights: bool = False,
        use_grad_acc_hook: bool = False,
        higher_cc_precision: bool = False,  # half types are summed in float32 in any case
        **defaults: Any,
    ) -> None:
        self._sharding_groups, self._is_lazy = sharding_groups, lazy_init
        self.save_master_weights = save_master_weights  # they are saved in any case
        super().__init__(
            params,
            optimizer_class,
            max_norm=(1.0 if max_norm is None else max_norm) if grad_clipping else None,
            dtype=optimizer_dtype,
            norm_group=own_group(grad_norm_groups) if grad_norm_groups else None,
            **{name: value for name, value in defaults.items() if name not in _TUNING},
        )
        if use_grad_acc_hook:
            for parameter in self._parameters():  # microbatches then add up without rounding
                parameter.grad_dtype = optimizer_dtype or wide_dtype(parameter.dtype)

    def _start(self) -> None:
        if not self._is_lazy:
            self.init_zero()

    def init_zero(self) -> None:
        """Shards the parameters. With `lazy_init`, call this before the first step."""
        if not self.inited:
            self.group = own_group(self._sharding_groups)
            super()._start()

    @property
    def inited(self) -> bool:
        return self._base is not None

    @property
    def sharding_groups(self) -> Groups:
        return self._sharding_groups or [list(self.group.ranks)]

    @sharding_groups.setter
    def sharding_groups(self, groups: Groups) -> None:
        if self.inited:
            raise RuntimeError("the parameters are already sharded: pass lazy_init=True")
        self._sharding_groups = groups

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.init_zero()
        super().load_state_dict(state_dict)
