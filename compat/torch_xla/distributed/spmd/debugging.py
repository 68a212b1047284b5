"""A picture of a tensor's sharding."""

import math
from typing import Any

import numpy
from torch import Tensor

from torch_xla import _unsupported
from torch_xla.distributed.spmd.xla_sharded_tensor import sharding_of

__getattr__ = _unsupported.missing_names(__name__)


def visualize_tensor_sharding(t: Tensor, **style: Any) -> str:
    """Prints and returns a grid of the tiles, with the devices that hold each.

    The columns are the last dimension, and the rows all others.
    """
    sharding = sharding_of(t)
    if sharding is None or math.prod(sharding.tiles) == 1:
        rows = [["replicated"]]
    else:
        grid = numpy.reshape(sharding.devices, (-1, sharding.tiles[-1], sharding.replicas))
        rows = [[f"device {', '.join(map(str, tile))}" for tile in row] for row in grid]
    width = max(len(cell) for row in rows for cell in row) + 2
    rule = "+" + "+".join(["-" * width] * len(rows[0])) + "+"
    lines = (f"|{'|'.join(cell.center(width) for cell in row)}|\n{rule}" for row in rows)
    print(picture := "\n".join([rule, *lines]))
    return picture
