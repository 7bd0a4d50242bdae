"""Message-flow graphs: the vertices that a layer reads, those that it writes, and the product between them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from dgcn._util.choices import EXACT_BITS
from dgcn.errors import UsageError
from dgcn.kernels import NO_EPILOGUE, Epilogue, Product, Scales, row_major
from dgcn.layout import WHOLE_GRAPH_SHARE
from dgcn.summa.adjacency import Adjacency
from dgcn.summa.exchanges import Exchanges
from dgcn.summa.neighbourhoods import Neighbourhoods, OrderedBlock
from dgcn.summa.operators import BySource, Incoming, Operator, WithoutLoops
from dgcn.summa.plan import Plan
from dgcn.summa.routes import Route, RowWork
from dgcn.summa.routing import Demand
from dgcn.summa.selection import select_rows
from dgcn.summa.set_up_cache import SetUpCache


class MessageFlow:
    """Maps rows `inputs` of each slice to its rows `outputs`, a subset. Both ascend, and None is the whole slice.

    Routes and plans are made at first use, collectively, so all ranks must use their flows in the same order.
    """

    thinned_from: MessageFlow | None = None
    """Under edge dropout, the flow that has all edges."""

    def __init__(self, adjacency: Adjacency, outputs: Tensor | None = None, *, prune_inputs: bool = False) -> None:
        self.adjacency = adjacency
        self.outputs = outputs
        self.inputs: Tensor | None = None
        self._plans: dict[tuple[bool, bool], Plan] = {}
        self._thinnable_plans: dict[tuple[bool, bool], Plan] = {}
        self._neighbourhoods: dict[bool, Neighbourhoods] = {}
        self._scales: dict[tuple[Operator, bool], Scales] = {}
        if prune_inputs and outputs is not None:
            self.inputs = _subset(adjacency, self.demands[1].wanted.any(0).index_fill_(0, outputs, True))
        self.input_origins = adjacency.origins if self.inputs is None else adjacency.origins[self.inputs]
        self.kept = outputs if self.inputs is None or outputs is None else torch.searchsorted(self.inputs, outputs)
        """The outputs' places among the inputs."""
        self.output_origins = self.keep(self.input_origins)
        layout = adjacency.layout
        self.travels_in_panels = (
            adjacency.wire.overlap and layout.panels(max(layout.shape.rows, layout.shape.columns)) > 1
        )
        """Whether an exchange is several messages, between which other work can run. The same on all ranks."""

    def keep(self, x: Tensor) -> Tensor:
        """Of a matrix over the inputs, the rows of the outputs."""
        return x if self.kept is None else select_rows(x, self.kept, self.adjacency.wire.kernel)

    @cached_property
    def demands(self) -> tuple[Demand, Demand]:
        """Along the block's rows, and along its columns."""
        adjacency = self.adjacency
        used_rows, chosen = adjacency.block.offsets.diff() > 0, None
        if self.outputs is not None:
            mask = torch.zeros_like(adjacency.origins, dtype=torch.bool).index_fill_(0, self.outputs, True)
            used_rows &= adjacency.rows.share(mask)
            chosen = used_rows.nonzero().view(-1)
        used_columns = adjacency.wire.kernel.used_columns(adjacency.pattern, chosen)
        return adjacency.rows.announce(used_rows), adjacency.columns.announce(used_columns)

    @cached_property
    def routes(self) -> tuple[Route, Route]:
        """From the outputs to the block's rows, and from the inputs to its columns."""
        (rows, columns), wire, layout = self.demands, self.adjacency.wire, self.adjacency.layout
        return rows.route(self.outputs, wire, layout), columns.route(self.inputs, wire, layout)

    @cached_property
    def exchanges(self) -> Exchanges:
        return Exchanges(*self.routes)

    def neighbourhoods(self, *, new_loops: bool) -> Neighbourhoods:
        """With the graph's own self-loops, or with one for each vertex in their place. Collective at first use."""
        if new_loops not in self._neighbourhoods:
            with self.adjacency.wire.timer.phase("planning"), torch.inference_mode(False):
                ordered = OrderedBlock(self.adjacency, self.routes, new_loops, self.outputs)
            self._neighbourhoods[new_loops] = Neighbourhoods(ordered, self.exchanges)
        return self._neighbourhoods[new_loops]

    def check_rows(self, x: Tensor, *, of_outputs: bool = False) -> None:
        rows = len(self.output_origins if of_outputs else self.input_origins)
        if x.dim() != 2 or len(x) != rows:
            raise UsageError(f"a layer needs a row for each of this rank's {rows} vertices, not shape {list(x.shape)}")
        if x.dtype not in (torch.float32, torch.bfloat16):
            raise UsageError(f"layers take float32 or bfloat16, not {x.dtype}")

    def multiply(
        self,
        x: Tensor,
        operator: Operator,
        epilogue: Epilogue = NO_EPILOGUE,
        bits: int = EXACT_BITS,
        *,
        transposed: bool = False,
        produce: RowWork | None = None,
        consume: Callable[[Tensor, slice], None] | None = None,
    ) -> Tensor:
        """The operator, or its transpose, times x; outside autograd.

        While other rows travel, `produce` fills a span of x's rows, and `consume` takes a finished span of the result.
        """
        self.check_rows(x, of_outputs=transposed)
        scales, x = self._operator_scales(operator, transposed), row_major(x)
        reverses = isinstance(operator, BySource) and operator.reverses
        plan = self._plan(operator.weighted and self.adjacency.has_weights, transposed != reverses)
        out = self.adjacency.wire.kernel.empty(plan.targets.height, x.shape[1], x.dtype)
        for span in plan.sources.passes(x.shape[1]):
            first = produce if span.start == 0 else None
            last = partial(consume, out) if consume and span.stop == x.shape[1] else None
            plan.run(x[:, span], out[:, span], scales, epilogue.part(columns=span), bits, first, last)
        return out

    @contextmanager
    def used_once(self) -> Iterator[None]:
        """Plans of the whole graph that are made inside become spare: the next plan to be made takes their place."""
        before = set(self._plans)
        yield
        self.adjacency.spare_plans.update({key: self._plans.pop(key) for key in self._plans.keys() - before})

    def _plan(self, weighted: bool, transposed: bool) -> Plan:
        adjacency, key = self.adjacency, self._plan_key(weighted, transposed)
        if key not in self._plans:
            spare = adjacency.spare_plans.get(key) if self.outputs is None else None
            adjacency.spare_plans.clear()
            communities = adjacency.rows.communities, adjacency.columns.communities
            self._plans[key] = spare or self._make_plan(
                *key, communities, adjacency.wire.kernel.prepare, adjacency.cache
            )
        return self._plans[key]

    def _plan_key(self, weighted: bool, transposed: bool) -> tuple[bool, bool]:
        return weighted, transposed and not (self.adjacency.symmetric and self.outputs is None)

    def _make_plan(
        self,
        weighted: bool,
        transposed: bool,
        keys: tuple[Tensor, Tensor],
        prepare: Callable[..., Product],
        cache: SetUpCache | None = None,
    ) -> Plan:
        adjacency = self.adjacency
        with adjacency.wire.timer.phase("planning"):
            routes = self.routes
            if transposed and adjacency.is_own_transpose:
                routes, transposed = (routes[1], routes[0]), False
            return Plan.cut(
                adjacency.block if weighted else adjacency.pattern, routes, keys, transposed, prepare, cache
            )

    def _tallies(self, operator: Operator) -> Incoming:
        weighted = operator.weighted and self.adjacency.has_weights
        return self._outgoing(weighted) if isinstance(operator, BySource) else self.adjacency.incoming[weighted]

    def _operator_scales(self, operator: Operator, transposed: bool) -> Scales:
        def restrict(vector: Tensor | None, rows: Tensor | None) -> Tensor | None:
            return None if vector is None else (vector if rows is None else vector[rows]).float()

        if (operator, transposed) not in self._scales:
            whole = operator.scales(self._tallies(operator))
            left, right = restrict(whole.left, self.outputs), restrict(whole.right, self.inputs)
            if transposed:
                scales = Scales(right, left, restrict(whole.diagonal, self.inputs), self._output_row_of_inputs())
            else:
                scales = Scales(left, right, restrict(whole.diagonal, self.outputs), self.kept)
            self._scales[operator, transposed] = scales
        return self._scales[operator, transposed]

    def _outgoing(self, weighted: bool) -> Incoming:
        """What flows into each vertex of the reversed graph. Only the whole graph's flow can tell. Collective."""
        incoming, plain = self.adjacency.incoming[weighted], self.adjacency.incoming[False]
        if self.adjacency.symmetric:
            return incoming
        ones = torch.ones(len(self.output_origins), 1, device=self.output_origins.device)
        sums = {
            w: self.multiply(ones, WithoutLoops(w), transposed=True)[:, 0].double() for w in sorted({False, weighted})
        }
        return replace(incoming, edges=sums[weighted], count=sums[False] + plain.loops)

    def _output_row_of_inputs(self) -> Tensor | None:
        if self.kept is None:
            return None
        rows = torch.full_like(self.input_origins, -1)
        rows[self.kept] = torch.arange(len(self.kept), device=rows.device)
        return rows


