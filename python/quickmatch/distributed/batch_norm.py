"""Batch normalization with statistics that are computed over all ranks' batches."""

import torch
from torch import Tensor, nn

from quickmatch.distributed.collectives import all_gather
from quickmatch.distributed.group import Group, wide_dtype


class SyncBatchNorm(nn.Module):
    """Equal to `nn.BatchNorm` on the global batch. The ranks' batches may differ in size."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        group: Group | None = None,
    ) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum, self.group = num_features, eps, momentum, group
        self.weight = nn.Parameter(torch.ones(num_features))
        self.bias = nn.Parameter(torch.zeros(num_features))
        self.register_buffer("running_mean", torch.zeros(num_features))
        self.register_buffer("running_var", torch.ones(num_features))

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}, momentum={self.momentum}"

    def forward(self, batch: Tensor) -> Tensor:
        if batch.dim() < 2 or batch.size(1) != self.num_features:
            raise ValueError(
                f"expected {self.num_features} features in dimension 1, "
                f"but the batch has the shape {list(batch.shape)}"
            )
        rows = batch.movedim(1, -1).to(wide_dtype(batch.dtype))
        mean, variance = self.running_mean, self.running_var
        if self.training:
            mean, variance = self._statistics(rows.reshape(-1, self.num_features))
        result = (rows - mean) * (self.weight * (variance + self.eps).rsqrt()) + self.bias
        return result.movedim(-1, 1).to(batch.dtype)

    def _statistics(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The global mean and variance. Ranks send centred sums of squares, for accuracy."""
        own_mean = rows.sum(0) / max(len(rows), 1)
        own = [torch.full_like(own_mean, len(rows)), own_mean, (rows - own_mean).square().sum(0)]
        counts, means, squares = all_gather(torch.stack(own)[None], 0, self.group).unbind(1)
        count = counts.sum(0)
        mean = (counts * means).sum(0) / count
        spread = (squares + counts * (means - mean).square()).sum(0)
        with torch.no_grad():
            unbiased = spread / (count - 1).clamp(min=1)
            for running, now in ((self.running_mean, mean), (self.running_var, unbiased)):
                running.lerp_(now.to(running.dtype), self.momentum)
        return mean, spread / count
