"""MATLAB's .mat files, through SciPy."""

from __future__ import annotations

import signal
import subprocess
import sys
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dgcn.errors import DataError
from dgcn.partition.files import reading
from dgcn.partition.ids import VertexIds
from dgcn.partition.raw import Edges
from dgcn.partition.readers.arrays import Array, NamedArrays
from dgcn.partition.readers.bundles import USUAL_KEYS, BundleReader, role_keys
from dgcn.partition.readers.pieces import is_mask
from dgcn.partition.readers.sparse import SparseArray

_TRIAL = "import sys; sys.path[:] = sys.argv[2:]; import scipy.io; scipy.io.loadmat(sys.argv[1])"


def load_matlab(path: Path) -> NamedArrays:
    """The whole file in memory. The fields of a struct, such as SuiteSparse's Problem.A, are arrays of their own."""
    import scipy.io

    with reading(path), open(path, "rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # Altered bytes can crash SciPy's reader, so another process goes first.
        trial = subprocess.run([sys.executable, "-c", _TRIAL, path, *sys.path], capture_output=True)
        if -trial.returncode in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):
            raise ValueError("it crashes SciPy's reader")
        try:
            content = scipy.io.loadmat(file)
        except NotImplementedError:
            raise DataError(f"{path} is in MATLAB's HDF5 format, 7.3; save it again with -v7") from None
        except (scipy.io.matlab.MatReadError, TypeError, IndexError, KeyError, zlib.error) as error:
            raise ValueError(error) from None
        arrays = NamedArrays()
        for key, value in _variables({key: value for key, value in content.items() if not key.startswith("__")}):
            if scipy.sparse.issparse(value):
                arrays[key] = SparseArray(f"{path} ({key})", value)
            elif isinstance(value, np.ndarray) and (values := _plain(value)) is not None:
                arrays[key] = Array(f"{path} ({key})", values)
            else:
                arrays.others.append(key)
    return arrays


def _variables(content: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in content.items():
        if isinstance(value, np.ndarray) and value.dtype.names and value.size == 1:
            yield from _variables({field: value[field].item() for field in value.dtype.names}, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _plain(values: np.ndarray) -> np.ndarray | None:
    """MATLAB has no vectors, only matrices of one row or column. It pads text, or keeps each word in a cell."""
    if values.dtype == object and all(
        np.shape(cell) in ((0,), (1,)) and cell.dtype.kind == "U" for cell in values.flat
    ):
        values = np.array(["".join(cell) for cell in values.flat], str).reshape(values.shape)
    if values.dtype.kind not in "biufU":
        return None
    values = np.char.rstrip(values) if values.dtype.kind == "U" else values
    return values.reshape(-1) if values.ndim == 2 and 1 in values.shape else values


class MatlabReader(BundleReader):
    """Adds the names that the field's .mat files use. Their lists of vertices may count from 0 or from 1."""

    keys = USUAL_KEYS | {
        "edges": ("network", "Network", "net", "adj", "A", "Problem.A"),
        "features": (*USUAL_KEYS["features"], "X", "Attributes", "attrb"),
        "labels": (*USUAL_KEYS["labels"], "Y", "Label", "group", "gnd"),
    }
    standard = False

    def usual_edges(self) -> Array | None:
        shapes = {key: self.bundle[key].shape for key in self.bundle if key not in self.keys["features"]}
        square = [key for key, shape in shapes.items() if len(shape) == 2 and shape[0] == shape[1]]
        found = [key for key in square if key in self.keys["edges"]] or square
        if len(found) > 1:
            raise DataError(
                f"{self.name}: both {found[0]} and {found[1]} may be the adjacency matrix; choose with --array"
                " edges=NAME"
            )
        return self.take(*found, *USUAL_KEYS["edges"], *(shapes if len(shapes) == 1 else ()))

    def indexed(self, index: Array) -> tuple[VertexIds, Edges]:
        ends = index.require_numbers().read()
        base = self._base(ends, index.name)
        ids, edges = super().indexed(Array(index.name, ends - float(base)))
        return VertexIds.numbered(len(ids), self.name, base), edges

    def splits(self, ids: VertexIds) -> np.ndarray | None:
        keys = role_keys(self.bundle, self.name, self.context).values()
        sets = {key: self.bundle[key].require_numbers().read() for key in keys}
        if lists := {key: values for key, values in sets.items() if values.size and not is_mask(values)}:
            base = self._base(np.concatenate([values.reshape(-1) for values in lists.values()]), self.name, len(ids))
            assert isinstance(self.bundle, NamedArrays)
            self.bundle.update({key: Array(self.name, values - float(base)) for key, values in lists.items()})
        return super().splits(ids)

    def _base(self, vertices: np.ndarray, name: str, count: int | None = None) -> int:
        if (base := self.context.request.id_base) is None:
            if vertices.min(initial=1) > 0 and vertices.max(initial=0) != count:
                raise DataError(f"{name} may count vertices from 1, as MATLAB does, or from 0; say --id-base 1 or 0")
            base = int(vertices.min() > 0)
        return base