@dataclass(eq=False)
class Pruning:
    """The rows of a slice that are wanted, and the flows that have been planned towards them."""

    whole: MessageFlow
    mask: Tensor
    _planned: dict[tuple[int, bool], list[MessageFlow]] = field(default_factory=dict)

    def flows(self, depth: int, prune_features: bool) -> list[MessageFlow]:
        """One flow for each of `depth` layers, which together compute only what the wanted rows need.

        The first reads the whole slice, or with `prune_features` only its `inputs`. Collective at first use.
        """
        if (depth, prune_features) not in self._planned:
            adjacency, flows = self.whole.adjacency, list[MessageFlow]()
            with adjacency.wire.timer.phase("planning"), torch.inference_mode(False):
                outputs = _subset(adjacency, self.mask)
                for remaining in reversed(range(depth)):
                    narrow = remaining > 0 or prune_features
                    flows.insert(
                        0, self.whole if outputs is None else MessageFlow(adjacency, outputs, prune_inputs=narrow)
                    )
                    outputs = flows[0].inputs
            self._planned[depth, prune_features] = flows
        return self._planned[depth, prune_features]

    @cached_property
    def _rows(self) -> Tensor:
        with torch.inference_mode(False):
            return self.mask.nonzero().view(-1)

    def select(self, values: Tensor) -> Tensor:
        """The wanted rows of a tensor over the whole slice."""
        kernel = self.whole.adjacency.wire.kernel
        return values if len(self._rows) == len(values) else select_rows(values, self._rows, kernel)


def _subset(adjacency: Adjacency, mask: Tensor) -> Tensor | None:
    """The rows in `mask`, or None if the ranks' masks together cover nearly the whole graph."""
    count = mask.sum().view(1)
    adjacency.grid.world.all_reduce(count, kind="control").wait()
    return None if count.item() >= WHOLE_GRAPH_SHARE * adjacency.layout.num_vertices else mask.nonzero().view(-1)
