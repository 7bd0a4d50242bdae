"""The models of dgcn.nn as lists of steps. tests/plan holds every one against the byte counter of a real run."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from dgcn.cost.workload import Workload
from dgcn.errors import UsageError
from dgcn.layout import DEEP_PRUNING

Kind = Literal["product", "constant product", "linear", "layer norm", "batch norm", "activation", "sum", "copy"]


@dataclass(frozen=True)
class Step:
    """One operation of the forward pass, which yields a matrix of `width` columns."""

    kind: Kind
    reach: int | None
    """The rows are the vertices within this many hops of a training vertex; None is all."""
    width: int
    backward: bool
    """Whether its input needs a gradient."""
    inputs: int = 0
    parameters: int = 0
    kept: bool = False
    """Whether the result stays in memory until the backward pass."""
    recomputed: bool = False


def steps_of(workload: Workload, features: int, classes: int) -> list[Step]:
    if workload.model not in _MODELS:
        raise UsageError(f"the cost model knows {', '.join(_MODELS)}, not {workload.model!r}")
    trace = _Trace(workload, features)
    _MODELS[workload.model](trace, workload, classes)
    return trace.steps


class _Trace:
    """Follows a matrix through a model."""

    def __init__(self, workload: Workload, features: int) -> None:
        self.steps: list[Step] = []
        self.width = features
        self._workload = workload
        self._reach: int | None = None
        self._hops: Iterator[int | None] = iter(())
        self._learned = False

    def start(self, depth: int, pruned: int, narrow: bool) -> None:
        """The last `pruned` of `depth` products are pruned. With `narrow`, the features may be too."""
        self._hops = (reach if reach < pruned else None for reach in reversed(range(depth)))
        if narrow and pruned == depth:
            self._reach = depth
            self._add("copy")
        if self._workload.input_dropout:
            self._add("copy")

    def stages(self, count: int) -> Iterator[int]:
        """Under recomputation, stages form segments of √count, and all but the last segment run twice."""
        length = max(1, round(math.sqrt(count)))
        for stage in range(count):
            first = len(self.steps)
            yield stage
            if self._workload.recompute and stage // length < (count - 1) // length:
                self.steps[first:] = [replace(step, kept=False, recomputed=True) for step in self.steps[first:]]
                if (stage + 1) % length == 0:
                    self.keep()

    def aggregate(self) -> None:
        self._reach = next(self._hops)
        self._add("product" if self.steps else "constant product")

    def linear(self, outputs: int, bias: bool = True) -> None:
        self.keep()
        inputs, self.width = self.width, outputs
        self._add("linear", inputs, (inputs + bias) * outputs)
        self._learned = True

    def project(self, outputs: int, bias: bool) -> None:
        if not self.steps or self.width <= outputs:
            self.aggregate()
            self.linear(outputs, bias)
        else:
            self.linear(outputs, bias)
            self.aggregate()

    def convolve(self, outputs: int) -> None:
        model, inputs, learned = self._workload.model, self.width, self._learned
        if model == "gin":
            self.aggregate()
            self.mix()
            self.linear(outputs)
            self.activate()
            self.linear(outputs)
            return
        if model == "sage":
            self.keep()
        self.project(outputs, self._workload.bias)
        if model == "sage":
            self.steps.append(Step("linear", self._reach, outputs, learned, inputs, inputs * outputs))
            self.mix()

    def mix(self) -> None:
        self._add("sum")

    def activate(self, *, normalise: bool = True) -> None:
        if normalise and self._workload.norm != "none":
            self.keep()
            self._add("batch norm" if self._workload.norm == "batch" else "layer norm", parameters=2 * self.width)
        self._add("activation")
        self.keep()

    def _add(self, kind: Kind, inputs: int = 0, parameters: int = 0) -> None:
        self.steps.append(Step(kind, self._reach, self.width, self._learned, inputs, parameters))

    def keep(self) -> None:
        if self.steps:
            self.steps[-1] = replace(self.steps[-1], kept=True)


def _stack(trace: _Trace, workload: Workload, classes: int) -> None:
    layers, hidden, all_rows = workload.layers, workload.hidden, workload.norm == "batch"
    if workload.residual:
        trace.start(layers, 0 if all_rows else min(layers, DEEP_PRUNING), narrow=True)
        trace.linear(hidden)
        for _ in trace.stages(layers):
            trace.activate()
            trace.convolve(hidden)
            trace.mix()
        trace.activate()
        trace.linear(classes)
        return
    pruned = int(workload.model != "gin") if all_rows else layers
    trace.start(layers, pruned, narrow=workload.input_dropout > 0 and not all_rows)
    fused = workload.model == "gcn" and workload.norm == "none" and not workload.recompute
    for _ in trace.stages(layers - 1):
        trace.convolve(hidden)
        if fused:
            trace.keep()
        else:
            trace.activate()
    trace.convolve(classes)


def _appnp(trace: _Trace, workload: Workload, classes: int) -> None:
    trace.start(workload.hops, min(workload.hops, DEEP_PRUNING), narrow=workload.norm != "batch")
    for _ in trace.stages(workload.layers - 1):
        trace.linear(workload.hidden)
        trace.activate()
    trace.linear(classes)
    for _ in range(workload.hops):
        trace.aggregate()
        trace.mix()


def _gcn2(trace: _Trace, workload: Workload, classes: int) -> None:
    trace.start(workload.layers, 0 if workload.norm == "batch" else min(workload.layers, DEEP_PRUNING), narrow=True)
    trace.linear(workload.hidden)
    trace.activate(normalise=False)
    for _ in trace.stages(workload.layers):
        trace.aggregate()
        trace.mix()
        trace.linear(workload.hidden, bias=False)
        trace.activate()
    trace.linear(classes)


_MODELS = {"gcn": _stack, "sage": _stack, "gin": _stack, "appnp": _appnp, "gcn2": _gcn2}
