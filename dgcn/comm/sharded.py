"""Parameters whose rows are spread over the ranks. All other parameters are replicas."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn


class ShardedParameter(nn.Parameter):
    """This rank's rows of a table. Each row is on one rank, and backward brings it its whole gradient.

    Args:
        data: the rows.
        origins: each row's index in the whole table.
        num_rows: of the whole table.
    """

    origins: Tensor
    whole_shape: torch.Size

    def __new__(cls, data: Tensor, origins: Tensor, num_rows: int, requires_grad: bool = True) -> ShardedParameter:
        parameter = Tensor._make_subclass(cls, data, requires_grad)
        parameter.origins, parameter.whole_shape = origins, torch.Size([num_rows, *data.shape[1:]])
        return parameter

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedParameter:
        return type(self)(self.detach().clone(), self.origins, self.whole_shape[0], self.requires_grad)


def whole_shape(tensor: Tensor) -> torch.Size:
    """The shape that it would have in one process."""
    return tensor.whole_shape if isinstance(tensor, ShardedParameter) else tensor.shape


def replicated_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: tensor for name, tensor in model.named_parameters() if not isinstance(tensor, ShardedParameter)}
