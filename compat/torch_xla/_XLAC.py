"""The private functions of PyTorch/XLA that frameworks call."""

from collections.abc import Sequence

import torch

import quickmatch
from torch_xla import _unsupported, backends
from torch_xla.debug import metrics

__getattr__ = _unsupported.missing_names(__name__)

_xla_set_mat_mul_precision = backends.set_mat_mul_precision
_xla_get_mat_mul_precision = backends.get_mat_mul_precision
_xla_metrics_report = metrics.metrics_report
_get_xla_tensors_hlo = quickmatch.dump.hlo
_get_xla_tensors_text = quickmatch.dump.text


def _xla_get_tensor_id(tensor: torch.Tensor) -> int:
    """The identity of the tensor's storage, by which transformers finds tied weights."""
    return tensor.untyped_storage().data_ptr()


def _xla_sync_multi(
    tensors: Sequence[torch.Tensor],
    devices: Sequence[str],
    wait: bool = True,
    sync_xla_data: bool = True,
) -> None:
    """Runs all pending operations, and not only those that `tensors` depend on."""
    if wait:
        torch.xla.synchronize()  # type: ignore[attr-defined]
    else:
        quickmatch.sync()


def _get_xla_sharding_spec(tensor: torch.Tensor) -> str:
    from torch_xla.distributed.spmd.xla_sharded_tensor import sharding_of  # which needs NumPy

    return str(sharding_of(tensor) or "")
