"""The time below which this machine cannot do the products of one pruned GCN epoch."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import scipy.sparse as sp

from scripts.bench.floors import Machine


def epoch_floor(adjacency: sp.csr_matrix, train: np.ndarray, widths: Sequence[int], machine: Machine) -> float:
    """`adjacency` has its loops, and `widths` run from the features to the classes. ÂX counts as set-up."""
    seconds, rows = 0.0, train
    for inputs, outputs in reversed(list(pairwise(widths))[1:]):
        block = adjacency[rows]
        used = np.zeros(adjacency.shape[1], bool)
        used[block.indices] = True
        columns = np.flatnonzero(used)
        seconds += 2 * machine.sparse_seconds(block.nnz, len(rows), len(columns), min(inputs, outputs))
        seconds += 3 * machine.dense_seconds(len(rows if inputs <= outputs else columns), inputs, outputs)
        rows = columns
    return seconds + 2 * machine.dense_seconds(len(rows), *widths[:2])
