"""What reducers and checkpoints know of tensors that are spread over the ranks. All others are replicas."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


class Spread(Tensor):
    """A tensor of which each rank holds only a part."""

    def as_share(self, ranks: int) -> Tensor:
        """A plain tensor, such that those of all ranks add up to this one."""
        raise NotImplementedError

    def as_plain(self) -> Tensor:
        """The whole tensor. Collective."""
        raise NotImplementedError


class WholeGradient:
    """The hook on a plain tensor that has met sharded rows, which makes its gradient plain and whole."""

    __torch_unserializable__ = True

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = weakref.ref(tensor)

    def __call__(self, gradient: Tensor) -> Tensor | None:
        if not isinstance(gradient, Spread) or any(isinstance(hook, TakesShares) for hook in _hooks(self._tensor())):
            return None
        return gradient.as_plain()


class TakesShares(partial[Any]):
    """A reducer's hook on a parameter. It sums the ranks' shares itself."""

    __torch_unserializable__ = True


def has_met_rows(tensor: Tensor) -> bool:
    return isinstance(tensor, Spread) or any(isinstance(hook, WholeGradient) for hook in _hooks(tensor))


def _hooks(tensor: Tensor | None) -> Iterable[Any]:
    return () if tensor is None else (tensor._backward_hooks or {}).values()


class ShardedParameter(nn.Parameter):
    """This rank's rows of a table, in a model on a `LocalGraph`. Backward brings each row its whole gradient.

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


def is_replica(tensor: Tensor) -> bool:
    return not isinstance(tensor, Spread | ShardedParameter)


def replicated_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: tensor for name, tensor in model.named_parameters() if is_replica(tensor)}
