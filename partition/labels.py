"""What the labels mean."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dgcn.errors import DataError
from dgcn.partition.arrays import labelled
from dgcn.partition.ids import VertexIds
from dgcn.partition.label_bits import LabelBits
from dgcn.partition.missing_labels import missing_numbers
from dgcn.partition.raw import MAX_WIDTH, Context, Labels
from dgcn.partition.source import TEST, TRAIN, VALIDATION, Task

MOST_INFERRED_CLASSES = 100
ROLE_NAMES = {TRAIN: "train", VALIDATION: "validation", TEST: "test"}


@dataclass(frozen=True)
class Targets:
    values: np.ndarray | LabelBits
    """As `VertexRows.labels`."""
    task: Task
    names: list[str]

    @property
    def known(self) -> np.ndarray:
        """The mask of labelled vertices."""
        return self.values.known if isinstance(self.values, LabelBits) else labelled(self.values)


def settle_labels(labels: Labels | None, ids: VertexIds, context: Context) -> Targets:
    if labels is None or not labels.values.size:
        return Targets(np.full(len(ids), -1, np.int64), "unlabelled", [])
    task: Any = context.schema["task"] if context.schema else context.request.task or labels.task
    values = labels.values
    if isinstance(values, LabelBits) and task != "regression" and (values.width > 1 or task == "multilabel"):
        targets = _from_binary(labels, values, values.blocks(), task, ids, context)
    else:
        targets = _from_numbers(labels, values[:], task, ids, context)
    if context.schema is not None:
        return _following(targets, context.schema["class_names"], labels)
    if targets.task != "unlabelled" and (missing := int(np.count_nonzero(~targets.known))):
        context.note(f"{missing:,} vertices have no label")
    return targets


def _from_numbers(labels: Labels, values: np.ndarray, task: Task | None, ids: VertexIds, context: Context) -> Targets:
    if values.dtype.kind == "f" and np.isinf(values).any():
        raise DataError(f"{labels.name}: vertex {ids.spell(np.argwhere(np.isinf(values))[0, 0])} has an infinite label")
    if values.dtype.kind == "f" and np.isnan(values).all():
        context.note(f"{labels.name} holds no labels")
        return settle_labels(None, ids, context)
    if values.size == len(ids) and task not in ("regression", "multilabel"):
        return _classes(labels, values.reshape(-1), task is not None, ids, context)
    if labels.names is not None and values.ndim == 1:
        raise DataError(f"{labels.name} holds one name per vertex, such as {labels.names[0]!r}: not --task {task}")
    return _from_columns(labels, values.reshape(len(ids), -1), task, ids, context)


def _classes(labels: Labels, values: np.ndarray, declared: bool, ids: VertexIds, context: Context) -> Targets:
    if labels.names is not None and labels.values.ndim == 1:
        if not declared:
            _refuse_lookalikes(labels.name, labels.names)
        known = values >= 0
        classes, names = np.where(known, values, -1).astype(np.int64), labels.names
    else:
        known = ~missing_numbers(values, context)
        if _may_be_signs(context) and np.unique(values[known | (values == -1)]).tolist() == [-1, 1]:
            known |= values == -1
        distinct = np.unique(values[known])
        if signs := distinct.tolist() == [-1, 1]:
            context.note("the labels -1 and 1 are two classes")
        _note_marks(labels.name, values[~known], context)
        if not declared:
            _refuse_quantities(labels.name, distinct[1:] if signs else distinct, values, ids)
        if len(distinct) and distinct[0] == 0 and distinct[-1] < 2 * len(distinct) and not np.any(distinct % 1):
            distinct = np.arange(int(distinct[-1]) + 1)  # Class numbers stay as they are, though some go unused.
        classes = np.where(known, np.searchsorted(distinct, values), -1)
        names = [str(int(value)) if value % 1 == 0 else str(value) for value in distinct[: MAX_WIDTH + 1]]
    if len(names) > MAX_WIDTH:
        raise DataError(f"{labels.name} has more than {MAX_WIDTH:,} classes; for quantities use --task regression")
    if not known.any():
        return settle_labels(None, ids, context)
    if context.schema is None and classes[known].min() == classes.max():
        raise DataError(
            f"{labels.name} has only one class, {names[classes.max()]!r}; is --label-column the right column?"
        )
    return Targets(classes, "multiclass", names)


def _may_be_signs(context: Context) -> bool:
    """Neither a flag nor a trained run has said what −1 is."""
    return context.request.missing_label is None and context.schema is None


def _note_marks(name: str, missing: np.ndarray, context: Context) -> None:
    if len(marks := np.unique(missing[~np.isnan(missing)])):
        spelt = " and ".join(f"{mark:.19g}" for mark in marks.tolist())
        context.note(f"in {name}, {spelt} stands for a missing label (see --missing-label)")


def _refuse_lookalikes(name: str, classes: list[str]) -> None:
    seen: dict[str, str] = {}
    for word in classes:
        folded = " ".join(unicodedata.normalize("NFKC", word).casefold().split()).rstrip(".")
        if (twin := seen.setdefault(folded, word)) != word:
            raise DataError(
                f"{name} has the classes {twin!r} and {word!r}; spell them alike, or say --task multiclass to keep both"
            )


def _refuse_quantities(name: str, distinct: np.ndarray, values: np.ndarray, ids: VertexIds) -> None:
    odd = distinct[(distinct % 1 != 0) | (distinct < 0)]
    if len(distinct) > MOST_INFERRED_CLASSES:
        cause = f"the labels take {len(distinct):,} different values"
    elif len(odd):
        cause = f"vertex {ids.spell(int(np.argmax(values == odd[0])))} has the label {odd[0]:g}"
    else:
        return
    raise DataError(f"{name}: {cause}; say --task regression for quantities, or --task multiclass for classes")


def _from_columns(labels: Labels, given: np.ndarray, task: Task | None, ids: VertexIds, context: Context) -> Targets:
    with np.errstate(over="ignore"):
        values = given.astype(np.float32)
    names = labels.names or [str(column) for column in range(values.shape[1])]
    missing = missing_numbers(given, context, quantities=task == "regression")
    if task != "regression" and not (values == 0).any():  # Then −1 and 1 are no and yes.
        negative = (values == -1) & ~(missing & (context.request.missing_label is not None))
        values[negative], missing[negative] = 0, False
    _note_marks(labels.name, given[missing], context)
    values[missing] = np.nan
    if task == "regression":
        if np.isinf(values).any():
            raise DataError(f"{labels.name} has a label that is too large for float32")
        return Targets(values, task, names)
    if (odd := (values != 0) & (values != 1) & ~np.isnan(values)).any():
        row, column = np.argwhere(odd)[0]
        raise DataError(
            f"{labels.name}: vertex {ids.spell(row)} has {values[row, column]:g} in label column {names[column]!r},"
            " which is not 0 or 1; choose one column with --label-column, or say --task regression"
        )
    return _from_binary(labels, values, [values], task, ids, context)


def _from_binary(
    labels: Labels,
    values: np.ndarray | LabelBits,
    blocks: Iterable[np.ndarray],
    task: Task | None,
    ids: VertexIds,
    context: Context,
) -> Targets:
    """Columns of 0 and 1, which `blocks` yields, are several labels or one-hot classes."""
    targets = Targets(values, "multilabel", labels.names or [str(column) for column in range(values.shape[1])])
    if task == "multilabel":
        return targets
    counted = [(np.count_nonzero(block == 1, axis=1), np.argmax(block == 1, axis=1)) for block in blocks]
    active, first = map(np.concatenate, zip(*counted, strict=True))
    if task == "multiclass" and active.max() > 1:
        vertex = ids.spell(int(active.argmax()))
        raise DataError(f"{labels.name}: vertex {vertex} has several labels; use --task multilabel")
    if task == "multiclass" or np.all(active[targets.known] == 1):
        context.note("the label columns were read as one-hot classes; --task multilabel keeps them apart")
        return Targets(np.where(active == 1, first, -1), "multiclass", targets.names)
    return targets


def _following(targets: Targets, names: list[str], labels: Labels) -> Targets:
    """Renumbers the classes, or reorders the columns, as the trained run has them."""
    file = labels.name
    if targets.task == "unlabelled":
        return targets
    values = targets.values
    if targets.task == "multiclass":
        numbers, classes = {name: number for number, name in enumerate(names)}, values[:]
        for used in np.unique(classes[classes >= 0]):
            if targets.names[used] not in numbers:
                raise DataError(f"{file} has the class {targets.names[used]!r}, which the run was not trained on")
        table = np.array([*(numbers.get(name, -1) for name in targets.names), -1], np.int64)
        return Targets(table[classes], targets.task, names)
    places = {name: place for place, name in enumerate(targets.names)}
    if isinstance(values, LabelBits) and (
        places.keys() <= set(names) if labels.listed else places.keys() == set(names)
    ):
        return Targets(values.with_columns([places.get(name, -1) for name in names]), targets.task, names)
    if places.keys() == set(names):
        return Targets(values[:].take([places[name] for name in names], axis=1), targets.task, names)
    numbered = [str(column) for column in range(len(names))]
    if labels.listed or len(targets.names) != len(names) or numbered not in (names, targets.names):
        raise DataError(f"{file} has the label columns {targets.names[:8]}, but the run was trained on {names[:8]}")
    return Targets(targets.values, targets.task, names)
