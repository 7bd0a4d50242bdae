"""Renumbering against SciPy's indexing."""

import numpy as np
import pytest
import scipy.sparse

from dgcn.partition.entries import Matrix, offsets_of
from dgcn.partition.renumber import in_stretches, interleaved
from dgcn.partition.spill import Workspace


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("size", "entries", "memory"),
    [(1, 0, 1), (300, 0, 1), (300, 5000, 1), (300, 5000, 1 << 16), (70_000, 50_000, 1 << 28)],
    ids=["one vertex", "no entries", "rows longer than a stretch", "several stretches", "keys past 32 bits"],
)
def test_a_renumbered_matrix_is_the_permuted_one(tmp_path, size, entries, memory, weighted):
    random = np.random.default_rng(size + memory)
    rows, columns = random.integers(0, size, (2, entries))
    given = scipy.sparse.csr_matrix((random.random(entries, np.float32), (rows**2 // size, columns)), (size, size))
    origins = random.permutation(size)
    expected = given[origins][:, origins].sorted_indices()

    matrix = Matrix(given.indptr.astype(np.int64), given.indices, given.data if weighted else None)
    with Workspace(tmp_path, memory, cores=2) as workspace:
        stretches = in_stretches(matrix, np.argsort(origins), workspace, workspace.spool, int)
        pieces = list(interleaved(stretches, offsets_of(np.diff(expected.indptr)), workspace))
    for parts, wanted in zip(zip(*pieces, strict=True), (expected.indices, expected.data)[: 1 + weighted], strict=True):
        np.testing.assert_array_equal(np.concatenate(parts), wanted)
