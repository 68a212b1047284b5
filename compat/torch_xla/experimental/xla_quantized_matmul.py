"""A linear layer with int8 or int4 weights, which are scaled by channel or by block."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_xla import _unsupported

__getattr__ = _unsupported.missing_names(__name__)


class XlaQuantizedLinear(torch.nn.Module):
    """Computes with `weight * weight_scaler - zero_point`. An int4 weight takes a byte as well."""

    weight: Tensor
    weight_scaler: Tensor
    zero_point: Tensor | None

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        is_symmetric: bool = False,
        block_size: int = -1,
        int4_weight: bool = False,
        quantize_activation: bool = False,
    ) -> None:
        super().__init__()
        if block_size != -1 and (quantize_activation or input_dim % block_size):
            raise ValueError("blocks must divide the input, and take no quantized activations")
        self.input_dim, self.output_dim, self.block_size = input_dim, output_dim, block_size
        self.is_symmetric, self.int4_weight = is_symmetric, int4_weight
        self.quantize_activation = quantize_activation
        blocks = [] if block_size == -1 else [input_dim // block_size]
        shape = [*blocks, block_size, output_dim] if blocks else [output_dim, input_dim]
        self.register_buffer("weight", torch.zeros(shape, dtype=torch.int8))
        self.register_buffer("weight_scaler", torch.zeros(*blocks, output_dim))
        self.register_buffer("zero_point", None if is_symmetric else self.weight_scaler.clone())

    def load_quantized_weight(
        self, weight: Tensor, weight_scaler: Tensor, zero_point: Tensor | None = None
    ) -> None:
        """By channel, the weight is [out, in]. By block, it is [blocks, block size, out]."""
        if weight.dtype != torch.int8 or weight.shape != self.weight.shape:
            raise ValueError(f"the weight must be an int8 tensor of {list(self.weight.shape)}")
        for name, each in (("weight_scaler", weight_scaler), ("zero_point", zero_point)):
            if each is not None and each.shape != self.weight_scaler.shape:
                raise ValueError(f"{name} must have the shape {list(self.weight_scaler.shape)}")
        self.weight, self.weight_scaler, self.zero_point = weight, weight_scaler, zero_point

    def forward(self, x: Tensor) -> Tensor:
        if self.block_size != -1:
            weight = self.weight.to(x.dtype) * self.weight_scaler[:, None]
            if self.zero_point is not None:
                weight = weight - self.zero_point[:, None]
            return x @ weight.flatten(0, 1)
        if not self.quantize_activation:
            return self._scaled(F.linear(x, self.weight.to(x.dtype)), x)
        step = (x.abs().amax(-1, keepdim=True) / 127).clamp(min=torch.finfo(x.dtype).tiny)
        levels = (x / step).round()
        sums = torch._int_mm(levels.to(torch.int8).reshape(-1, self.input_dim), self.weight.T)
        return self._scaled(sums.view(*x.shape[:-1], self.output_dim), levels) * step

    def _scaled(self, sums: Tensor, x: Tensor) -> Tensor:
        scaled = sums * self.weight_scaler
        return scaled if self.zero_point is None else scaled - x.sum(-1, True) * self.zero_point
