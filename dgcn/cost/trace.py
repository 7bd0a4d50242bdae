"""Learns what a model does by training it on a tiny graph.

The graph is a directed path that leads to its training vertices. Each hop away from them adds one vertex, so the
number of a matrix's rows tells its reach.
"""

from __future__ import annotations

import copy
import math
import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dgcn.comm.local import LocalCommunicator
from dgcn.cost.workload import Operation, Trace
from dgcn.errors import UsageError
from dgcn.graph import LocalGraph
from dgcn.grid import Grid
from dgcn.kernels import Neighbours, make_kernel
from dgcn.kernels.base import NeighbourKernel
from dgcn.partition import from_arrays

_VERTICES = 271
"""So a reach of about 240 hops counts as the whole graph, and every other fits a byte."""
_TRAINING_VERTICES = 19
"""More than a narrow model has columns, which keeps its activations from looking like its weights."""


def trace_model(
    model: nn.Module,
    features: int,
    *,
    keep_features: bool = True,
    prunes: bool = True,
    learns_inputs: bool = False,
    real_width: Callable[[int], int] = int,
) -> Trace:
    """The products, collectives and live matrices of `model(graph.x, graph.prune(mask))` and its backward pass.

    The model is made of `dgcn.nn`'s layers. A copy of it runs, in this process alone, so the model and torch's
    random state stay as they were. Only the dense products that run on the graph's kernel are seen.

    Args:
        features: The width of the model's input.
        keep_features: As for `dgcn.distribute`.
        prunes: False if the loss reads every vertex.
        learns_inputs: Whether the input has a gradient, as an embedding does.
        real_width: If `model` is a narrow stand-in for another, what each of its widths stands for.

    Raises:
        UsageError: If the model cannot be traced.
    """
    path = np.arange(_VERTICES)
    source = from_arrays(_VERTICES, path[1:], path[:-1], None, np.ones((_VERTICES, features)), order="natural")
    recorder = _Recorder(model, real_width)
    grid, kernel = Grid(_RecordingWorld(recorder)), cast(Any, _RecordingKernel(recorder))
    try:
        model = copy.deepcopy(model).cpu().train()
        graph = LocalGraph(grid, source, kernel=kernel, keep_features=keep_features, witness=recorder.move)
        pruned = graph.prune(torch.from_numpy(path < _TRAINING_VERTICES)) if prunes else graph
        graph.x.requires_grad_(learns_inputs)

        def step() -> list[Operation]:
            loss = model(graph.x, pruned).sum()
            # Each dense product has a weight gradient of the same cost.
            recorder.operations += [operation for operation in recorder.operations if operation.kind == "dense"]
            loss.backward()
            graph.x.grad = None
            return recorder.collect()

        with torch.random.fork_rng(devices=[]), torch.enable_grad(), recorder:
            recorder.hold(graph.x)
            first, later = step(), step()
            with torch.no_grad():
                for edges in (pruned, graph):
                    model.eval()(graph.x, edges)
        parameters = sum(math.prod(map(real_width, p.shape)) for p in model.parameters() if p.requires_grad)
    except Exception as error:
        raise UsageError(f"the model cannot be traced ({error!r})") from error
    setup = list((Counter(first) - Counter(later)).elements())
    return Trace(parameters, keep_features, setup, later, recorder.collect())


class _Recorder(TorchFunctionMode):
    """The list of operations. As a mode, it sees the activations that torch makes, such as sums and norms."""

    def __init__(self, model: nn.Module, real_width: Callable[[int], int]) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.real_width = real_width
        self._weight_shapes = {shape for p in model.parameters() for shape in (p.shape, p.shape[::-1])}
        self._held: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.requires_grad:
            self.hold(result)
        return result

    def add(self, kind: Any, rows: int, width: int, transposed: bool = False, exact: bool = False) -> None:
        reach = rows - _TRAINING_VERTICES if rows < _VERTICES else None
        self.operations.append(Operation(kind, reach, width, transposed, exact))

    def move(self, end: str, outputs: int, x: Tensor, transposed: bool, exact: bool) -> None:
        self.add(end, outputs, width := self.real_width(x.shape[1]), transposed, exact)
        weakref.finalize(x.untyped_storage(), self.add, end, outputs, -width)

    def hold(self, x: object, kind: str = "matrix") -> None:
        """If x is a new matrix with a row for each vertex of a reach, record it, and later that it is freed."""
        if not isinstance(x, Tensor) or x.dim() != 2 or x.shape in self._weight_shapes:
            return
        if _TRAINING_VERTICES <= len(x) <= _VERTICES and (storage := x.untyped_storage()) not in self._held:
            self._held.add(storage)
            self.add(kind, len(x), width := self.real_width(x.shape[1]))
            weakref.finalize(storage, self.add, kind, len(x), -width)

    def collect(self) -> list[Operation]:
        operations, self.operations = self.operations, []
        return operations


class _RecordingKernel:
    """Passes every call on to the CPU's kernel. Its sparse products only give zeros, since no value matters."""

    def __init__(self, recorder: _Recorder) -> None:
        self._recorder, self._kernel = recorder, make_kernel()
        self.on_neighbours = _RecordingNeighbours(recorder, self._kernel.on_neighbours)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._kernel, name)
        return partial(self._call, name) if callable(member) else member

    def prepare(self, block: Any, *args: Any, **kwargs: Any) -> Any:
        # The path ends at vertex 0, so only a transposed block has nothing in row 0.
        return SimpleNamespace(multiply=partial(self._multiply, bool(block.offsets[1] == 0)))

    wrap = prepare

    def thin(self, block: Any, mask: Any) -> Any:
        return block

    def _multiply(self, transposed: bool, x: Tensor, out: Tensor, *args: Any, **kwargs: Any) -> None:
        self._recorder.hold(x)
        self._recorder.add("sparse", min(len(x), len(out)), self._recorder.real_width(x.shape[1]), transposed)
        out.zero_()

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        recorder, result = self._recorder, getattr(self._kernel, name)(*args, **kwargs)
        recorder.hold(args[0])
        recorder.hold(result, "selection" if name == "take_rows" else "matrix")
        if name == "linear":
            recorder.add("dense", len(result), math.prod(map(recorder.real_width, args[1].shape)))
        return result


class _RecordingNeighbours:
    def __init__(self, recorder: _Recorder, kernel: NeighbourKernel) -> None:
        self._recorder, self._kernel = recorder, kernel

    def __getattr__(self, name: str) -> Any:
        return partial(self._call, name)

    def _call(self, name: str, neighbours: Neighbours, operand: Any, *args: Any, **kwargs: Any) -> Any:
        recorder, result = self._recorder, getattr(self._kernel, name)(neighbours, operand, *args, **kwargs)
        matrices = vars(result).values() if name == "attend" else result if name == "gradients" else [result]
        for x in matrices:
            recorder.hold(x)
        width = recorder.real_width((operand if isinstance(operand, Tensor) else operand.values).shape[1])
        transposed = kwargs.get("by_source", name == "sum_ties" and args[-1] is not None)
        recorder.add("neighbours", min(len(neighbours.rows), len(neighbours.columns)), width, transposed)
        return result


class _RecordingWorld(LocalCommunicator):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def all_reduce(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if kwargs["kind"] == "activations":
            width = tensor.shape[-1:].numel()
            self._recorder.add("all-reduce", _VERTICES, tensor.nbytes // width * self._recorder.real_width(width))
        return super().all_reduce(tensor, *args, **kwargs)
