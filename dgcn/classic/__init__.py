"""Textbook 2D SUMMA on a square grid, as in CAGNET (Tripathy, Yelick and Buluç, SC'20)."""

from dgcn.classic.matrices import DenseMatrix, SparseMatrix
from dgcn.classic.summa import Summa

__all__ = ["DenseMatrix", "SparseMatrix", "Summa"]
