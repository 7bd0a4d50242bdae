"""From a model's outputs to the columns that users read, in their own names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgcn.partition.source import SIDES
from dgcn.predict.stream import Rows

_SPLITS = (None, "train", "val", "test")


@dataclass(frozen=True)
class Columns:
    """`Rows.arrays` may hold predictions, probabilities, embeddings, and labels with splits; or else, for edges into
    `Rows.ids`, their sources' ids and each layer's attention, or their score and rank."""

    task: str
    names: Sequence[str | int]
    """Of the classes, the labels of a multi-label task, or the regression's targets."""
    output: str
    num_sources: int = 0

    def table(self, rows: Rows, *, lists: bool) -> pa.Table:
        """With `lists`, a set of labels or an embedding is one list, and otherwise text or many columns."""
        arrays, columns = rows.arrays, {"id": rows.ids}
        if rows.sources is not None:
            columns = {"source": rows.sources, "target": rows.ids}
            for name in (name for name in arrays if name.startswith("layer")):
                columns |= _spread(f"{name}_head", range(arrays[name].shape[1]), arrays[name])
            columns |= {name: pa.array(arrays[name]) for name in ("rank", "score") if name in arrays}
        elif self.num_sources:
            columns["side"] = pa.array(SIDES).take((arrays["origins"] >= self.num_sources).astype(np.int8))
        if "predictions" in arrays:
            columns |= self._named("prediction", arrays["predictions"], lists)
        if "labels" in arrays:
            columns |= self._named("label", arrays["labels"], lists)
            columns["split"] = pa.array(_SPLITS).take(arrays["splits"])
        if "probabilities" in arrays:
            columns |= _spread("probability", self.names, arrays["probabilities"])
        if (embeddings := arrays.get("embeddings")) is not None:
            width = embeddings.shape[1]
            whole = {"embedding": pa.FixedSizeListArray.from_arrays(embeddings.ravel(), width)}
            columns |= whole if lists else _spread("embedding", range(width), embeddings)
        return pa.table(columns)

    def array(self, rows: Rows, span: slice) -> np.ndarray:
        if self.output != "classes":
            return rows.arrays[self.output][span]
        predictions = rows.arrays["predictions"][span]
        return self._padded_names[predictions] if self.task == "multiclass" else predictions

    @cached_property
    def lengths(self) -> np.ndarray:
        """Of the names, if `array` gives them as text."""
        as_names = self.output == "classes" and self.task == "multiclass"
        return np.array([len(name) for name in self.names if as_names and isinstance(name, str)], np.int64)

    @cached_property
    def _padded_names(self) -> np.ndarray:
        return np.array(self.names)

    @cached_property
    def name_array(self) -> pa.Array:
        return pa.array(self.names)

    def _named(self, column: str, values: np.ndarray, lists: bool) -> dict[str, pa.Array]:
        if self.task == "multiclass":
            return {column: self.name_array.take(pa.array(values, mask=values < 0))}
        if self.task == "regression":
            single = len(self.names) == 1
            return {column: _floats(values[:, 0])} if single else _spread(column, self.names, values)
        chosen = values > 0.5
        offsets = np.concatenate([[0], chosen.sum(1).cumsum()]).astype(np.int32)
        names = self.name_array if lists else self.name_array.cast(pa.string())
        sets = pa.ListArray.from_arrays(
            offsets, names.take(chosen.nonzero()[1]), mask=pa.array(np.isnan(values).all(1))
        )
        return {column: sets if lists else pc.binary_join(sets, self.separator)}

    @cached_property
    def separator(self) -> str:
        """Between the labels of one vertex: a semicolon, unless a name holds one."""
        used = set("".join(map(str, self.names)))
        return next((mark for mark in ";|," if mark not in used), "\n")


def _spread(prefix: str, names: Sequence[str | int], values: np.ndarray) -> dict[str, pa.Array]:
    by_column = np.ascontiguousarray(values.T)
    return {f"{prefix}_{name}": _floats(column) for name, column in zip(names, by_column, strict=True)}


def _floats(values: np.ndarray) -> pa.Array:
    return pa.array(values, from_pandas=True)  # NaN, a missing label, becomes an empty cell
