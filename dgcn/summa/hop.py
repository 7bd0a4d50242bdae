"""One layer's view of the graph: the vertices it reads, the vertices it writes, and the product between them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from dgcn._util.choices import EXACT_BITS
from dgcn.errors import UsageError
from dgcn.grid import Grid
from dgcn.kernels import Kernel
from dgcn.kernels.noise import KeyStream
from dgcn.layout import WHOLE_GRAPH_SHARE
from dgcn.summa.adjacency import Adjacency
from dgcn.summa.constants import ConstantProducts
from dgcn.summa.epilogue import Epilogue
from dgcn.summa.operators import Operator
from dgcn.summa.plan import Plan, RowWork, Terms
from dgcn.summa.routes import Demand, Route, make_route
from dgcn.summa.selection import select_rows
from dgcn.summa.wire import Wire


@dataclass
class Slice:
    """What all hops over one rank's slice have in common."""

    grid: Grid
    adjacency: Adjacency
    wire: Wire
    features: Tensor
    origins: Tensor
    dropout: KeyStream
    keeps_features: bool = True
    """Otherwise their first constant product overwrites them."""

    @property
    def kernel(self) -> Kernel:
        return self.wire.kernel


class Hop:
    """Maps rows `inputs` of each slice to its rows `outputs`, a subset. None is the whole slice.

    Plans are made at first use, collectively, so all ranks must use their hops in the same order.
    """

    def __init__(self, local: Slice, outputs: Tensor | None = None, whole: Hop | None = None) -> None:
        self.local = local
        self.inputs: Tensor | None = None
        self.outputs = outputs
        self._whole = whole
        self._plans: dict[tuple[bool, bool], Plan] = {}
        self._terms: dict[tuple[Operator, bool], Terms] = {}
        self._constants: ConstantProducts | None = None
        self._spare_plans: set[tuple[bool, bool]] = set()
        """Those that only a constant product has used."""

    def towards(self, outputs: Tensor | None, *, prune_inputs: bool) -> Hop:
        """From the hop over the whole graph, one that computes only `outputs` (ascending, on the CPU)."""
        if outputs is None:
            return self
        hop = Hop(self.local, outputs, self)
        if prune_inputs:
            needed = hop._demands[1].wanted.any(0)
            needed[outputs] = True
            hop.inputs = self.subset(needed)
        return hop

    def subset(self, mask: Tensor) -> Tensor | None:
        """The rows in `mask`, or None if the ranks' masks together cover nearly the whole graph."""
        world = self.local.grid.world
        count = mask.sum().view(1).to(world.device)
        world.all_reduce(count, kind="control").wait()
        nearly_all = count.item() >= WHOLE_GRAPH_SHARE * self.local.adjacency.layout.num_vertices
        return None if nearly_all else mask.cpu().nonzero().view(-1)

    @cached_property
    def input_origins(self) -> Tensor:
        return self.local.origins if self.inputs is None else self.local.origins[self.input_rows]

    @cached_property
    def output_origins(self) -> Tensor:
        return self.keep(self.input_origins)

    @cached_property
    def input_rows(self) -> Tensor | None:
        """`inputs` on the device."""
        return None if self.inputs is None else self.inputs.to(self.local.grid.device)

    @cached_property
    def travels_in_panels(self) -> bool:
        """Whether an exchange is several messages, between which other work can run. The same on all ranks."""
        layout = self.local.adjacency.layout
        return self.local.wire.overlap and layout.panels(max(layout.shape.rows, layout.shape.columns)) > 1

    def keep(self, x: Tensor) -> Tensor:
        """Of a matrix over the inputs, the rows of the outputs."""
        return x if self._kept is None else select_rows(x, self._kept, self.local.kernel)

    def propagate(self, x: Tensor, operator: Operator, *, training: bool = True) -> Tensor:
        """The operator times x, recorded by autograd. The result may be a cached constant: do not change it."""
        if self.has_constant_product(x, operator, training=training):
            return self._constant_product(operator)
        return _Propagate.apply(x, self, operator, self.wire(training=training))

    def has_constant_product(self, x: Tensor, operator: Operator, *, training: bool) -> bool:
        """Whether `propagate` costs nothing from now on. A lone inference pass does not pay for the wide product."""
        if x is not self.local.features or x.requires_grad or x.is_inference():
            return False
        return training or operator in (self._whole or self)._constant_products().by_operator

    def wire(self, *, training: bool) -> Wire:
        """Only training steps may quantise."""
        return self.local.wire if training and torch.is_grad_enabled() else replace(self.local.wire, bits=EXACT_BITS)

    def multiply(
        self,
        x: Tensor,
        operator: Operator,
        wire: Wire,
        epilogue: Epilogue,
        *,
        transposed: bool = False,
        produce: RowWork | None = None,
        consume: Callable[[Tensor, slice], None] | None = None,
    ) -> Tensor:
        """The operator, or its transpose, times x; outside autograd.

        While other rows travel, `produce` fills a span of x's rows, and `consume` takes a finished span of the result.
        """
        if not transposed:
            self._check_operand(x)
        plan = self._plan(self.local.adjacency.uses_weights(operator), transposed)
        terms = self._operator_terms(operator, transposed)
        x = row_major(x)
        out = self.local.kernel.empty(len(terms.diagonal), x.shape[1])
        for columns in self.local.adjacency.layout.passes(x.shape[1]):
            span = slice(columns.start, columns.stop)
            first = produce if columns.start == 0 else None
            last = partial(consume, out) if consume and columns.stop == x.shape[1] else None
            plan.run(x[:, span], out[:, span], terms, epilogue.columns(span), wire, first, last)
        return out.to(x.dtype)

    def _check_operand(self, x: Tensor) -> None:
        rows = len(self.input_origins)
        if x.dim() != 2 or len(x) != rows:
            raise UsageError(f"a layer needs a row for each of this rank's {rows} vertices, not shape {list(x.shape)}")
        if x.dtype not in (torch.float32, torch.bfloat16):
            raise UsageError(f"layers take float32 or bfloat16, not {x.dtype}")

    def _constant_products(self) -> ConstantProducts:
        if self._constants is None or not self._constants.belong_to(self.local.features):
            self._constants = ConstantProducts(self.local.features)
        return self._constants

    def _constant_product(self, operator: Operator) -> Tensor:
        constants = self._constant_products()
        if operator not in constants.by_operator:
            with torch.inference_mode(False):
                if self._whole is not None:
                    constants.by_operator[operator] = self.keep(self._whole._constant_product(operator))
                else:
                    used = self._plans.keys() - self._spare_plans
                    exact = partial(
                        self.multiply, operator=operator, wire=self.wire(training=False), epilogue=Epilogue()
                    )
                    constants.compute(operator, exact, in_place=not self.local.keeps_features)
                    self._spare_plans = self._plans.keys() - used
        return constants.by_operator[operator]

    @cached_property
    def _kept(self) -> Tensor | None:
        if self.outputs is None:
            return None
        rows = self.outputs if self.inputs is None else torch.searchsorted(self.inputs, self.outputs)
        return rows.to(self.local.grid.device)

    @cached_property
    def _demands(self) -> tuple[Demand, Demand]:
        adjacency = self.local.adjacency
        block = adjacency.block(weighted=False)
        used_rows = block.offsets.diff() > 0
        if self.outputs is not None:
            mask = torch.zeros(len(self.local.origins), dtype=torch.bool)
            mask[self.outputs] = True
            used_rows &= adjacency.rows.share(mask)
        chosen = None if self.outputs is None else used_rows.nonzero().view(-1)
        used_columns = self.local.kernel.used_columns(block, chosen)
        return adjacency.rows.announce(used_rows), adjacency.columns.announce(used_columns)

    @cached_property
    def _routes(self) -> tuple[Route, Route]:
        def route(demand: Demand, vertices: Tensor | None) -> Route:
            panels = self.local.adjacency.layout.panels(demand.axis.group.size) if self.local.wire.overlap else 1
            return make_route(demand, vertices, panels, self.local.grid.device)

        rows, columns = self._demands
        return route(rows, self.outputs), route(columns, self.inputs)

    def _plan(self, weighted: bool, transposed: bool) -> Plan:
        key = weighted, transposed and not (self.local.adjacency.symmetric and self.outputs is None)
        self._spare_plans.discard(key)
        if key not in self._plans:
            while self._whole is not None and self._whole._spare_plans:
                del self._whole._plans[self._whole._spare_plans.pop()]
            with self.local.grid.timer.phase("planning"):
                self._plans[key] = self._make_plan(*key)
        return self._plans[key]

    def _make_plan(self, weighted: bool, transposed: bool) -> Plan:
        adjacency, kernel = self.local.adjacency, self.local.kernel
        block, (rows, columns) = adjacency.block(weighted), self._routes
        if not transposed:
            return Plan.forward(block, rows, columns, kernel)
        if adjacency.symmetric and self.local.grid.size == 1:  # the one block is its own transpose
            return Plan.forward(block, columns, rows, kernel)
        return Plan.backward(block, rows, columns, kernel)

    def _operator_terms(self, operator: Operator, transposed: bool) -> Terms:
        def restrict(vector: Tensor, rows: Tensor | None) -> Tensor:
            return (vector if rows is None else vector[rows]).to(self.local.grid.device, torch.float32)

        if (operator, transposed) not in self._terms:
            scales = self.local.adjacency.scales(operator)
            left = None if scales.left is None else restrict(scales.left, self.outputs)
            right = None if scales.right is None else restrict(scales.right, self.inputs)
            if transposed:
                terms = Terms(right, left, restrict(scales.diagonal, self.inputs), self._output_row_of_inputs())
            else:
                terms = Terms(left, right, restrict(scales.diagonal, self.outputs), self._kept)
            self._terms[operator, transposed] = terms
        return self._terms[operator, transposed]

    def _output_row_of_inputs(self) -> Tensor | None:
        if self._kept is None:
            return None
        rows = torch.full_like(self.input_origins, -1)
        rows[self._kept] = torch.arange(len(self._kept), device=rows.device)
        return rows


def row_major(x: Tensor) -> Tensor:
    """x as kernels take it. Autograd hands out expanded and transposed gradients."""
    if x.stride(1) == 1 and x.stride(0) >= x.shape[1]:
        return x
    return x.clone(memory_format=torch.contiguous_format)


class _Propagate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, hop: Hop, operator: Operator, wire: Wire) -> Tensor:
        ctx.product = hop, operator, wire
        return hop.multiply(x, operator, wire, Epilogue())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        hop, operator, wire = ctx.product
        return hop.multiply(gradient, operator, wire, Epilogue(), transposed=True), None, None, None
