"""The first product of a model, which need not be computed again."""

from __future__ import annotations

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from dgcn.errors import UsageError
from dgcn.layout import FEATURE_PANEL_WIDTH
from dgcn.summa.extremes import extreme
from dgcn.summa.flow import MessageFlow
from dgcn.summa.operators import Extreme, Operator


class ConstantProducts:
    """Products of the input features, which are the same in every epoch for as long as the features are."""

    def __init__(self, whole: MessageFlow, *, in_place: bool) -> None:
        """In place, the first product takes over the features' memory and leaves them NaN, so that misuse shows."""
        self._whole, self._in_place = whole, in_place
        self._features: Tensor | None = None
        self._version, self._consumed = 0, False
        self._products = WeakKeyDictionary[MessageFlow, dict[Operator | Extreme, Tensor]]()

    def has(self, features: Tensor, operator: Operator | Extreme) -> bool:
        if features is not self._features or features._version != self._version:
            self._features, self._version, self._consumed = features, features._version, False
            self._products.clear()
        return operator in self._products.setdefault(self._whole, {})

    def of(self, features: Tensor, flow: MessageFlow, operator: Operator | Extreme) -> Tensor:
        """Shared, so do not change it. Collective at first use."""
        with torch.inference_mode(False):
            if not self.has(features, operator):
                with self._whole.used_once():
                    self._products[self._whole][operator] = self._compute(features, operator)
            products = self._products.setdefault(flow, {})
            if operator not in products:
                products[operator] = flow.keep(self._products[self._whole][operator])
        return products[operator]

    def _compute(self, features: Tensor, operator: Operator | Extreme) -> Tensor:
        if self._consumed:
            raise UsageError("the features were given up for another layer's product; pass keep_features=True")
        adjacency, in_place = self._whole.adjacency, self._in_place and not isinstance(operator, Extreme)

        def make() -> Tensor:
            if isinstance(operator, Extreme):
                return extreme(self._whole, features, operator)
            if not in_place:
                return self._whole.multiply(features, operator)
            for panel in features.split(FEATURE_PANEL_WIDTH, 1):
                panel.copy_(self._whole.multiply(panel, operator))
            return features.detach()

        def room() -> Tensor:
            if in_place and features.is_contiguous():
                return features.detach()
            return adjacency.wire.kernel.empty(len(features), features.shape[1], features.dtype)

        if adjacency.cache is None:
            product = make()
        else:
            product = adjacency.cache.constant((features, operator, in_place, *adjacency.particulars()), room, make)
        if in_place:
            features.data = features.new_full((), torch.nan).expand_as(features)
            self._version, self._consumed = features._version, True
        return product
