"""Edge dropout: flows on the edges that one pass through a model keeps, with the degrees that those give."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from dgcn.kernels import Block, EdgeDropout, Kernel
from dgcn.kernels.blocks import merge_repeats
from dgcn.summa.flow import MessageFlow
from dgcn.summa.neighbourhoods import Neighbourhoods
from dgcn.summa.operators import Incoming, Operator, SumAggregation, row_sums
from dgcn.summa.plan import Plan


def thinned(flows: Sequence[MessageFlow], whole: MessageFlow, rate: float, key: Tensor) -> list[MessageFlow]:
    """The flows, all without the same edges. Self-loops stay, and the repeats of an edge stay or go together."""
    dropout = EdgeDropout(rate, key, spares_loops=True)
    tallies = cache(partial(_tally, whole, dropout))
    return [_ThinnedFlow(flow, dropout, tallies) for flow in flows]


class _ThinnedFlow(MessageFlow):
    """Shares its routes and plans with the flow that has all edges, so the same rows travel in every step."""

    thinned_from: MessageFlow

    def __init__(self, flow: MessageFlow, dropout: EdgeDropout, tallies: Callable[[bool], Incoming]) -> None:
        vars(self).update(vars(flow), routes=flow.routes, _scales={})
        self.thinned_from, self._dropout, self._thinned_tallies = flow, dropout, tallies

    def neighbourhoods(self, *, new_loops: bool) -> Neighbourhoods:
        return replace(self.thinned_from.neighbourhoods(new_loops=new_loops), dropout=self._dropout)

    def _tallies(self, operator: Operator) -> Incoming:
        if isinstance(operator, SumAggregation):  # which reads only the loops
            return super()._tallies(operator)
        return self._thinned_tallies(operator.weighted and self.adjacency.has_weights)

    def _plan(self, weighted: bool, transposed: bool) -> Plan:
        key, plans = self._plan_key(weighted, transposed), self._thinnable_plans
        if key not in plans:
            prepare = partial(_Tile.prepare, self.adjacency.wire.kernel)
            plans[key] = self._make_plan(*key, self.adjacency.origins_of_block, prepare)
        tiles: dict[tuple[int, int], Any] = plans[key].tiles
        chosen = {place: replace(tile, dropout=self._dropout, transposed=transposed) for place, tile in tiles.items()}
        return replace(plans[key], tiles=chosen)


@dataclass(frozen=True)
class _Tile:
    """A product that first thins its block, whose rows and columns have these original ids."""

    kernel: Kernel
    block: Block
    rows: Tensor
    columns: Tensor
    dropout: EdgeDropout | None = None
    transposed: bool = False
    """Whether the rows are the edges' sources."""

    @classmethod
    def prepare(cls, kernel: Kernel, block: Block, rows: Tensor, columns: Tensor) -> _Tile:
        return cls(kernel, merge_repeats(block), rows, columns)

    def multiply(self, *args: Any, **kwargs: Any) -> None:
        assert self.dropout is not None
        mask = self.dropout.mask(*((self.columns, self.rows) if self.transposed else (self.rows, self.columns)))
        block = self.kernel.thin(self.block, mask.transposed() if self.transposed else mask)
        self.kernel.wrap(block).multiply(*args, **kwargs)


def _tally(whole: MessageFlow, dropout: EdgeDropout, weighted: bool) -> Incoming:
    """What flows into each vertex of the slice along the edges that are kept. Collective."""
    adjacency, exchanges = whole.adjacency, whole.exchanges
    with adjacency.wire.timer.phase("dropout"):
        block, mask = adjacency.block if weighted else adjacency.pattern, dropout.mask(*adjacency.origins_of_block)
        block = adjacency.wire.kernel.thin(block, mask)
        sums = torch.stack([row_sums(block), row_sums(replace(block, values=None) if weighted else block)], 1)
    edges, count = exchanges.reduce(exchanges.destinations, sums[torch.cat(exchanges.destinations.parts)].float()).t()
    return replace(adjacency.incoming[weighted], edges=edges.double(), count=count + adjacency.incoming[False].loops)
