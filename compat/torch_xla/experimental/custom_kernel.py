"""Flash attention, the only supported Pallas kernel. It runs as the device's fused attention."""

from typing import Any

import torch
import torch.nn.functional as F

from torch_xla import _unsupported

__getattr__ = _unsupported.missing_names(__name__)


def flash_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool = False,
    q_segment_ids: torch.Tensor | None = None,
    kv_segment_ids: torch.Tensor | None = None,
    sm_scale: float = 1.0,
    *,
    ab: torch.Tensor | None = None,
    partition_spec: Any = None,
    mesh: Any = None,
) -> torch.Tensor:
    """softmax((q k' + ab) * sm_scale) v on [batch, heads, tokens, dim], within each segment."""
    if (q_segment_ids is None) != (kv_segment_ids is None):
        raise ValueError("q_segment_ids and kv_segment_ids go together")
    if ab is None and q_segment_ids is None:
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=sm_scale)
    mask = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device)
    if causal:
        mask = mask.tril()
    if q_segment_ids is not None and kv_segment_ids is not None:
        mask = mask & (q_segment_ids[:, None, :, None] == kv_segment_ids[:, None, None, :])
    if ab is not None:
        mask = torch.where(mask, ab * sm_scale, -torch.inf).to(q.dtype)
    return F.scaled_dot_product_attention(q, k, v, mask, scale=sm_scale)
