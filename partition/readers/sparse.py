"""SciPy's sparse layouts in an .npz file, streamed, which `scipy.sparse.load_npz` cannot do."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse

from dgcn.errors import DataError
from dgcn.partition.entries import Entries
from dgcn.partition.files import reading
from dgcn.partition.ids import VertexIds
from dgcn.partition.raw import Context, Edges, Features
from dgcn.partition.readers.arrays import Archive, Array
from dgcn.partition.readers.pieces import EdgeBlocks, checked_entries, numbered_blocks, require_rows, whole_numbers
from dgcn.partition.spill import spans


@dataclass(frozen=True)
class SparseMatrix:
    name: str
    shape: tuple[int, int]
    layout: str
    """csr, csc or coo."""
    major: Array
    """The offsets or, in coo, the rows."""
    minor: Array
    values: Array

    @classmethod
    def from_archive(cls, archive: Archive, prefix: str = "") -> SparseMatrix:
        layout = str(archive["format"].read().astype(str)) if not prefix and "format" in archive else "csr"
        if layout not in ("csr", "csc", "coo"):
            with reading(archive.name):
                return cls.from_scipy(archive.name, scipy.sparse.load_npz(archive.name))
        shape = whole_numbers(archive[f"{prefix}shape"].read(), archive.name).reshape(-1).tolist()
        keys = ("row", "col") if layout == "coo" else (f"{prefix}indptr", f"{prefix}indices")
        major, minor, values = (archive[key].require_numbers() for key in (*keys, f"{prefix}data"))
        if len(shape) != 2:
            raise DataError(f"{archive.name} has the shape {shape}, which is not a matrix's")
        majors = minor.shape if layout == "coo" else (shape[layout == "csc"] + 1,)
        if len(minor.shape) != 1 or minor.shape != values.shape or major.shape != majors:
            raise DataError(f"{archive.name} is damaged: the lengths of its arrays do not agree")
        return cls(archive.name, (shape[0], shape[1]), layout, major, minor, values)

    @classmethod
    def from_scipy(cls, name: str, matrix: scipy.sparse.spmatrix) -> SparseMatrix:
        coo = scipy.sparse.coo_matrix(matrix)
        return cls(
            name, coo.shape, "coo", *(Array(name, part).require_numbers() for part in (coo.row, coo.col, coo.data))
        )

    def triples(self, step: int, with_values: bool = True) -> EdgeBlocks:
        values = self.values.blocks(step) if with_values else None
        majors = self.major.blocks(step) if self.layout == "coo" else self._expanded_offsets(step)
        for major, minor in zip(majors, self.minor.blocks(step), strict=True):
            rows, columns = (minor, major) if self.layout == "csc" else (major, minor)
            yield rows, columns, None if values is None else next(values)

    def _expanded_offsets(self, step: int) -> Iterator[np.ndarray]:
        offsets, count = whole_numbers(self.major.read(), self.name), self.minor.shape[0]
        if offsets[0] != 0 or offsets[-1] != count or np.any(offsets[1:] < offsets[:-1]):
            raise DataError(f"{self.name} is damaged: its offsets do not ascend from 0 to {count:,}")
        for start, stop in spans(count, step):
            first, last = np.searchsorted(offsets, np.array([start, stop - 1], offsets.dtype), side="right") - 1
            yield np.repeat(np.arange(first, last + 1), np.diff(np.clip(offsets[first : last + 2], start, stop)))


class SparseArray(Array):
    """A SciPy matrix among dense arrays, made dense a block at a time."""

    def __init__(self, name: str, values: scipy.sparse.spmatrix) -> None:
        if values.format in ("csr", "csc"):
            values.check_format(full_check=True)
        self.name, self.shape, self.dtype, self._rows = name, values.shape, values.dtype, values.tocsr()

    @property
    def matrix(self) -> SparseMatrix:
        return SparseMatrix.from_scipy(self.name, self._rows)

    def read(self) -> np.ndarray:
        return self._rows.toarray()

    def blocks(self, rows: int) -> Iterator[np.ndarray]:
        return (self._rows[start:stop].toarray() for start, stop in spans(self.shape[0], rows))


def adjacency_ids(matrix: SparseMatrix, base: int = 0) -> VertexIds:
    if matrix.shape[0] != matrix.shape[1]:
        raise DataError(
            f"{matrix.name} is {matrix.shape[0]:,} × {matrix.shape[1]:,}, but an adjacency matrix is square"
        )
    return VertexIds.numbered(matrix.shape[0], matrix.name, base)


def matrix_edges(matrix: SparseMatrix, context: Context, *, pattern: bool = False) -> Edges:
    """Entry (i, j) is an edge from i to j. With `pattern` the values are never read."""
    step = context.workspace.chunk_entries
    plain = pattern or all(np.all(block == 1) for block in matrix.values.blocks(step))

    def chunks() -> Iterator[Entries]:
        return checked_entries(matrix.triples(step, not plain), matrix.shape[0], matrix.name)

    edges = Edges(matrix.name, chunks, matrix.minor.shape[0], not plain, "matrix", one_way=not pattern)
    return edges if plain else valued_edges(edges, context)


def valued_edges(edges: Edges, context: Context) -> Edges:
    """A matrix's values are weights, but a stored zero is no edge."""
    weighted = not context.request.ignore_weights

    def chunks() -> Iterator[Entries]:
        zeros = 0
        for chunk in edges.chunks():
            kept = chunk.select(np.asarray(chunk.weights != 0))
            zeros += len(chunk.keys) - len(kept.keys)
            yield kept if weighted else Entries(kept.keys)
        if zeros:
            context.note(f"{zeros:,} stored zeros were dropped from the edges")

    if weighted:
        context.note("the matrix's values are the edge weights; --ignore-weights drops them")
    return replace(edges, chunks=chunks, weighted=weighted)


def sparse_features(matrix: SparseMatrix, count: int, context: Context) -> Features:
    require_rows(matrix.name, matrix.shape[0], count)

    def dense_blocks() -> Iterator[np.ndarray]:
        with reading(matrix.name):
            values, major, minor = matrix.values.read().astype(np.float32), matrix.major.read(), matrix.minor.read()
            if matrix.layout == "coo":
                whole = scipy.sparse.coo_matrix((values, (major, minor)), matrix.shape)
            else:
                whole = getattr(scipy.sparse, f"{matrix.layout}_matrix")((values, minor, major), matrix.shape)
                whole.check_format(full_check=True)
        rows = whole.tocsr()
        for start, stop in spans(count, context.workspace.block_rows(matrix.shape[1])):
            yield rows[start:stop].toarray()

    return Features(matrix.name, matrix.shape[1], lambda: numbered_blocks(dense_blocks()))
