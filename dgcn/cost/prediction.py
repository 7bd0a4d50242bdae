"""Bytes, messages, work and memory of the stationary schedule on one grid."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from dgcn._util.choices import EXACT_BITS, packed_row_bytes
from dgcn.cost.gpu_memory import GpuMemory
from dgcn.cost.links import PairWork
from dgcn.cost.memory import Memory
from dgcn.cost.statistics import GraphStatistics, ReachCounts
from dgcn.cost.workload import Operation, products
from dgcn.layout import GridShape, Layout


@dataclass(frozen=True)
class Prediction:
    """For one epoch with the dense reducer. Bytes are those that all ranks together send."""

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
    peak_memory_bytes: int
    """The resident memory of the largest rank, on its host."""
    peak_device_memory_bytes: int = 0
    """On the fullest GPU, if there are GPUs."""

    @property
    def working_memory_bytes(self) -> int:
        """Where a rank computes, which decides whether a grid fits."""
        return self.peak_device_memory_bytes or self.peak_memory_bytes

    @property
    def epoch_bytes(self) -> int:
        return self.activation_bytes + self.gradient_bytes


def predict(statistics: GraphStatistics, shape: GridShape) -> Prediction:
    workload, sizes, layout = statistics.workload, statistics.sizes, statistics.layout(shape)
    counts, trace = cache(partial(statistics.counts, shape)), workload.trace
    sent, received, messages = _traffic(trace.step, statistics, layout, counts)
    rehearsed = sent if trace.rehearsal is None else _traffic(trace.rehearsal, statistics, layout, counts)[0]
    setup = rehearsed.sum()
    sparse, dense = np.zeros((2, shape.size))

    for operation in trace.step:
        reach, width = statistics.pruned(operation.reach), operation.width
        if operation.kind == "dense":
            dense += 2.0 * counts(reach).vertices * width
        if operation.kind in ("sparse", "neighbours"):
            sparse += 2.0 * counts(reach).entries * width

    pairs = PairWork(sizes, workload, shape)
    if trace.pair_width:
        passes = layout.passes(trace.pair_width)
        row_bytes = sum(_row_bytes(len(span), workload.activation_bits, workload.value_bytes) for span in passes)
        each = (pairs.rows_sent * row_bytes + pairs.pair_bytes) / shape.size
        sent, received, sparse, dense = sent + each, received + each, sparse + pairs.flops[0], dense + pairs.flops[1]
        setup += each * shape.size
        messages += 2 * len(passes) * _messages(layout, workload.overlap, "sparse") + 4 * (shape.size - 1)

    reaches = {statistics.pruned(operation.reach) for operation in trace.setup + products(trace.step)}
    setup += _adjacency_bytes(layout, counts(None), sizes.weighted, len(reaches - {None}))
    is_whole = any(statistics.pruned(product.reach) is None for product in products(trace.setup + trace.step))
    if is_whole or workload.edge_dropout:  # the masks of the rows that the whole graph uses
        setup += sizes.vertices * (shape.rows + shape.columns - 2)
    setup += counts(None).sent.sum() * workload.value_bytes * sum(product.width for product in products(trace.setup))
    if workload.edge_dropout or workload.attention_dropout or trace.pair_width:  # the original ids
        setup += 8 * sizes.vertices * (shape.rows + shape.columns - 2)
    if trace.pair_width:  # each vertex's position
        setup += 4 * sizes.vertices * (shape.size - 1)
    gradients = _ring_bytes(shape, 4 * (trace.parameters + 1))  # the loss travels with them
    memory = (GpuMemory if workload.device == "cuda" else Memory)(statistics, layout, counts)
    steps = pairs.steps
    return Prediction(
        shape,
        activation_bytes=round(steps * sent.sum()),
        gradient_bytes=steps * gradients,
        setup_bytes=round(setup),
        busiest_bytes=round(steps * (np.maximum(sent, received).max() + gradients / shape.size)),
        messages=steps * (messages + 2 * (shape.size - 1)),
        sparse_flops=round(steps * sparse.max()),
        dense_flops=round(steps * dense.max()),
        peak_memory_bytes=round(memory.peak().max()),
        peak_device_memory_bytes=round(memory.device_peak().max()) if isinstance(memory, GpuMemory) else 0,
    )


def _traffic(
    operations: list[Operation], statistics: GraphStatistics, layout: Layout, counts: Callable[..., ReachCounts]
) -> tuple[np.ndarray, np.ndarray, int]:
    """The bytes that each rank sends and receives, and its messages."""
    workload, shape, messages = statistics.workload, layout.shape, 0
    sent, received = np.zeros((2, shape.size))
    for operation in operations:
        reach, width = statistics.pruned(operation.reach), operation.width
        if operation.kind == "all-reduce":
            each = _ring_bytes(shape, width) / shape.size
            sent, received, messages = sent + each, received + each, messages + 2 * (shape.size - 1)
        elif operation.kind in ("sparse", "sources", "destinations") and width > 0:
            coding = (EXACT_BITS, 4) if operation.exact else (workload.activation_bits, workload.value_bytes)
            passes, (out, back) = layout.passes(width), counts(reach).moved(operation.kind)
            row_bytes = sum(_row_bytes(len(span), *coding) for span in passes)
            # On the whole of a symmetric graph, the backward product reuses the forward one's plan.
            if operation.transposed and not (
                operation.kind == "sparse" and reach is None and statistics.sizes.symmetric
            ):
                out, back = back, out
            sent, received = sent + out * row_bytes, received + back * row_bytes
            messages += len(passes) * _messages(layout, workload.overlap, operation.kind)
    return sent, received, messages


def _ring_bytes(shape: GridShape, size: int) -> int:
    return 2 * (shape.size - 1) * size


def _row_bytes(width: int, bits: int, value_bytes: int) -> int:
    return width * value_bytes if bits == EXACT_BITS else packed_row_bytes(width, bits)


def _messages(layout: Layout, overlap: bool, kind: str) -> int:
    rows, columns = layout.shape.rows, layout.shape.columns
    groups = {"sparse": (rows, columns), "sources": (rows,), "destinations": (columns,)}[kind]
    return sum((size - 1) * (layout.panels(size) if overlap else 1) for size in groups)


def _adjacency_bytes(layout: Layout, whole: ReachCounts, weighted: bool, pruned_hops: int) -> float:
    """The blocks with their row lengths, each vertex's community, and each pruned layer's masks of the rows in use."""
    row_peers, column_peers = layout.shape.columns - 1, layout.shape.rows - 1
    per_vertex = 4 * row_peers + 4 * (row_peers + column_peers) + pruned_hops * (2 * row_peers + column_peers)
    return whole.foreign_entries.sum() * (8 if weighted else 4) + per_vertex * layout.num_vertices
