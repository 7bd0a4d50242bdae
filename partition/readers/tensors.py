"""Files saved by torch. Only arrays and plain containers are built from them, so they cannot run code."""

from __future__ import annotations

import pickle
import re
import struct
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dgcn.errors import DataError
from dgcn.partition.readers.arrays import Array, NamedArrays
from dgcn.partition.tables.words import role_of

_PYG_CLASSES = ("data.Data", "data.DataEdgeAttr", "data.DataTensorAttr", "storage.GlobalStorage")
_DAMAGE = (RuntimeError, OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, struct.error)
_NUMPY_NAMES = (
    "ndarray",
    "dtype",
    *(f"{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")),
)


def load_tensors(path: Path) -> tuple[Array | NamedArrays, bool]:
    """One array or several by name, and whether they were a PyG `Data`."""
    content, is_data = _load(path), False
    if isinstance(content, tuple) and len(content) in (2, 3) and isinstance(content[1], Mapping | None):
        # A PyG dataset's processed file, whose second item says where each graph starts.
        if content[1] and any(len(cuts) > 2 for cuts in content[1].values()):
            raise DataError(f"{path} holds several graphs; save the one to train on")
        content, is_data = content[0], True
    if isinstance(content, tuple | list) and len(content) == 1:
        content = content[0]
    if isinstance(content, _Inert):
        fields = vars(content)
        content, is_data = vars(fields["_store"]).get("_mapping", {}) if "_store" in fields else fields, True
    if not isinstance(content, Mapping):
        if (array := _as_array(content, str(path))) is None:
            raise DataError(f"{path} holds a {type(content).__name__}, not a tensor, an array or a PyG Data")
        return array, False
    arrays = NamedArrays()
    for key, value in ((str(key).strip("_"), value) for key, value in content.items() if value is not None):
        if role_of(key) and isinstance(value, list) and all(isinstance(item, int) for item in value):
            arrays[key] = Array(f"{path} ({key})", np.array(value))
        elif (array := _as_array(value, f"{path} ({key})")) is not None:
            arrays[key] = array
        else:
            arrays.others.append(key)
    return arrays, is_data or "edge_index" in arrays


class _Inert:
    """Stands in for PyG's classes: takes their attributes, and spares importing PyG."""


class _NumpyCall:
    """Stands in for what NumPy pickles. Its own code could be made to take the file's bytes for pointers."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def array(self) -> np.ndarray | None:
        """None unless it is an array or a scalar of plain numbers or text."""
        try:
            _, shape, kind, by_columns, content = self.state or (1, (), self.arguments[0], False, self.arguments[1])
            if not re.fullmatch(r"[<>|=][biufUS]\d+", code := kind.state[1] + kind.arguments[0]):
                return None
            return np.frombuffer(content, code).reshape(shape, order="F" if by_columns else "C").copy()
        except (AttributeError, IndexError, KeyError, TypeError, ValueError):
            return None


def _no_bytes() -> bytes:
    """Pickle spells the content of an empty array as a call of `bytes`."""
    return b""


def _load(path: Path) -> Any:
    import torch

    stand_ins: list[Any] = [(type("Inert", (_Inert,), {}), f"torch_geometric.data.{name}") for name in _PYG_CLASSES]
    stand_ins += [(type("Call", (_NumpyCall,), {}), f"numpy.{name}") for name in _NUMPY_NAMES]
    stand_ins.append((_no_bytes, "builtins.bytes"))
    allowed_elsewhere = torch.serialization.get_safe_globals()  # Importing PyG adds its real classes.
    torch.serialization.clear_safe_globals()
    try:
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        if re.search(r"Unsupported operand 149\b", str(error)):  # The frame that opens protocols 4 and 5.
            raise DataError(f"{path} cannot be loaded safely; save it with torch's default pickle_protocol") from None
        wanted = re.search(r"GLOBAL (\S+)", str(error))
        what = wanted[1] if wanted else "Python objects"
        raise DataError(
            f"{path} holds {what}, and only tensors, NumPy arrays and a plain PyG Data are safe to load"
        ) from None
    except _DAMAGE as error:
        raise DataError(f"{path} is truncated or damaged: {str(error).partition('.')[0][:200]}") from None
    finally:
        torch.serialization.add_safe_globals(allowed_elsewhere)


def _as_array(value: Any, name: str) -> Array | None:
    import torch

    if isinstance(value, int):
        return Array(name, np.array(value))
    if isinstance(value, _NumpyCall) and (values := value.array()) is not None:
        return Array(name, values)
    if not isinstance(value, torch.Tensor):
        return None
    value = value.detach() if value.layout == torch.strided else value.detach().to_dense()
    return Array(name, (value.float() if value.dtype == torch.bfloat16 else value).numpy())
