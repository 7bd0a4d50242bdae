"""Activation recomputation that replays dropout, rounding and batch statistics exactly."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dgcn.graph import LocalGraph
from dgcn.kernels.base import first_order

State = tuple[Tensor, ...]
Stage = Callable[..., State]


def run_stages(stages: Sequence[Stage], state: State, model: nn.Module, graph: LocalGraph, recompute: bool) -> State:
    """With `recompute`, keep only every √n-th state of n stages; backward computes the others again."""
    if not (recompute and stages and torch.is_grad_enabled()):
        return _run(stages, state)
    length = max(1, round(math.sqrt(len(stages))))
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    segments = [stages[start : start + length] for start in range(0, len(stages), length)]
    for segment in segments[:-1]:
        state = _Segment.apply(segment, model, graph, len(state), *state, *parameters)
    # Backward begins with the last segment, so dropping its activations would save nothing.
    return _run(segments[-1], state)


def _run(stages: Sequence[Stage], state: State) -> State:
    for stage in stages:
        state = stage(*state)
    return state


class _Segment(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stages: Sequence[Stage], model: nn.Module, graph: LocalGraph, count: int, *inputs: Tensor
    ) -> State:
        ctx.save_for_backward(*inputs[:count])
        ctx.arguments = stages, model, graph, inputs[count:]
        ctx.positions = graph.dropout_keys.position, graph.rounding_keys.position
        # With autograd on, products are quantised as they will be the second time.
        with torch.enable_grad():
            return tuple(out.detach() for out in _run(stages, _leaves(inputs[:count])))

    @staticmethod
    @first_order
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        stages, model, graph, parameters = ctx.arguments
        state = _leaves(ctx.saved_tensors)
        buffers = [buffer.clone() for buffer in model.buffers()]
        with _rewound(graph, ctx.positions), torch.enable_grad():
            outputs = _run(stages, state)
        inputs = [*state, *parameters]
        pairs = [pair for pair in zip(outputs, gradients, strict=True) if pair[0].requires_grad]
        found: Iterator[Tensor | None] = iter(())
        if pairs:
            outputs, gradients = zip(*pairs, strict=True)
            wanted = [tensor for tensor in inputs if tensor.requires_grad]
            found = iter(torch.autograd.grad(outputs, wanted, gradients, allow_unused=True))
        for buffer, value in zip(model.buffers(), buffers, strict=True):
            buffer.data.copy_(value)
        return None, None, None, None, *(next(found, None) if tensor.requires_grad else None for tensor in inputs)


def _leaves(state: Sequence[Tensor]) -> State:
    """Constants keep their identity, by which the features are recognised."""
    return tuple(tensor.detach().requires_grad_() if tensor.requires_grad else tensor for tensor in state)


@contextmanager
def _rewound(graph: LocalGraph, positions: tuple[tuple[int, int], tuple[int, int]]) -> Iterator[None]:
    dropout, rounding = graph.dropout_keys, graph.rounding_keys
    now = dropout.position, rounding.position
    dropout.position, rounding.position = positions
    try:
        yield
    finally:
        dropout.position, rounding.position = now
