"""Bytes, messages, work and memory of the stationary schedule on one grid."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from dgcn._util.choices import EXACT_BITS, packed_row_bytes
from dgcn.cost.memory import peak_memory
from dgcn.cost.steps import steps_of
from dgcn.cost.survey import Exchange, Survey
from dgcn.layout import GridShape, Layout


@dataclass(frozen=True)
class Prediction:
    """For one training step with the dense reducer. Bytes are those that all ranks together send."""

    shape: GridShape
    activation_bytes: int
    gradient_bytes: int
    setup_bytes: int
    """Once: the adjacency, the index lists, the product of the features and a rehearsal of the step."""
    busiest_bytes: int
    """The most that one rank sends or receives."""
    messages: int
    """That one rank sends."""
    sparse_flops: int
    """Of the busiest rank, like `dense_flops`."""
    dense_flops: int
    memory_bytes: tuple[int, ...]
    """Peak resident memory by rank, on a CPU with the native kernel."""

    @property
    def epoch_bytes(self) -> int:
        return self.activation_bytes + self.gradient_bytes

    @property
    def peak_memory_bytes(self) -> int:
        return max(self.memory_bytes)


def predict(survey: Survey, shape: GridShape) -> Prediction:
    workload, sizes, layout = survey.workload, survey.sizes, survey.layout(shape)
    steps = steps_of(workload, sizes.features, sizes.classes)
    exchange, vertices = cache(partial(survey.exchange, shape)), cache(partial(survey.vertices, shape))
    sent, received, sparse, dense = np.zeros((4, shape.size))
    reaches = {survey.pruned(step.reach) for step in steps if step.kind.endswith("product")}
    setup, messages = _adjacency_bytes(layout, exchange(None), sizes.weighted, len(reaches - {None})), 0

    for step in steps:
        reach, repeats = survey.pruned(step.reach), 1 + step.recomputed
        if step.kind == "linear":
            dense += 2.0 * vertices(reach) * step.inputs * step.width * (repeats + 1 + step.backward)
        elif step.kind == "batch norm":
            statistics = _ring_bytes(shape, (24 * repeats + 8) * step.width) / shape.size
            sent, received = sent + statistics, received + statistics
            messages += (repeats + 1) * 2 * (shape.size - 1)
        elif step.kind == "constant product":
            setup += exchange(None).sent.sum() * step.width * workload.value_bytes
        elif step.kind == "product":
            rows, passes = exchange(reach), layout.passes(step.width)
            row_bytes = sum(_row_bytes(len(span), workload.activation_bits, workload.value_bytes) for span in passes)
            forward = rows.sent, rows.received
            backward = forward if reach is None and sizes.symmetric else forward[::-1]
            for outgoing, incoming in [forward] * repeats + [backward] * step.backward:
                sent += outgoing * row_bytes
                received += incoming * row_bytes
                sparse += 2.0 * rows.entries * step.width
                messages += len(passes) * _messages(layout, workload.overlap)

    gradients = _ring_bytes(shape, 4 * (sum(step.parameters for step in steps) + 1))  # the loss travels with them
    return Prediction(
        shape,
        activation_bytes=round(sent.sum()),
        gradient_bytes=gradients,
        setup_bytes=round(setup + sent.sum()),
        busiest_bytes=round(np.maximum(sent, received).max() + gradients / shape.size),
        messages=messages + 2 * (shape.size - 1),
        sparse_flops=round(sparse.max()),
        dense_flops=round(dense.max()),
        memory_bytes=tuple(map(round, peak_memory(survey, layout, steps, exchange, vertices))),
    )


def _ring_bytes(shape: GridShape, size: int) -> int:
    return 2 * (shape.size - 1) * size


def _row_bytes(width: int, bits: int, value_bytes: int) -> int:
    return width * value_bytes if bits == EXACT_BITS else packed_row_bytes(width, bits)


def _messages(layout: Layout, overlap: bool) -> int:
    groups = layout.shape.rows, layout.shape.columns
    return sum((size - 1) * (layout.panels(size) if overlap else 1) for size in groups)


def _adjacency_bytes(layout: Layout, whole: Exchange, weighted: bool, pruned_hops: int) -> float:
    """The blocks with their row lengths, each vertex's community, and for every hop the masks of the rows in use."""
    row_peers, column_peers = layout.shape.columns - 1, layout.shape.rows - 1
    per_vertex = 4 * row_peers + 5 * (row_peers + column_peers) + pruned_hops * (2 * row_peers + column_peers)
    return whole.foreign_entries.sum() * (8 if weighted else 4) + per_vertex * layout.num_vertices
