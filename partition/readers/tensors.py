"""Files saved by torch. Only tensors and plain containers are built from them, so they cannot run code."""

from __future__ import annotations

import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dgcn.errors import DataError
from dgcn.partition.readers.arrays import Array

_PYG_CLASSES = ("data.Data", "data.DataEdgeAttr", "data.DataTensorAttr", "storage.GlobalStorage")


def load_tensors(path: Path) -> tuple[Array | dict[str, Array], bool]:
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
            raise DataError(f"{path} holds a {type(content).__name__}, not a dense tensor or a PyG Data")
        return array, False
    arrays = {str(key).strip("_"): _as_array(value, f"{path} ({key})") for key, value in content.items()}
    return {key: array for key, array in arrays.items() if array is not None}, is_data or "edge_index" in arrays


class _Inert:
    """Stands in for PyG's classes: takes their attributes, and spares importing PyG."""


def _load(path: Path) -> Any:
    import torch

    stand_ins: list[Any] = [(type("Inert", (_Inert,), {}), f"torch_geometric.data.{name}") for name in _PYG_CLASSES]
    allowed_elsewhere = torch.serialization.get_safe_globals()  # Importing PyG adds its real classes.
    torch.serialization.clear_safe_globals()
    try:
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        wanted = re.search(r"GLOBAL (\S+)", str(error))
        what = wanted[1] if wanted else "Python objects"
        raise DataError(f"{path} holds {what}, and only tensors and a plain PyG Data are safe to load") from None
    except (RuntimeError, OSError, EOFError, ValueError, KeyError, IndexError, TypeError, AttributeError) as error:
        raise DataError(f"{path} is truncated or damaged: {str(error).partition('.')[0][:200]}") from None
    finally:
        torch.serialization.add_safe_globals(allowed_elsewhere)


def _as_array(value: Any, name: str) -> Array | None:
    import torch

    if isinstance(value, int):
        return Array(name, np.array(value))
    if not isinstance(value, torch.Tensor):
        return None
    value = value.detach() if value.layout == torch.strided else value.detach().to_dense()
    return Array(name, (value.float() if value.dtype == torch.bfloat16 else value).numpy())
