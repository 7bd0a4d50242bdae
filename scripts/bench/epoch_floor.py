"""What the products of one pruned epoch would take at this machine's measured rates, with all other work free.

Each entry of a sparse product reads a row at a random place: within its community or, for the rest, anywhere. A read
costs what `floors` measures for a table of that size, or what the best cut into tiles brings it down to.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import scipy.sparse as sp

from dgcn.config.model import ATTENTION, ModelOptions
from dgcn.layout import WHOLE_GRAPH_SHARE
from scripts.bench.floors import Machine

_TILE_SIDES = 2.0 ** np.arange(8, 25)
_LEAST_SKIPPING_WIDTH = 64


@dataclass(frozen=True)
class Scatter:
    """The entries inside each community and, last, those between them."""

    entries: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    """Over how many equally used ones they spread as much. Hubs make that fewer than there are."""
    shape: tuple[int, int]
    """The rows, and the columns that are used."""

    @classmethod
    def of(cls, block: sp.csr_matrix, of_rows: np.ndarray, of_columns: np.ndarray) -> "Scatter":
        """From the communities of the rows and of the columns, counted from 0."""
        lengths, uses = np.diff(block.indptr), np.bincount(block.indices, minlength=block.shape[1])
        inside = of_columns[block.indices] == np.repeat(of_rows, lengths)
        own_lengths = np.diff(np.append(0, np.cumsum(inside))[block.indptr])
        own_uses = np.bincount(block.indices[inside], minlength=block.shape[1])
        count = int(of_columns.max()) + 1

        def spread(communities: np.ndarray, own: np.ndarray, everywhere: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            groups, counts = np.append(communities, np.full(len(own), count)), np.append(own, everywhere - own)
            total, pairs, used = (np.bincount(groups, terms) for terms in (counts, counts * (counts - 1.0), counts > 0))
            return total, np.clip(total**2 / np.maximum(pairs, 1), 1, np.maximum(used, 1))

        entries, rows = spread(of_rows, own_lengths, lengths)
        return cls(entries, rows, spread(of_columns, own_uses, uses)[1], (block.shape[0], np.count_nonzero(uses)))

    def transposed(self) -> "Scatter":
        return Scatter(self.entries, self.columns, self.rows, self.shape[::-1])

    def seconds(self, width: int, machine: Machine) -> float:
        """The reads, and operand, result and 16-bit indices passing once through memory."""
        entries, rows, columns = (values[:, None, None] for values in (self.entries, self.rows, self.columns))
        height, length = np.minimum(_TILE_SIDES[:, None], rows), np.minimum(_TILE_SIDES, columns)
        density, far = entries / (rows * columns), machine.row_seconds(columns, width)
        # A tile loads the columns that it uses, and each of its rows that has entries updates a sum.
        loads = rows / height * columns * -np.expm1(-density * height)
        updates = rows * columns / length * -np.expm1(-density * length)
        tiled = loads * far + entries * machine.row_seconds(length, width)
        tiled += 2 * updates * machine.row_seconds(height, width)
        reads = np.minimum(tiled, entries * far).min((1, 2)).sum()
        return reads + machine.memory_seconds(4 * width * sum(self.shape) + 2 * self.entries.sum())


def epoch_floor(
    adjacency: sp.csr_matrix,
    communities: np.ndarray,
    train: np.ndarray,
    options: ModelOptions,
    ends: Sequence[int],
    machine: Machine,
) -> tuple[float, float]:
    """Of the dense products and of the sparse ones. `adjacency` has its loops, and `ends` are the features and classes.

    The product of the features counts as set-up. Attention counts as one product each way. Where the kernel can skip a
    ReLU's zeros, half of the multiply-adds count.
    """
    size, hidden, attends = adjacency.shape[0], options.hidden, options.model in ATTENTION
    widths = (
        [hidden] * (options.layers + 1) if options.residual else [ends[0], *[hidden] * (options.layers - 1), ends[1]]
    )
    everything, scatter, sparse = np.arange(size), None, 0.0
    zeros = 0.5 * (hidden >= _LEAST_SKIPPING_WIDTH)
    dense = (3 - 2 * zeros) * machine.dense_seconds(len(train), hidden, ends[1]) if options.residual else 0.0
    rows = everything if options.residual and options.norm == "batch" else train
    for layer, (inputs, outputs) in reversed(list(enumerate(pairwise(widths)))):
        if scatter is None or scatter.shape[0] < size:
            block = adjacency[rows] if len(rows) < size else adjacency
            scatter, columns = (
                Scatter.of(block, communities[rows], communities),
                np.flatnonzero(np.bincount(block.indices)),
            )
        is_first = layer == 0 and not options.residual
        is_constant, is_pruned = is_first and not attends, len(rows) < WHOLE_GRAPH_SHARE * size
        aggregates_first = is_constant or (not attends and (inputs < outputs or (inputs == outputs and is_pruned)))
        # Forward and the weight's gradient read the input, and the input's gradient reads the output's.
        passes = on_input = 2 if is_first else 3 - 2 * zeros
        if aggregates_first and not is_first:
            ends_in_relu = options.norm == "none" and not options.residual and layer < options.layers - 1
            passes = 3 - zeros * ends_in_relu
        if not is_constant:
            width = inputs if aggregates_first else outputs
            sparse += scatter.seconds(width, machine) + scatter.transposed().seconds(width, machine)
        dense += passes * machine.dense_seconds(len(rows if aggregates_first else columns), inputs, outputs)
        dense += on_input * machine.dense_seconds(len(rows), inputs, outputs) * (options.model == "sage")
        rows = everything if options.norm == "batch" else columns
    return dense + 2 * machine.dense_seconds(len(rows), ends[0], hidden) * options.residual, sparse
