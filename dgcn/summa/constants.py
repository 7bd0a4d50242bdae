"""Products of the input features, which are the same in every epoch."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from dgcn.errors import UsageError
from dgcn.layout import FEATURE_PANEL_WIDTH
from dgcn.summa.operators import Operator


class ConstantProducts:
    """By operator, for as long as the features stay unchanged."""

    def __init__(self, features: Tensor) -> None:
        self.by_operator: dict[Operator, Tensor] = {}
        self._features, self._version = features, features._version
        self._consumed = False

    def belong_to(self, features: Tensor) -> bool:
        return features is self._features and features._version == self._version

    def compute(self, operator: Operator, multiply: Callable[[Tensor], Tensor], *, in_place: bool) -> None:
        """In place, the product takes over the features' memory and leaves them NaN, so that misuse shows."""
        if self._consumed:
            raise UsageError("the features were given up for another layer's product; pass keep_features=True")
        features = self._features
        if not in_place:
            self.by_operator[operator] = multiply(features)
            return
        for panel in features.split(FEATURE_PANEL_WIDTH, 1):
            panel.copy_(multiply(panel))
        self.by_operator[operator] = features.detach()
        features.data = features.new_full((), torch.nan).expand_as(features)
        self._version, self._consumed = features._version, True
