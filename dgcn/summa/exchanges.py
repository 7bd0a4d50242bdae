"""The four moves of rows between a layer's slices and its blocks, outside autograd."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from dgcn._util.choices import EXACT_BITS
from dgcn.summa.routes import Route


@dataclass(frozen=True)
class Exchanges:
    """A block's matrices have the rows of a route's parts, end to end. Without `bits`, float32 travels exact.

    Where no row travels, the result is the argument itself.
    """

    destinations: Route
    sources: Route

    def gather(self, route: Route, x: Tensor, bits: int | None = None) -> Tensor:
        self._tell(route, x, bits, gathers=True)
        return route.fetch(bits or EXACT_BITS, x) if route.panels else x

    def reduce(self, route: Route, rows: Tensor, bits: int | None = None, reduction: str = "sum") -> Tensor:
        self._tell(route, rows, bits, gathers=False)
        return route.combine(reduction, bits or EXACT_BITS, rows) if route.panels else rows

    def collect(self, rows: Tensor, bits: int | None = None) -> list[tuple[Tensor, Tensor]]:
        """As `Route.collect`, for the destinations."""
        self._tell(self.destinations, rows, bits, gathers=False)
        return self.destinations.collect(bits or EXACT_BITS, rows)

    def _tell(self, route: Route, x: Tensor, bits: int | None, *, gathers: bool) -> None:
        if witness := route.wire.witness:
            of_sources = route is self.sources
            end = "sources" if of_sources else "destinations"
            witness(end, self.destinations.height, x, gathers != of_sources, bits is None)
