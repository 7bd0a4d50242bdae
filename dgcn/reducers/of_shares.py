"""An aggregator for a model on sharded tensors, whose steps the caller drives."""

from __future__ import annotations

from torch import Tensor

from dgcn.comm.sharded import Spread, TakesShares
from dgcn.reducers.aggregator import Aggregate, Aggregator


class ShareAggregator(Aggregator):
    """Takes each rank's share of a gradient before the sharded tensors would sum it, so that the reducer does."""

    _counts_users = True
    _on_sharded_rows = True

    def apply(self, aggregate: Aggregate | None) -> bool:
        """As in one process, a parameter that no rank used has no gradient, and optimisers leave it alone."""
        is_due = super().apply(aggregate)
        if aggregate is not None and aggregate.gradients:
            names = self.unused if self.alone else []
            if aggregate.used is not None:
                counts = zip(self._parameters, aggregate.used.tolist(), strict=True)
                names = [name for name, count in counts if not count and not aggregate.gradients[name].any()]
            for name in names:
                self._parameters[name].grad = None
        return is_due

    def _watch(self, overlapping: bool) -> None:
        super()._watch(overlapping)
        self._hooks += [tensor.register_hook(TakesShares(self._arriving)) for tensor in self._parameters.values()]

    def _arriving(self, gradient: Tensor | None) -> Tensor | None:
        if isinstance(gradient, Spread):
            return gradient.as_share(self.reducer.group.size)
        return None if gradient is None else super()._as_share(gradient)

    def _as_share(self, gradient: Tensor) -> Tensor:
        return gradient  # it became one as it arrived
