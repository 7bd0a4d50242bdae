"""Turn the files that people have into one store that serves every grid."""

from dgcn.partition.arrays import from_arrays

__all__ = ["from_arrays"]
